"""This module checks figures against the gates. A gate that could not be measured is missed, with its cause."""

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
# Labels that belong to other classes or other samples still match by chance in about this percentage.
NEXT_TO_NOTHING = 5


@dataclass(frozen=True)
class _Figure:
    """A figure is the value that a gate's limit is compared with."""

    value: float | None
    # This names the output or the score that set it, where there are several.
    subject: str | None = None
    # This says why there is no value.
    cause: str | None = None


def hold_to_gates(verdict: Verdict, gates: Gates, folds: Sequence[Verdict] = ()) -> list[Gate]:
    """Measure the figure of each gate that is set, and compare it with the limit.

    `folds` are verdicts on disjoint shares of the same samples. Their differences give each figure's standard error.
    """
    results = []
    for name, limit, measure in (
        (GateName.MIN_SQNR, gates.min_sqnr, _lowest_sqnr),
        (GateName.MIN_AGREEMENT, gates.min_agreement, _lowest_agreement),
        (GateName.MAX_DROP, gates.max_drop, _largest_drop),
        (GateName.MAX_KL, gates.max_kl, _largest_divergence),
    ):
        if limit is None:
            continue
        figure = _non_finite_output(verdict.check) or measure(verdict)
        gate = Gate.held(name, limit, figure.value, figure.subject)
        standard_error = None
        if gate.value is not None:
            standard_error = _standard_error([measure(fold).value for fold in folds])
        results.append(replace(gate, cause=figure.cause, spread=standard_error))
    return results


def _standard_error(values: Sequence[float | None]) -> float | None:
    """Return the standard error of the mean of the folds' figures, leaving out any exact match."""
    known = [value for value in values if value is not None and abs(value) < EXACT_DB]
    return statistics.stdev(known) / math.sqrt(len(known)) if len(known) > 1 else None


def _non_finite_output(check: Check) -> _Figure | None:
    """Return a figure with no value if an output holds NaN or infinity, which misses every gate."""
    for output in check.outputs:
        if output.float_non_finite or output.new_non_finite:
            side = "float" if output.float_non_finite else "quantized"
            return _Figure(None, cause=f"the {side} model's {output.name!r} holds NaN or infinity")
    return None


def _lowest_sqnr(verdict: Verdict) -> _Figure:
    """Return the lowest SQNR of any output. A share of changed integers or lost rows counts as a relative error."""
    outputs = verdict.check.outputs
    figures = {}
    for output in outputs:
        if output.length_changes:
            changes = counted(output.length_changes, "sample")
            return _Figure(None, cause=f"the two models' {output.name!r} differ in length on {changes}")
        sqnrs = []
        for percent in (output.match_percent, output.kept_rows_percent):
            if percent is not None:
                relative_error = 1 - percent / 100
                sqnrs.append(decibels(1, relative_error**2))
        if output.sqnr_db is not None:
            sqnrs.append(output.sqnr_db)
        if sqnrs:
            figures[output.name] = min(sqnrs)
    if not figures:
        return _Figure(None, cause="no output holds a value other than zero")
    name = min(figures, key=figures.__getitem__)
    return _Figure(figures[name], name if len(outputs) > 1 else None)


def _lowest_agreement(verdict: Verdict) -> _Figure:
    """Return the least agreement among the heads, and among the outputs of labels or of ranked rows."""
    check = verdict.check
    figures = [_Figure(output.answers.percent, output.name) for output in check.outputs if output.answers]
    if found := check.agreement:
        if found.percent is None:
            return _Figure(None, cause="the float model finds nothing")
        figures.insert(0, _Figure(found.percent, found.output))
    if not figures:
        return _Figure(None, cause="no output holds answers that can be compared")
    return min(figures, key=lambda figure: figure.value or 0)


def _largest_divergence(verdict: Verdict) -> _Figure:
    """Return the largest KL divergence of any head. NaN counts as the largest of all."""
    figures = [_Figure(head.kl, head.output) for head in verdict.check.agreements if head.kl is not None]
    if not figures:
        return _Figure(None, cause="the float model gives no probabilities")

    def severity(figure: _Figure) -> float:
        kl = figure.value or 0
        return math.inf if math.isnan(kl) else kl

    return max(figures, key=severity)


def _largest_drop(verdict: Verdict) -> _Figure:
    """Return the largest drop in any figure of --metric, or else the drop in the first score on the labels."""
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
    """Return by how much a gate is met, and the standard error of that, in points or dB. A miss is negative."""
    standard_error = gate.spread or 0.0
    if gate.value is None:
        return -math.inf, 0.0
    if gate.gate is GateName.MAX_KL:
        # A KL divergence grows as the power of the noise does, so its margin is a ratio in dB.
        error_db = decibels(gate.value + standard_error, gate.value) if standard_error else 0.0
        return decibels(gate.limit, gate.value), error_db
    is_lower_limit = gate.most is None
    room = gate.value - gate.limit if is_lower_limit else gate.limit - gate.value
    return room + ROUNDING, standard_error


def _samples_needed(gate: Gate, check: Check) -> int:
    """Return the fewest samples on which a gate's figure means something."""
    if gate.gate in (GateName.MIN_SQNR, GateName.MAX_KL):
        return _FEWEST_FOR_A_MEAN
    allowed_loss = gate.limit if gate.most is not None else 100 - gate.limit
    if check.agreement and check.agreement.kind is Measure.TOP_1 and allowed_loss > 0:
        # With fewer samples, one changed answer would miss the gate.
        return max(_FEWEST_FOR_A_COUNT, math.ceil(100 / allowed_loss))
    return _FEWEST_FOR_A_COUNT


def warn_of_a_share_as_percent(least: float) -> None:
    """Warn of a least agreement that seems to be given as a share of 1."""
    if 0 < least <= 1:
        warn(f"--min-agreement is in percent, so {least:g} asks for next to nothing. Did you mean {100 * least:g}?")


def warn_of_weak_gates(check: Check, gates: Sequence[Gate]) -> None:
    """Warn of a gate that has too few samples or a mistaken unit, and of an output that no gate can judge."""
    if not gates:
        return
    for gate in gates:
        needed = _samples_needed(gate, check)
        if check.samples < needed:
            warn(
                f"--{gate.gate} {gate.limit:g} rests on {counted(check.samples, 'sample')}, too few to mean much. "
                f"Check on {needed} or more."
            )
        if gate.gate is GateName.MIN_AGREEMENT:
            warn_of_a_share_as_percent(gate.limit)
    for output in check.outputs:
        has_figure = (output.sqnr_db, output.match_percent, output.kept_rows_percent) != (None, None, None)
        if not (has_figure or output.float_non_finite or output.length_changes):
            warn(f"The output {output.name!r} held no value other than zero, so the gates say nothing of it.")
