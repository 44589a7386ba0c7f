"""Sensitivity analysis measures how much of the error at the outputs each quantizer causes."""

import math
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
    """The settings bound the time and the memory of an analysis."""

    # The quantizers are first measured in this many groups, and then in at most this many runs in all.
    first_groups: int
    most_runs: int
    # A group is halved only while it holds this share of the error that is not yet located.
    least_share: float
    # Every run copies the weights that have a switch, so a model with more has only its activations measured.
    most_weights: int
    # A table can only go back to float, at four times its size.
    with_tables: bool = False


@dataclass(frozen=True)
class _SwitchedRunner:
    """This runs a simulated model with each quantizer on or off, as `states` says."""

    runner: Runner
    states: Array

    def run(self, feed: Feed) -> dict[str, Any]:
        return self.runner.run(feed | {SWITCHES: self.states})


@dataclass(frozen=True)
class _MeasuredGroup:
    """These quantizers cause this error when they alone are on."""

    error: float
    switches: list[Switch]


class SensitivityAnalysis:
    """The analysis holds one session of a simulated model, in which each quantizer can be switched on alone."""

    def __init__(
        self,
        solved: Solved,
        harness: Harness,
        runtime: Runtime,
        settings: SensitivitySettings,
        task: Task | None,
    ) -> None:
        plan = solved.plan
        weight_count = sum(layer.weight.size for layer in plan.layers.values() if layer.family is not Family.TABLE)

        def has_switch(layer: Layer) -> bool:
            copied_weights = weight_count
            if layer.family is Family.TABLE:
                if not settings.with_tables:
                    return False
                copied_weights += layer.weight.size
            return copied_weights <= settings.most_weights or plan.mode(layer.node) is Mode.BLOCKS

        simulation = Simulation(plan, solved.parameters, switched=True, has_switch=has_switch)
        self.switches = simulation.switches
        self._harness = harness
        self._settings = settings
        self._task_error = task.error if task else None
        self._runner = open_runner(simulation.model, runtime, "the simulated model", Settings("none", SIMULATED))
        self._float_outputs = self._run(switched_on=())

    def error(self, switched_on: Iterable[Switch]) -> float:
        """Return the outputs' noise as a share of their power, with only these quantizers on."""
        errors = map(self._sample_error, self._float_outputs, self._run(switched_on))
        return sum(errors) / len(self._float_outputs)

    def sensitivities(self) -> dict[Switch, float]:
        """Estimate the error of each quantizer, in far fewer runs than there are quantizers.

        Errors add up, near enough. So groups are measured, and the worst is halved for as long as it matters.
        The quantizers that are still in one group at the end share its error evenly.
        """
        settings = self._settings
        switches = list(self.switches)
        group_size = math.ceil(len(switches) / settings.first_groups) or 1
        first_groups = [switches[start : start + group_size] for start in range(0, len(switches), group_size)]
        groups = [self._measure(group) for group in track(first_groups, "Measuring sensitivity", len(first_groups))]

        halvings = (settings.most_runs - len(groups)) // 2
        for _ in track(range(halvings), "Locating the error", halvings):
            divisible = [group for group in groups if len(group.switches) > 1]
            if not divisible:
                break
            worst = max(divisible, key=lambda group: group.error)
            unlocated_error = sum(group.error for group in divisible)
            if worst.error <= settings.least_share * unlocated_error:
                break
            groups.remove(worst)
            middle = len(worst.switches) // 2
            groups.append(self._measure(worst.switches[:middle]))
            groups.append(self._measure(worst.switches[middle:]))

        errors = {}
        for group in groups:
            for switch in group.switches:
                errors[switch] = group.error / len(group.switches)
        return errors

    def _measure(self, switches: list[Switch]) -> _MeasuredGroup:
        return _MeasuredGroup(self.error(switches), switches)

    def _run(self, switched_on: Iterable[Switch]) -> list[Outputs]:
        """Return the outputs for each sample, with only these quantizers on."""
        states = np.zeros(len(self.switches), bool)
        for switch in switched_on:
            states[self.switches[switch]] = True
        return [self._harness.run(_SwitchedRunner(self._runner, states), feed) for feed in self._harness.inputs]

    def _sample_error(self, exact: Outputs, noisy: Outputs) -> float:
        """Return one sample's error by the task's own measure, or else as the sum of its outputs' relative noise."""
        if self._task_error:
            # A call sequence of other parts does not put out what the task reads.
            with suppress(KeyError):
                return self._task_error(exact, noisy)
        return sum(_relative_noise(exact[name], noisy[name]) for name in exact)


def _relative_noise(exact: Any, noisy: Any) -> float:
    """Return the noise of one output as a share of its power, or zero if the two cannot be compared as floats."""
    is_float_array = isinstance(exact, np.ndarray) and exact.dtype.kind == "f"
    if not is_float_array or exact.shape != noisy.shape:
        return 0.0
    exact = exact.astype(np.float32, copy=False)
    noisy = noisy.astype(np.float32, copy=False)
    # A mask's huge values would drown everything else.
    is_signal = np.abs(exact) < LARGEST_SIGNAL
    noise = np.square(noisy[is_signal] - exact[is_signal], dtype=np.float64).sum()
    power = np.square(exact[is_signal], dtype=np.float64).sum()
    return float(np.nan_to_num(noise / (power + 1e-30), nan=1.0, posinf=1.0))
