"""These functions put results into words, which are the same in the terminal and on the report page."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from quantkit.core.modes import Mode
from quantkit.report.figures import counted, decibel_text, milliseconds_text, size_text
from quantkit.report.models import Kernel, Planned, PlannedNode
from quantkit.report.verdict import (
    Agreement,
    Basis,
    Check,
    Clock,
    Gate,
    GateName,
    Measure,
    OutputFigures,
    Score,
    Speed,
    Verdict,
)

SCORE_NAMES = {
    "top1": "Top-1",
    "top5": "Top-5",
    "map": "mAP 0.50:0.95",
    "mean_iou": "Mean IoU",
    "characters": "100 less CER",
    "entity_f1": "Entity F1",
    "f1": "F1",
    "exact_match": "Exact match",
    "ndcg10": "nDCG@10",
    "recall10": "Recall@10",
}
CLOCK_NAMES = {Clock.CPU: "CPU time", Clock.WALL: "wall time"}
_FORMATS = {"qdq": "Q/DQ", "qoperator": "QOperator"}
_GATE_WORDS = {
    GateName.MIN_SQNR: ("SQNR", " dB"),
    GateName.MIN_AGREEMENT: ("agreement", "%"),
    GateName.MAX_DROP: ("the drop", " points"),
    GateName.MAX_KL: ("KL", " nats"),
    GateName.MIN_SPEEDUP: ("speed-up", "x"),
    GateName.MAX_SIZE: ("the size", ""),
}


def agreement_text(found: Agreement) -> str:
    """Describe how well the model agrees with float. The text starts with the figure, where there is one."""
    text = _measure_text(found)
    if found.is_constant:
        text += "; float gives every sample the same class"
    return f"{text} (output {found.output!r})" if found.output else text


def answers_text(output: OutputFigures) -> str:
    """Say how much of an output of labels, or of ranked rows, is the same as float's."""
    if output.kept_rows_percent is None:
        percent = output.answers.percent if output.answers else output.match_percent
        return f"{percent:.1f}% of {output.name}"
    percent = output.answers.percent if output.answers else output.kept_rows_percent
    return f"{percent:.1f}% of the ranked rows of {output.name}, in any order"


def _measure_text(found: Agreement) -> str:
    """Word an agreement in the terms of its task."""
    if found.percent is None:
        return "unknown: the float model finds nothing in these samples"
    kl = "" if found.kl is None else f", KL {found.kl:.4f}"
    match found.kind:
        case Measure.TOP_1:
            return f"{found.percent:.1f}% of top-1 classes{kl}"
        case Measure.TOKENS:
            text = f"{found.percent:.1f}% of {counted(found.count or 0, 'token')}{kl}"
            if found.perplexity:
                text += f", perplexity {found.perplexity.float:.2f} to {found.perplexity.quantized:.2f}"
            if found.word_error_percent is not None:
                text += f"; {found.word_error_percent:.1f}% of words changed"
            return text
        case Measure.DETECTION:
            return (
                f"{found.percent:.1f} mAP against float's {found.float_detections} detections "
                f"({found.quantized_detections} found)"
            )
        case Measure.MASKS:
            return f"{found.percent:.1f} mean IoU against float's masks"
        case Measure.COSINE:
            overlap = found.neighbours_percent
            kept = "" if overlap is None else f"; {overlap:.1f}% of the ten nearest neighbours kept"
            return f"{found.percent:.2f}% mean cosine{kept}"
        case Measure.AUDIO:
            return (
                f"{found.percent:.1f}% of float's sound: {found.mel_distance_db:.2f} dB apart in log-mel, "
                f"and {found.length_change_percent:.1f}% in length"
            )
        case Measure.SPANS:
            return f"{found.percent:.1f}% of the answers are the same span{kl}"
        case Measure.RANKINGS:
            return f"{found.percent:.1f}% of the queries rank the same passage first, of {found.count:,}"
        case Measure.CHARACTERS:
            return f"{found.percent:.1f}% of float's {counted(found.count or 0, 'character')}"


def basis_text(check: Check) -> str:
    """Say which samples a check ran on, and how much of the given data they cover."""
    if check.kind is Basis.SAMPLED:
        return f"{counted(check.samples, 'text')} that the float model sampled itself"
    text = counted(check.samples, "sample")
    if check.fitted_on:
        text += " that it was fitted on"
    coverage = check.coverage
    if coverage and coverage.read < coverage.given:
        if coverage.unit == "sample" and coverage.read == check.samples:
            text += f", of {coverage.given:,} given"
        else:
            text += f", from {coverage.read:,} of {counted(coverage.given, coverage.unit)}"
    if coverage and coverage.cut_texts:
        text += f", with {counted(coverage.cut_texts, 'text')} cut at {coverage.longest_text:,} tokens"
    return text


def simulation_text(check: Check) -> str:
    """Say what a simulated check did in place of the target's own kernels."""
    return "float16 rounded as on a GPU" if check.rounds_float16 else "Q/DQ simulated in float"


def timing_text(speed: Speed) -> str:
    before = milliseconds_text(speed.median_ms.float)
    after = milliseconds_text(speed.median_ms.quantized)
    return f"{before} -> {after} ms of {CLOCK_NAMES[speed.clock]} here, for {speed.timed}"


def task_text(check: Check) -> str:
    """Name the task that was recognised, with the evidence for it."""
    if check.task_evidence:
        return f"{check.task}, because {check.task_evidence}"
    if any(output.answers for output in check.outputs):
        return "none; --task names one"
    return "none, so there is no agreement figure; --task names one"


