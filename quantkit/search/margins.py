"""A margin says how far a model is on the safe side of its accuracy gates, in points or dB."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.evaluate.config import Gates
from quantkit.evaluate.evaluator import Evaluator
from quantkit.evaluate.gates import margin
from quantkit.report.verdict import GateName, Verdict

# With no gate from the user, these guide the choice. They are judgements: 25 dB is a common floor for a usable model,
# and the extra dB allows for other samples.
# Agreement counts only where outputs differ in length, and so have no SQNR.
_DEFAULT_SQNR_DB = 26.0
_DEFAULT_AGREEMENT = 90.0
# A state that is fed back goes on adding up errors after a recorded sequence has ended. Repair aims at 36 dB for that.
_FED_BACK_SQNR_DB = 34.0
# Decoders in 8 bits stay below this, and write nearly the same text as float.
_DEFAULT_KL = 0.03
# This agreement is about 1.1 dB of log-mel distance, which is close to where repair takes audio to be healthy.
_DEFAULT_AUDIO_AGREEMENT = 88.0
# Calibration samples are never clipped by surprise, so a model scores better on them by about this, in points or dB.
_OPTIMISM_BIAS = 0.5
# Chance alone exceeds this many standard errors one time in twenty.
_Z_95 = 1.645
# Whoever confirms a gate does so on about this many new samples, whose own figure varies too.
_NEW_SAMPLES = 50


@dataclass(frozen=True)
class Margins:
    """Both margins are the least over the gates, and are negative where one is missed."""

    held_out: float
    # This is what other samples should still have.
    expected: float


@dataclass(frozen=True)
class _GateMargin:
    """One set of samples is this far on the safe side of a gate."""

    samples: int
    value: float
    standard_error: float
    is_calibration_data: bool


def default_gates(evaluator: Evaluator, feeds_back: bool) -> Gates:
    """Return the gates that guide the choice for this task where the user has set none."""
    if not evaluator.dataset.real:
        # A figure from synthetic inputs says nothing of accuracy.
        return Gates()
    tasks = {task.name for task in evaluator.tasks}
    if "generate" in tasks:
        return Gates(max_kl=_DEFAULT_KL)
    if tasks == {"audio"}:
        return Gates(min_agreement=_DEFAULT_AUDIO_AGREEMENT)
    return Gates(min_sqnr=_FED_BACK_SQNR_DB if feeds_back else _DEFAULT_SQNR_DB, min_agreement=_DEFAULT_AGREEMENT)


def margins_of(verdicts: Sequence[Verdict], are_default_gates: bool) -> Margins:
    """Return the margins of one model. The first verdict is on the held-out samples, and any other on fitted ones."""
    held_out = verdicts[0]
    if held_out.ruined or any(output.new_non_finite for output in held_out.check.outputs):
        return Margins(-math.inf, -math.inf)
    if are_default_gates:
        return _default_margins(verdicts)
    held_out_margin = min(margin(gate)[0] for gate in held_out.gates)
    bounds = [_lower_prediction_bound(_gate_margins(gate.gate, verdicts)) for gate in held_out.gates]
    return Margins(held_out_margin, min(held_out_margin, *bounds))


def _default_margins(verdicts: Sequence[Verdict]) -> Margins:
    """Go by the first default gate that every set of samples can measure. It has its allowance for chance built in."""
    for gate in verdicts[0].gates:
        measured = _gate_margins(gate.gate, verdicts)
        if all(math.isfinite(found.value) for found in measured):
            return Margins(measured[0].value, min(measured[0].value, _pooled_mean(measured)))
    # Some outputs differ in length and the model has no task, so the others have to stand for it.
    sqnr_db = verdicts[0].check.sqnr_db if verdicts[0].gates else None
    room = 0.0 if sqnr_db is None else sqnr_db - verdicts[0].gates[0].limit
    return Margins(room, room)


def _gate_margins(name: GateName, verdicts: Sequence[Verdict]) -> list[_GateMargin]:
    """Return one gate's margin on each set of samples that was held to it."""
    margins = []
    for verdict in verdicts:
        for gate in verdict.gates:
            if gate.gate is name:
                value, standard_error = margin(gate)
                margins.append(_GateMargin(verdict.check.samples, value, standard_error, verdict.check.fitted_on))
    return margins


def _pooled_mean(margins: Sequence[_GateMargin]) -> float:
    """Return the mean margin over all the samples, less the advantage of those that were calibrated on."""
    total = 0.0
    for measured in margins:
        bias = _OPTIMISM_BIAS if measured.is_calibration_data else 0.0
        total += measured.samples * (measured.value - bias)
    return total / _sample_count(margins)


def _lower_prediction_bound(margins: Sequence[_GateMargin]) -> float:
    """Return the margin that a set of new samples should still have, with 95% confidence."""
    samples = _sample_count(margins)
    weighted_errors = [measured.samples * measured.standard_error for measured in margins]
    standard_error = math.hypot(*weighted_errors) / samples
    # The new samples' mean varies too. Its variance is taken to be at most that of the measured mean.
    variance_ratio = min(samples / _NEW_SAMPLES, 1)
    prediction_error = standard_error * math.sqrt(1 + variance_ratio)
    return _pooled_mean(margins) - _student_t(margins[0].samples) * prediction_error


def _student_t(held_out_samples: int) -> float:
    """Return Student's 95% quantile for a standard error from so few samples, by the first term of its series."""
    degrees_of_freedom = max(held_out_samples - 1, 1)
    return _Z_95 + (_Z_95**3 + _Z_95) / (4 * degrees_of_freedom)


def _sample_count(margins: Sequence[_GateMargin]) -> int:
    return sum(measured.samples for measured in margins) or 1
