"""`compare --min-speedup` times the two models on the samples, where it is given no program to time."""

from dataclasses import replace

from quantkit.report.verdict import Gate, GateName, Verdict
from quantkit.report.wording import gate_failures
from quantkit.workloads.race import Lap


def held_to_speed(verdict: Verdict, least: float | None, lap: Lap | None) -> Verdict:
    """Add the gate on speed to a verdict, if one was set. A simulated model has no lap."""
    if least is None:
        return verdict
    if lap is None:
        gate = replace(Gate.held(GateName.MIN_SPEEDUP, least, None), cause="the model cannot be timed on this machine")
        remedy = "Time it on its own device, with `quantkit bench`"
    else:
        verdict = replace(verdict, speed=lap.speed)
        gate = Gate.held(GateName.MIN_SPEEDUP, least, lap.speed.speedup)
        remedy = "`quantkit quantize` looks for a scheme that is faster"
    if not gate.passed and not verdict.failures:
        verdict = replace(verdict, remedy=remedy)
    return replace(verdict, gates=[*verdict.gates, gate], failures=[*verdict.failures, *gate_failures([gate])])
