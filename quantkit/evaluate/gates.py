"""Holding figures to the gates. A gate never passes on evidence that is missing."""

import math
from collections.abc import Sequence
from dataclasses import replace

from quantkit.core.events import warn
from quantkit.core.options import JudgeOptions
from quantkit.core.wording import counted
from quantkit.evaluate.fidelity import decibels
from quantkit.report.verdict import Check, Gate, GateName, Measure, Verdict

_GATES = ("min_sqnr", "min_agreement", "max_drop", "max_kl")
# A mean of errors settles on few samples, and a count of changed answers does not.
_FEWEST_FOR_A_MEAN, _FEWEST_FOR_A_COUNT = 8, 20


def is_gated(options: JudgeOptions) -> bool:
    return any(key in options for key in _GATES)


def hold_to_gates(verdict: Verdict, options: JudgeOptions) -> list[Gate]:
    check, gates = verdict.check, []
    if "min_sqnr" in options:
        gates.append(Gate.held(GateName.MIN_SQNR, options["min_sqnr"], *worst_output(check)))
    if "min_agreement" in options:
        percent = check.agreement.percent if check.agreement else None
        gates.append(Gate.held(GateName.MIN_AGREEMENT, options["min_agreement"], percent))
    if "max_drop" in options:
        gates.append(Gate.held(GateName.MAX_DROP, options["max_drop"], *_largest_drop(verdict)))
    if "max_kl" in options:
        gates.append(Gate.held(GateName.MAX_KL, options["max_kl"], check.agreement.kl if check.agreement else None))
    if any(output.float_non_finite or output.new_non_finite for output in check.outputs):
        return [replace(gate, value=None, passed=False, subject=None) for gate in gates]
    return gates


def worst_output(check: Check) -> tuple[float | None, str | None]:
    """The least SQNR, and whose it is. An output that matches or not counts its share of mismatches as its error."""
    figures = {}
    for output in check.outputs:
        if output.match_percent is not None:
            figures[output.name] = decibels(1, (1 - output.match_percent / 100) ** 2)
        elif output.sqnr_db is not None:
            figures[output.name] = output.sqnr_db
    name = min(figures, key=figures.__getitem__, default=None)
    return (None, None) if name is None else (figures[name], name if len(check.outputs) > 1 else None)


def _largest_drop(verdict: Verdict) -> tuple[float | None, str | None]:
    if metrics := verdict.metrics:
        drops = {name: figure - metrics.quantized.get(name, math.nan) for name, figure in metrics.float.items()}
        name = max(drops, key=lambda each: math.inf if math.isnan(drops[each]) else drops[each], default=None)
        return (None, None) if name is None else (drops[name], name)
    if (scores := verdict.accuracy) and (name := next(iter(scores.float), None)):
        return scores.float[name].percent - scores.quantized[name].percent, None
    return None, None


def margin(gate: Gate) -> float:
    """By how much a gate is met, in points or dB; negative where it is missed."""
    if gate.value is None:
        return -math.inf
    if gate.gate is GateName.MAX_KL:
        return decibels(gate.limit, gate.value)
    return gate.value - gate.limit if gate.most is None else gate.limit + 1e-9 - gate.value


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
        if output.sqnr_db is None and output.match_percent is None and not output.float_non_finite:
            warn(f"The output {output.name!r} held no value in any sample, so the gates say nothing of it.")
