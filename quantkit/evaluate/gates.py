"""Holding figures to the gates. A gate that could not be measured is missed, with its cause."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantkit.core.events import warn
from quantkit.evaluate.config import Gates
from quantkit.evaluate.fidelity import EXACT_DB, decibels
from quantkit.report.figures import counted
from quantkit.report.verdict import ROUNDING, Check, Gate, GateName, Measure, Verdict

# A mean of errors settles on few samples, and a count of changed answers does not.
_FEWEST_FOR_A_MEAN = 8
_FEWEST_FOR_A_COUNT = 20
# In percent. Labels that belong to other classes or other samples still match by chance about this often.
NEXT_TO_NOTHING = 5


@dataclass(frozen=True)
class _Figure:
    value: float | None
    # The output or the score that set it, where there are several.
    subject: str | None = None
    # Why there is no value.
    cause: str | None = None


def hold_to_gates(verdict: Verdict, gates: Gates, folds: Sequence[Verdict] = ()) -> list[Gate]:
    """`folds` are verdicts on disjoint shares of the same samples, whose differences give each figure's spread."""
    held = []
    for name, limit, measure in (
        (GateName.MIN_SQNR, gates.min_sqnr, _worst_output),
        (GateName.MIN_AGREEMENT, gates.min_agreement, _agreement),
        (GateName.MAX_DROP, gates.max_drop, _largest_drop),
        (GateName.MAX_KL, gates.max_kl, _divergence),
    ):
        if limit is not None:
            figure = _unsound(verdict.check) or measure(verdict)
            gate = Gate.held(name, limit, figure.value, figure.subject)
            spread = None if gate.value is None else _standard_error([measure(fold).value for fold in folds])
            held.append(replace(gate, cause=figure.cause, spread=spread))
    return held


def _standard_error(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None and abs(value) < EXACT_DB]
    return statistics.stdev(known) / math.sqrt(len(known)) if len(known) > 1 else None


def _unsound(check: Check) -> _Figure | None:
    for output in check.outputs:
        if output.float_non_finite or output.new_non_finite:
            side = "float" if output.float_non_finite else "quantized"
            return _Figure(None, cause=f"the {side} model's {output.name!r} holds NaN or infinity")
    return None


def _worst_output(verdict: Verdict) -> _Figure:
    """The share of an output's integers that differ counts as an error, and so does that of its lost rows."""
    outputs = verdict.check.outputs
    figures = {}
    for output in outputs:
        if output.length_changes:
            changes = counted(output.length_changes, "sample")
            return _Figure(None, cause=f"the two models' {output.name!r} differ in length on {changes}")
        shares = [each for each in (output.match_percent, output.kept_rows_percent) if each is not None]
        own = [decibels(1, (1 - percent / 100) ** 2) for percent in shares]
        if output.sqnr_db is not None:
            own.append(output.sqnr_db)
        if own:
            figures[output.name] = min(own)
    if not figures:
        return _Figure(None, cause="no output holds a value other than zero")
    name = min(figures, key=figures.__getitem__)
    return _Figure(figures[name], name if len(outputs) > 1 else None)


def _agreement(verdict: Verdict) -> _Figure:
    """Return the least agreement among the heads, and among the outputs of labels or of ranked rows."""
    check = verdict.check
    figures = [_Figure(each.answers.percent, each.name) for each in check.outputs if each.answers]
    if found := check.agreement:
        if found.percent is None:
            return _Figure(None, cause="the float model finds nothing")
        figures.insert(0, _Figure(found.percent, found.output))
    if not figures:
        return _Figure(None, cause="no output holds answers that can be compared")
    return min(figures, key=lambda each: each.value or 0)


def _divergence(verdict: Verdict) -> _Figure:
    figures = [_Figure(each.kl, each.output) for each in verdict.check.agreements if each.kl is not None]
    if not figures:
        return _Figure(None, cause="the float model gives no probabilities")
    # NaN is the worst of all.
    return max(figures, key=lambda each: math.inf if math.isnan(each.value or 0) else each.value or 0)


def _largest_drop(verdict: Verdict) -> _Figure:
    if metrics := verdict.metrics:
        drops = {name: figure - metrics.quantized.get(name, math.nan) for name, figure in metrics.float.items()}
        if undefined := next((name for name, drop in drops.items() if not math.isfinite(drop)), None):
            return _Figure(None, undefined, "--metric gives no finite number")
        if not any(metrics.float.values()) and max(drops.values(), default=0) <= 0:
            return _Figure(None, cause="--metric gives the float model 0, so there is no score that could fall")
        worst = max(drops, key=drops.__getitem__)
        return _Figure(drops[worst], worst)
    scores = verdict.accuracy
    if not scores or not scores.float:
        return _Figure(None, cause="the labels hold nothing to find")
    name, score = next(iter(scores.float.items()))
    if score.percent < NEXT_TO_NOTHING:
        return _Figure(None, cause=f"the float model itself scores only {score.percent:.1f} on the labels")
    return _Figure(score.percent - scores.quantized[name].percent)


def margin(gate: Gate) -> tuple[float, float]:
    """By how much a gate is met, which is negative where it is missed, and the spread of that: in points or dB."""
    spread = gate.spread or 0.0
    if gate.value is None:
        return -math.inf, 0.0
    if gate.gate is GateName.MAX_KL:
        return decibels(gate.limit, gate.value), decibels(gate.value + spread, gate.value) if spread else 0.0
    room = gate.value - gate.limit if gate.most is None else gate.limit - gate.value
    return room + ROUNDING, spread


def warn_of_weak_gates(check: Check, gates: Sequence[Gate]) -> None:
    for gate in gates:
        needed = _FEWEST_FOR_A_MEAN if gate.gate in (GateName.MIN_SQNR, GateName.MAX_KL) else _FEWEST_FOR_A_COUNT
        room = gate.limit if gate.most is not None else 100 - gate.limit
        if needed == _FEWEST_FOR_A_COUNT and check.agreement and check.agreement.kind is Measure.TOP_1 and room > 0:
            needed = max(needed, math.ceil(100 / room))  # or one sample decides
        if check.samples < needed:
            warn(
                f"--{gate.gate} {gate.limit:g} rests on {counted(check.samples, 'sample')}, too few to mean much. "
                f"Check on {needed} or more."
            )
        if gate.gate is GateName.MIN_AGREEMENT and 0 < gate.limit <= 1:
            warn(
                f"--min-agreement is in percent, so {gate.limit:g} asks for next to nothing. "
                f"Did you mean {100 * gate.limit:g}?"
            )
    for output in check.outputs if gates else ():
        has_figure = (output.sqnr_db, output.match_percent, output.kept_rows_percent) != (None, None, None)
        if not (has_figure or output.float_non_finite or output.length_changes):
            warn(f"The output {output.name!r} held no value other than zero, so the gates say nothing of it.")
