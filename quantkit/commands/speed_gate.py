"""`compare --min-speedup` times the two models on the samples, where it is given no program to time."""

from dataclasses import replace

from quantkit.pipeline.verification import TIME_IT_ELSEWHERE, speedup_gate
from quantkit.report.verdict import Verdict
from quantkit.report.wording import gate_failures
from quantkit.workloads.race import Lap


def held_to_speed(verdict: Verdict, min_speedup: float | None, lap: Lap | None) -> Verdict:
    """Add the gate on speed to a verdict, if one was set. A simulated model has no lap."""
    if min_speedup is None:
        return verdict
    if lap:
        verdict = replace(verdict, speed=lap.speed)
    gate = speedup_gate(min_speedup, lap.speed if lap else None)
    if not gate.passed and not verdict.failures:
        remedy = "`quantkit quantize` looks for a scheme that is faster" if lap else TIME_IT_ELSEWHERE
        verdict = replace(verdict, remedy=remedy)
    return replace(verdict, gates=[*verdict.gates, gate], failures=[*verdict.failures, *gate_failures([gate])])
