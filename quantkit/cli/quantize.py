"""This module declares the three quantize commands, and lays out their result."""

import shlex
from collections import Counter

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Code, Facts, Table
from quantkit.cli.summary import (
    FactRows,
    check_rows,
    kernel_rows,
    listed,
    met_rows,
    missed_rows,
    part_blocks,
    reason_lines,
    score_blocks,
    size_row,
)
from quantkit.core.modes import Mode
from quantkit.options.catalog import AutoOptions, DynamicOptions, StaticOptions
from quantkit.report.choices import TRADE_OFF_HEADER, fewer_samples_text, trade_off_rows
from quantkit.report.figures import counted, decibel_text
from quantkit.report.models import Fitting, Planned, Quantized
from quantkit.report.verdict import Basis
from quantkit.report.wording import (
    batch_dependence_text,
    by_reason,
    scheme_text,
    timing_text,
)


def _plan_blocks(plan: Planned) -> list[Block]:
    """Lay out a dry run: how each node would run, with the reasons as numbered footnotes."""
    reasons = dict.fromkeys(node.reason for node in plan.nodes if node.reason)
    numbers = {reason: f"[{number}]" for number, reason in enumerate(reasons, 1)}
    rows = [(node.mode, numbers.get(node.reason or "", ""), node.op, node.name) for node in plan.nodes]
    modes = ", ".join(f"{count} {mode}" for mode, count in Counter(node.mode for node in plan.nodes).most_common())
    facts = [(number, reason) for reason, number in numbers.items()]
    facts.append(("Plan", f"{scheme_text(plan)}: {modes}. Nothing was written."))
    return [Table(("Runs as", "Why", "Operator", "Node"), rows, "llll"), Facts(facts)]


def _outcome_row(result: Quantized) -> tuple[str, str]:
    """Return the row that says whether a model was written and how far it was checked."""
    verdict = result.verdict
    if not result.plan.output:
        cause = "a gate was missed" if not all(gate.passed for gate in verdict.gates) else "it is slower than float"
        if verdict.ruined:
            cause = "it is ruined"
        return "FAILED", f"{cause}, so nothing was written"
    if verdict.ruined:
        standing = "RUINED, and written only because of --force"
    elif verdict.gates:
        standing = "meets its gates" if len(verdict.gates) > 1 else "meets its gate"
    elif verdict.check.kind in (Basis.LOAD, Basis.SMOKE):
        standing = "its accuracy is not measured"
    else:
        standing = "checked against float, with no gate"
    return "Wrote", f"{result.plan.output} ({standing})"


def _render(result: Quantized | Planned, verbose: bool) -> list[Block]:
    if isinstance(result, Planned):
        return _plan_blocks(result)
    verdict = result.verdict
    rows = [*missed_rows(verdict.gates), _outcome_row(result), size_row(result)]
    if verdict.speed:
        rows.append(("Speed", f"{verdict.speed.speedup:.2f}x float's ({timing_text(verdict.speed)})"))
    rows += check_rows(verdict.check)
    rows += met_rows(verdict.gates)
    rows += _scheme_rows(result, verbose)
    rows += _fitting_rows(result.fitting)
    rows += _coverage_rows(result, verbose)
    return [Facts(rows), *part_blocks(result), *score_blocks(verdict), *_mixed_precision_blocks(result)]


def _mixed_precision_blocks(result: Quantized) -> list[Block]:
    """Show the models that a search tried and what it chose, or the flags that repeat what --max-float chose."""
    fitting = result.fitting
    blocks: list[Block] = []
    if fitting.search:
        blocks.append(Table(TRADE_OFF_HEADER, trade_off_rows(fitting.search), "lrrrl"))
        if fewer_samples := fewer_samples_text(fitting.search, result.verdict.check.samples):
            blocks.append(fewer_samples)
    if choice := fitting.choice:
        blocks.append(choice.verdict)
    if blocks:
        return blocks
    if fitting.budget and fitting.budget.exclude and not fitting.repair:
        flags = " ".join(f"--exclude {shlex.quote(name)}" for name in fitting.budget.exclude)
        return ["These flags, in place of --max-float, repeat it:", Code(f"--skip repair {flags}")]
    return []


def _scheme_rows(result: Quantized, verbose: bool) -> FactRows:
    """Say what form the model has, and what that asks of the program that runs it."""
    fused = result.fitting.fused
    rows = [("Scheme", scheme_text(result.plan))]
    if fused:
        nouns = {"attention": "attention layer", "norms": "norm", "gelus": "GELU"}
        counts = [counted(fused[key], noun) for key, noun in nouns.items() if key in fused]
        rows.append(("Fused", ", ".join(counts)))
    if result.oldest_onnxruntime:
        older = "; --skip fuse suits older ones" if fused else ""
        rows.append(("Needs", f"ONNX Runtime {result.oldest_onnxruntime} or newer{older}"))
    if result.batch_dependent:
        rows.append(("Batches", batch_dependence_text(result.batch_dependent, with_names=verbose)))
    return rows


