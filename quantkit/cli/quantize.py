"""quantkit quantize-static and quantize-dynamic"""

import shlex
from collections import Counter
from typing import Any

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Code, Facts, Table
from quantkit.cli.summary import check_rows, gate_rows, listed, reason_lines, size_rows
from quantkit.core.options import DynamicOptions, StaticOptions
from quantkit.core.wording import by_reason, counted, decibel_text

_FORMATS = {"qdq": "Q/DQ", "qoperator": "QOperator"}


def _scheme(report: dict[str, Any]) -> str:
    form, activations = _FORMATS.get(report["format"], report["format"]), report["activation_type"] or "float"
    return f"{form} for {report['target']}, {report['weight_type']} weights, {activations} activations"


def _plan(report: dict[str, Any]) -> list[Block]:
    numbers = {
        reason: f"[{number}]"
        for number, reason in enumerate(dict.fromkeys(node["reason"] for node in report["nodes"] if node["reason"]), 1)
    }
    rows = [(node["mode"], numbers.get(node["reason"], ""), node["op"], node["name"]) for node in report["nodes"]]
    modes = ", ".join(
        f"{count} {mode}" for mode, count in Counter(node["mode"] for node in report["nodes"]).most_common()
    )
    facts = [(number, reason) for reason, number in numbers.items()] + [
        ("Plan", f"{_scheme(report)}: {modes}. Nothing was written.")
    ]
    return [Table(("Runs as", "Why", "Operator", "Node"), rows, "llll"), Facts(facts)]


def _render(report: dict[str, Any], verbose: bool) -> list[Block]:
    if report["dry_run"]:
        return _plan(report)
    rows = [("Wrote", report["output"])] if report["output"] else []
    rows += [("Scheme", _scheme(report)), *size_rows(report)]
    if report["samples"]:
        skipped = report.get("skipped_images")
        remark = f" ({counted(skipped, 'unreadable image')} skipped)" if skipped else ""
        rows.append(("Fitted", f"on {counted(report['samples'], 'sample')}{remark}"))
    if contest := report.get("high_effort"):
        high, default = decibel_text(contest["high_db"]), decibel_text(contest["default_db"])
        rows.append(("Effort", f"high {high}, default {default}, on {contest['held_out_samples']} held out"))
    rows += check_rows(report["check"])
    matched = [each for each in report["check"]["outputs"] if each["match_percent"] is not None]
    rows += listed("Matches", [f"{each['match_percent']:.1f}% of {each['name']}" for each in matched])
    others = [
        f"{counted(count, 'other node')} ({reason})"
        for reason, count in report["other_float_nodes"].items()
        if report["format"] in _FORMATS
    ]
    rows += listed("Float", reason_lines(by_reason(report["nodes"]), verbose) + others)
    rows += gate_rows(report)
    if not (budget := report.get("budget")):
        return [Facts(rows)]
    spent = f"{budget['float_percent']:.1f}% of MACs, of {budget['allowed_percent']:g}% allowed"
    rows.append(("Budget", f"{counted(len(budget['exclude']), 'layer')} back in float: {spent}"))
    flags = " ".join(f"--exclude {shlex.quote(name)}" for name in budget["exclude"])
    return [Facts(rows), "These flags, in place of --max-float, repeat it:", Code(flags)] if flags else [Facts(rows)]


static = Command(
    "quantize-static",
    "Quantize weights and activations, from samples.",
    "The fastest and most accurate choice. The result is loaded, run and compared with float before it is written.",
    [
        "quantkit quantize-static model.onnx -o int8.onnx \\\n  --data photos/ --preset imagenet",
        "quantkit quantize-static yolo.onnx -o int8.onnx --data photos/ \\\n  --preset yolo --min-agreement 85",
    ],
    [options.model_argument(), options.output("the model", required=False), *options.flags(StaticOptions)],
    _render,
)

dynamic = Command(
    "quantize-dynamic",
    "Quantize weights, with no need for data.",
    "Matrix products run on integers, with ranges found at run time; convolutions keep float speed at a quarter of "
    "the size. Data, if given, checks the result, and with --weight-only also guides the rounding.",
    [
        "quantkit quantize-dynamic bert.onnx -o int8.onnx",
        "quantkit quantize-dynamic bert.onnx -o 4.onnx --weight-only --weight-type int4",
    ],
    [options.model_argument(), options.output("the model", required=False), *options.flags(DynamicOptions)],
    _render,
)
