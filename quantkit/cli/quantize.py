"""quantkit quantize-static and quantize-dynamic"""

import shlex
from collections import Counter

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Code, Facts, Table
from quantkit.cli.summary import (
    FactRows,
    check_rows,
    gate_rows,
    kernel_rows,
    listed,
    reason_lines,
    score_blocks,
    size_row,
)
from quantkit.core.modes import Mode
from quantkit.options.catalog import DynamicOptions, StaticOptions
from quantkit.report.figures import counted, decibel_text
from quantkit.report.models import Planned, Quantized
from quantkit.report.verdict import Basis
from quantkit.report.wording import (
    TRADE_OFF_HEADER,
    batch_dependence_text,
    by_reason,
    scheme_text,
    timing_text,
    trade_off_cells,
)


def _plan(plan: Planned) -> list[Block]:
    reasons = dict.fromkeys(node.reason for node in plan.nodes if node.reason)
    numbers = {reason: f"[{number}]" for number, reason in enumerate(reasons, 1)}
    rows = [(node.mode, numbers.get(node.reason or "", ""), node.op, node.name) for node in plan.nodes]
    modes = ", ".join(f"{count} {mode}" for mode, count in Counter(node.mode for node in plan.nodes).most_common())
    facts = [(number, reason) for reason, number in numbers.items()]
    facts.append(("Plan", f"{scheme_text(plan)}: {modes}. Nothing was written."))
    return [Table(("Runs as", "Why", "Operator", "Node"), rows, "llll"), Facts(facts)]


def _outcome(result: Quantized) -> tuple[str, str]:
    verdict = result.verdict
    if not result.plan.output:
        return "FAILED", f"{'it is ruined' if verdict.ruined else 'a gate was missed'}, so nothing was written"
    if verdict.ruined:
        standing = "RUINED, and written only because of --force"
    elif verdict.gates:
        standing = "meets its gate" + "s" * (len(verdict.gates) > 1)
    elif verdict.check.kind in (Basis.LOAD, Basis.SMOKE):
        standing = "its accuracy is not measured"
    else:
        standing = "checked against float, with no gate"
    return "Wrote", f"{result.plan.output} ({standing})"


def _render(result: Quantized | Planned, verbose: bool) -> list[Block]:
    if isinstance(result, Planned):
        return _plan(result)
    verdict, fitting = result.verdict, result.fitting
    rows = [_outcome(result), size_row(result)]
    if speed := verdict.speed:
        rows.append(("Speed", f"{speed.speedup:.2f}x float's ({timing_text(speed)})"))
    rows += check_rows(verdict.check)
    rows += [*gate_rows(verdict.gates), *_making_rows(result, verbose)]
    repeat: list[Block] = []
    if (
        fitting.budget
        and not (fitting.repair or fitting.search)
        and (flags := " ".join(f"--exclude {shlex.quote(name)}" for name in fitting.budget.exclude))
    ):
        repeat = ["These flags, in place of --max-float, repeat it:", Code(f"--skip repair {flags}")]
    if fitting.search:
        repeat = [Table(TRADE_OFF_HEADER, list(map(trade_off_cells, fitting.search)), "rrrrl")]
    return [Facts(rows), *score_blocks(verdict), *repeat]


def _making_rows(result: Quantized, verbose: bool) -> FactRows:
    plan, fitting = result.plan, result.fitting
    rows = [("Scheme", scheme_text(plan))]
    if fitting.fused:
        nouns = {"attention": "attention layer", "norms": "norm", "gelus": "GELU"}
        rows.append(
            (
                "Fused",
                ", ".join(counted(fitting.fused[key], noun) for key, noun in nouns.items() if key in fitting.fused),
            )
        )
    if result.oldest_onnxruntime:
        older = "; --skip fuse suits older ones" if fitting.fused else ""
        rows.append(("Needs", f"ONNX Runtime {result.oldest_onnxruntime} or newer{older}"))
    if result.batch_dependent:
        rows.append(("Batches", batch_dependence_text(result.batch_dependent, with_names=verbose)))
    if fitting.samples:
        remark = f" ({counted(fitting.skipped_images, 'unreadable file')} skipped)" if fitting.skipped_images else ""
        rows.append(("Fitted", f"on {counted(fitting.samples, 'sample')}{remark}"))
    if repaired := fitting.repair:
        gain = f"{decibel_text(repaired.before_db)} to {decibel_text(repaired.after_db)}"
        cost = f"an estimated {repaired.estimated_slowdown_percent:.0f}% more time"
        rows.append(("Repair", f"{counted(len(repaired.nodes), 'node')} got more precision: {gain}, for {cost}"))
    if contest := fitting.high_effort:
        high, default = decibel_text(contest.high_db), decibel_text(contest.default_db)
        rows.append(("Effort", f"high {high}, default {default}, on {contest.held_out_samples} held out"))
    if budget := fitting.budget:
        spent = f"{budget.float_percent:.1f}% of MACs, of {budget.allowed_percent:g}% allowed"
        rows.append(("Budget", f"{counted(len(budget.exclude), 'node')} back in float: {spent}"))
    floats = reason_lines(
        by_reason(node for node in plan.nodes if node.mode is not Mode.DYNAMIC and node.mode is not Mode.INTEGER),
        verbose,
    )
    if (weights := result.weight_bytes) and weights.total:
        share = 100 * (weights.total - weights.still_float) // weights.total
        rows.append(("Weights", f"{share}% of their bytes are quantized"))
    if not verbose:
        return rows + kernel_rows(result) + listed("Float", floats)
    others = [f"{counted(count, 'other node')}: {reason}" for reason, count in plan.other_float_nodes.items()]
    dynamic = reason_lines(by_reason(node for node in plan.nodes if node.mode is Mode.DYNAMIC), verbose)
    return rows + kernel_rows(result) + listed("Dynamic", dynamic) + listed("Float", floats + others)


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
    "the size. Data, if given, guides the rounding and checks the result.",
    [
        "quantkit quantize-dynamic bert.onnx -o int8.onnx",
        "quantkit quantize-dynamic bert.onnx -o 4.onnx --weight-only --weight-type int4",
    ],
    [options.model_argument(), options.output("the model", required=False), *options.flags(DynamicOptions)],
    _render,
)