def _fitting_rows(fitting: Fitting) -> FactRows:
    """Say how many samples the model was fitted on, and what the optional accuracy steps achieved."""
    rows = []
    if fitting.samples:
        remark = f" ({counted(fitting.skipped_images, 'unreadable file')} skipped)" if fitting.skipped_images else ""
        rows.append(("Fitted", f"on {counted(fitting.samples, 'sample')}{remark}"))
    if repaired := fitting.repair:
        gain = f"{decibel_text(repaired.before_db)} to {decibel_text(repaired.after_db)}"
        cost = f"an estimated {repaired.estimated_slowdown_percent:.0f}% more time"
        rows.append(("Repair", f"{counted(len(repaired.nodes), 'node')} got more precision: {gain}, for {cost}"))
    if efforts := fitting.high_effort:
        high = decibel_text(efforts.high_db)
        default = decibel_text(efforts.default_db)
        rows.append(("Effort", f"high {high}, default {default}, on {efforts.held_out_samples} held out"))
    if budget := fitting.budget:
        spent = f"{budget.float_percent:.1f}% of MACs, of {budget.allowed_percent:g}% allowed"
        rows.append(("Budget", f"{counted(len(budget.exclude), 'node')} back in float: {spent}"))
    return rows


def _coverage_rows(result: Quantized, verbose: bool) -> FactRows:
    """Say how much of the model is quantized, and why the rest is not."""
    plan = result.plan
    rows = []
    weights = result.weight_bytes
    if weights and weights.total:
        share = 100 * (weights.total - weights.still_float) // weights.total
        form = "in float16" if plan.format == "float16" else "quantized"
        rows.append(("Weights", f"{share}% of their bytes are {form}"))
    float32_rows = listed("Float32", reason_lines(result.float32_nodes or {}, verbose))
    if plan.format == "float16":
        return rows + float32_rows
    rows += kernel_rows(result)
    float_nodes = [node for node in plan.nodes if node.mode not in (Mode.DYNAMIC, Mode.INTEGER, Mode.BLOCKS)]
    float_lines = reason_lines(by_reason(float_nodes), verbose)
    if verbose:
        dynamic_nodes = [node for node in plan.nodes if node.mode is Mode.DYNAMIC]
        rows += listed("Dynamic", reason_lines(by_reason(dynamic_nodes), verbose))
        block_nodes = [node for node in plan.nodes if node.mode is Mode.BLOCKS]
        rows += listed("Blocks", reason_lines(by_reason(block_nodes), verbose))
        for reason, count in plan.other_float_nodes.items():
            float_lines.append(f"{counted(count, 'other node')}: {reason}")
    return rows + listed("Float", float_lines) + float32_rows


auto = Command(
    "quantize",
    "Find the fastest model that still does its job.",
    "It tries the schemes that suit the model, checks each on held-out samples, and times them in turns. It needs "
    "neither data nor a gate. A flag that names a method, such as --weight-type int4, narrows the choice.",
    [
        "quantkit quantize model.onnx -o int8.onnx --data photos/ --preset imagenet",
        "quantkit quantize bert/ -o bert-int8/ --data texts.txt --min-agreement 99",
        "quantkit quantize hf://Xenova/all-MiniLM-L6-v2 -o minilm/ --data texts.txt",
        "quantkit quantize llm/ -o llm-4bit/ --weight-type int4 --max-kl 0.1",
    ],
    [
        options.model_argument(),
        options.output("the model", required=False),
        *options.flags(AutoOptions),
        options.markdown(),
    ],
    _render,
)

static = Command(
    "quantize-static",
    "Quantize weights and activations, from samples.",
    "Activations get calibrated scales, which suit most convolutional networks. On a CPU, the tokens of a text or "
    "speech model are scaled at run time. The result is loaded, run and compared with float before it is written.",
    [
        "quantkit quantize-static model.onnx -o int8.onnx \\\n  --data photos/ --preset imagenet",
        "quantkit quantize-static yolo.onnx -o int8.onnx --data photos/ \\\n  --preset yolo --min-agreement 85",
    ],
    [
        options.model_argument(),
        options.output("the model", required=False),
        *options.flags(StaticOptions),
        options.markdown(),
    ],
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
    [
        options.model_argument(),
        options.output("the model", required=False),
        *options.flags(DynamicOptions),
        options.markdown(),
    ],
    _render,
)