def gate_figure(gate: Gate, with_standard_error: bool = False) -> str:
    """Format the value that was measured for a gate."""
    if gate.value is None:
        return "not measurable"
    if gate.gate is GateName.MAX_SIZE:
        return size_text(gate.value)
    form = ".3g" if gate.gate is GateName.MAX_KL else ".2f"
    text = f"{gate.value:{form}}"
    if with_standard_error and gate.spread:
        text += f", with a standard error of {gate.spread:{form}}"
    return text


def gate_flag(gate: Gate) -> str:
    """Return a gate as the flag that sets it."""
    limit = size_text(gate.limit).replace(" ", "") if gate.gate is GateName.MAX_SIZE else f"{gate.limit:g}"
    return f"--{gate.gate} {limit}"


def gate_failures(gates: Iterable[Gate]) -> list[str]:
    """Say of each missed gate what was measured, and which limit that misses."""
    failures = []
    for gate in gates:
        if gate.passed:
            continue
        name, unit = _GATE_WORDS[gate.gate]
        subject = f" of {gate.subject!r}" if gate.subject else ""
        flag = gate_flag(gate)
        if gate.value is None:
            cause = f", because {gate.cause}" if gate.cause else ""
            failures.append(f"{name}{subject} cannot be measured for {flag}{cause}")
        else:
            side = "short of" if gate.most is None else "past"
            failures.append(f"{name}{subject} is {gate_figure(gate)}{unit}, {side} {flag}")
    return failures


def by_reason(nodes: Iterable[PlannedNode | Kernel]) -> dict[str, list[str]]:
    """Group the names of the nodes that do not run on calibrated integers under the reason for that."""
    remarks = {Mode.STORED: " (its weights are stored in 8 bits)"}
    groups: dict[str, list[str]] = {}
    for node in nodes:
        mode = node.mode if isinstance(node, PlannedNode) else Mode.FLOAT
        if node.reason and mode is not Mode.QUANTIZED:
            groups.setdefault(node.reason + remarks.get(mode, ""), []).append(node.name)
    return groups


def output_cells(output: OutputFigures) -> tuple[str, str, str, str]:
    """Return an output's name, SQNR, cosine and worst slice, as the cells of a table."""
    if output.length_changes:
        return output.name, f"lengths differ on {counted(output.length_changes, 'sample')}", "-", "-"
    if output.cosine is None:
        matches = "no evidence" if output.match_percent is None else f"{output.match_percent:.1f}% match"
        return output.name, matches, "-", "-"
    part = output.worst_slice
    worst = f"{decibel_text(part.sqnr_db)} (axis {part.axis}, index {part.index})" if part else "-"
    return output.name, decibel_text(output.sqnr_db), f"{output.cosine:.5f}", worst


class ScoreTable(NamedTuple):
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def score_tables(verdict: Verdict) -> list[ScoreTable]:
    """Tabulate both models' scores against labels, and the user's metrics, where there are any."""
    tables = []
    scores = verdict.accuracy
    if scores and scores.float:
        table = ScoreTable(("Accuracy", "Float (95% interval)", "Quantized"), [])
        for key, score in scores.float.items():
            if not score.is_trivial:
                table.rows.append((SCORE_NAMES[key], _score_text(score), _score_text(scores.quantized[key])))
        tables.append(table)
    metrics = verdict.metrics
    if metrics:
        table = ScoreTable(("Metric", "Float", "Quantized"), [])
        for key, value in metrics.float.items():
            table.rows.append((key, f"{value:.6g}", f"{metrics.quantized.get(key, math.nan):.6g}"))
        tables.append(table)
    return tables


def _score_text(score: Score) -> str:
    low, high = score.interval
    if low == high:
        # Samples that all score alike show no spread, which does not mean that other samples would have none.
        return f"{score.percent:.1f} (no interval)"
    return f"{score.percent:.1f} ({low:.1f} to {high:.1f})"


def batch_dependence_text(layers: Sequence[str], with_names: bool = False) -> str:
    """Warn that dynamic quantization in these layers lets the rows of a batch affect each other."""
    names = f" ({', '.join(layers)})" if with_names else ""
    verb = "shares" if len(layers) == 1 else "share"
    return (
        f"{counted(len(layers), 'layer')}{names} {verb} one run-time scale across a batch, "
        "so a row's result can depend on the other rows of its batch"
    )


def scheme_text(plan: Planned) -> str:
    """Describe a model's format, its target, and the types of its weights and activations."""
    if plan.format == "float16":
        return f"float16 weights and activations for {plan.target}"
    modes = {node.mode for node in plan.nodes}
    if plan.format == "stored" or (plan.format == "dynamic" and modes <= {Mode.STORED, Mode.FLOAT}):
        return f"float kernels for {plan.target}, {plan.weight_type} weights, float activations"
    form = _FORMATS.get(plan.format, plan.format)
    activations = plan.activation_type or "float"
    if plan.format in _FORMATS and Mode.DYNAMIC in modes:
        form = f"{form} and dynamic"
    text = f"{form} for {plan.target}, {plan.weight_type} weights, {activations} activations"
    if plan.activation_type is None and modes & {Mode.BLOCKS, Mode.DYNAMIC}:
        return f"{text} that the runtime may round to 8 bits inside each product"
    return text
