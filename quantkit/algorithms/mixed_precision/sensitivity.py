"""Sensitivity analysis: how much of the error at the outputs each rounding causes."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.algorithms.simulation import SWITCHES, Simulation, Switch
from quantkit.calibration.statistics import LARGEST_SIGNAL
from quantkit.core.events import track
from quantkit.core.modes import Mode
from quantkit.core.types import Array, Feed, Outputs, Runner
from quantkit.evaluate.runners import open_runner
from quantkit.evaluate.tasks.task import Task
from quantkit.graph.layers import Layer
from quantkit.graph.operators import Family
from quantkit.pipeline.build import Solved
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import SIMULATED, Settings
from quantkit.workloads.workload import Harness


@dataclass(frozen=True)
class SensitivitySettings:
    # The roundings are first measured in this many groups, and then in at most this many runs in all.
    first_groups: int
    most_runs: int
    # A group is halved only while it holds this share of the error that is not yet located.
    least_share: float
    # Every run copies the weights that have a switch, so a model with more has only its activations measured.
    most_weights: int
    # A table can only go back to float, at four times its size.
    with_tables: bool = False


@dataclass(frozen=True)
class _Switched:
    runner: Runner
    states: Array

    def run(self, feed: Feed) -> dict[str, Any]:
        return self.runner.run(feed | {SWITCHES: self.states})


class SensitivityAnalysis:
    """One session, in which each rounding can be switched on alone."""

    def __init__(
        self,
        solved: Solved,
        rig: Harness,
        runtime: Runtime,
        settings: SensitivitySettings,
        task: Task | None,
    ) -> None:
        plan = solved.plan
        weights = sum(layer.weight.size for layer in plan.layers.values() if layer.family is not Family.TABLE)

        def has_switch(layer: Layer) -> bool:
            if layer.family is Family.TABLE and not settings.with_tables:
                return False
            copied = weights + layer.weight.size * (layer.family is Family.TABLE)
            return copied <= settings.most_weights or plan.mode(layer.node) is Mode.BLOCKS

        simulation = Simulation(plan, solved.parameters, True, has_switch)
        self.switches = simulation.switches
        self._rig = rig
        self._settings = settings
        self._task_error = task.error if task else None
        self._runner = open_runner(simulation.model, runtime, "the simulated model", Settings("none", SIMULATED))
        self._exact = self._run(())

    def _run(self, on: Iterable[Switch]) -> list[Outputs]:
        states = np.zeros(len(self.switches), bool)
        states[[self.switches[each] for each in on]] = True
        return [self._rig.run(_Switched(self._runner, states), feed) for feed in self._rig.inputs]

    def error(self, on: Iterable[Switch]) -> float:
        """The outputs' noise as a share of their power, with only these roundings."""
        return sum(map(self._error_of, self._exact, self._run(on))) / len(self._exact)

    def _error_of(self, exact: Outputs, noisy: Outputs) -> float:
        if self._task_error:
            with suppress(KeyError):  # a stretch of other parts does not put out what the task reads
                return self._task_error(exact, noisy)
        return sum(_noise_share(exact[name], noisy[name]) for name in exact)

    def sensitivities(self) -> dict[Switch, float]:
        """Errors add up, near enough. So groups are measured, and the worst is halved for as long as it matters."""
        settings, switches = self._settings, list(self.switches)
        size = -(-len(switches) // settings.first_groups) or 1
        first = [switches[start : start + size] for start in range(0, len(switches), size)]
        groups = [(self.error(group), group) for group in track(first, "Measuring sensitivity", len(first))]
        halvings = (settings.most_runs - len(groups)) // 2
        for _ in track(range(halvings), "Locating the error", halvings):
            unlocated = [each for each in groups if len(each[1]) > 1]
            error, group = max(unlocated, key=lambda each: each[0], default=(0.0, []))
            if error <= settings.least_share * sum(each for each, _ in unlocated):
                break
            groups.remove((error, group))
            groups += [(self.error(half), half) for half in (group[: len(group) // 2], group[len(group) // 2 :])]
        return {switch: error / len(group) for error, group in groups for switch in group}


def _noise_share(exact: Any, noisy: Any) -> float:
    if not (isinstance(exact, np.ndarray) and exact.dtype.kind == "f" and exact.shape == noisy.shape):
        return 0.0
    exact, noisy = exact.astype(np.float32, copy=False), noisy.astype(np.float32, copy=False)
    is_signal = np.abs(exact) < LARGEST_SIGNAL
    noise = np.square(noisy[is_signal] - exact[is_signal], dtype=np.float64).sum()
    power = np.square(exact[is_signal], dtype=np.float64).sum()
    return float(np.nan_to_num(noise / (power + 1e-30), nan=1.0, posinf=1.0))
