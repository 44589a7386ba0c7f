"""Climbing from the default towards float, to the first model that meets the gates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx_ir as ir

from quantkit.core.events import listening, note
from quantkit.core.options import JudgeOptions
from quantkit.core.wording import counted
from quantkit.data.dataset import Dataset
from quantkit.evaluate.evaluator import SEARCH_MEMORY, Evaluator
from quantkit.evaluate.fidelity import decibels
from quantkit.evaluate.gates import is_gated, margin
from quantkit.evaluate.speed import speed_against_float
from quantkit.quantize.build import Built, Solved, solve
from quantkit.quantize.plan.precision import Reason
from quantkit.report.verdict import Check
from quantkit.runtime.providers import CPU
from quantkit.tuning.fallbacks import Candidate, Fallbacks
from quantkit.tuning.node_times import node_times, slower_in_integers
from quantkit.tuning.sensitivity import SensitivityAnalysis, Switch, sensitivities
from quantkit.tuning.subject import Part, Subject

RANKING_SAMPLES, _FIRST_GROUPS, _MOST_RUNS = 2, 32, 128
_MOST_SWITCHED_WEIGHTS = 1 << 28
_MOST_RUNGS = 32
# Timings closer than this are noise, and the model with the fewest changes wins.
SAME_SPEED = 0.95
# Fewer held-out samples than this meet a gate too often by luck, so a model must also meet it on as many others.
_TELLING_SAMPLES = 48
# Samples that were fitted on are never clipped by surprise, and flatter a model by about this: in points, or in dB.
_FLATTERY = 0.5
# About this share of the weights' error outlives fitting, and fitting is trusted to repeat this share of its gain.
_LEFT_BY_FITTING, _REPEATED_GAIN = 0.3, 0.9


@dataclass(frozen=True)
class Trial:
    step: Candidate
    is_fitted: bool
    built: Mapping[str, Built]
    # On the held-out samples.
    check: Check
    # The least margin over the gates, which is negative where one is missed: on the held-out samples, and on all.
    held_out_margin: float
    margin: float
    # Over float, where the search times its trials.
    speedup: float | None = None

    @property
    def merit(self) -> tuple[bool, float]:
        return self.held_out_margin >= 0, self.margin


class Ladder:
    """Cures are ranked on samples that were fitted on, and each rung is judged on the held-out ones."""

    def __init__(self, subject: Subject, evaluator: Evaluator, times: bool) -> None:
        self._subject, self._times, self._judges, real = subject, times, [evaluator], subject.data
        evaluator.reference.memory = SEARCH_MEMORY
        unlabelled = cast(
            JudgeOptions, {key: each for key, each in evaluator.options.items() if key not in ("max_drop", "metric")}
        )
        if real and evaluator.dataset.count < _TELLING_SAMPLES and is_gated(unlabelled):
            self._judges.append(evaluator.on(real.spread(_TELLING_SAMPLES), unlabelled))
        self.trials: list[Trial] = []

    def rungs(self, reason: Reason, plain_float: bool, may_fit: bool, most_macs: float = 1.0) -> list[Candidate]:
        """The default comes first. Where the search times, it also tries float for what is slower on integers."""
        start, climbs, weights = Candidate({}, 0, 0, 0), list[list[Candidate]](), list[int]()
        default = self.attempt(start)
        for name, part in self._subject.parts.items():
            job, solved, times = part.job, solve(part.job, part.draft), None
            damage = self._damage(part, solved, may_fit)
            # A decoder's time is mostly that of single tokens, which a profile of one feed does not show.
            if self._times and job.runtime.provider == CPU and not self._subject.generates:
                times = node_times(job, solved.plan, default.built[name], part.feeds[0])
                if (slower := slower_in_integers(solved.plan, times)) and default.speedup:
                    trial = self.attempt(Candidate(slower, 0, -1e-6, 0))
                    start = trial.step if SAME_SPEED * (trial.speedup or 0) > default.speedup else start
            cures = Fallbacks(job, solved.plan, part.feeds[0], reason, plain_float, times)
            climbs.append(cures.steps(damage, most_macs=most_macs, ends_in_float=not job.scheme.target.npu_ops))
            weights.append(cures.all_macs)
        return [start, *_side_by_side(start, climbs, weights)]

    def _damage(self, part: Part, solved: Solved, may_fit: bool) -> dict[Switch, float]:
        # A decoder's other outputs are its cache, which counts only through later logits.
        outputs = 1 if self._subject.generates else None
        board = SensitivityAnalysis(
            solved.plan, solved.parameters, part.feeds, part.job.runtime, _MOST_SWITCHED_WEIGHTS, outputs
        )
        damage = sensitivities(board, _FIRST_GROUPS, _MOST_RUNS, 0.002) if board.switches else {}
        return {
            key: error * _LEFT_BY_FITTING ** (may_fit and isinstance(key, ir.Node)) for key, error in damage.items()
        }

    def attempt(self, step: Candidate, fitted: bool = False) -> Trial:
        if known := next((each for each in self.trials if each.step is step and each.is_fitted == fitted), None):
            return known
        built = self._subject.build(step.choices, fitting_set(self._subject.data) if fitted else None)
        runner, margins, checks = self._subject.runner(built), list[float](), []
        for evaluator in self._judges:
            with listening():
                verdict = evaluator.verdict(runner)
            margins.append(min(map(margin, verdict.gates)) - _FLATTERY * bool(margins))
            checks.append(verdict.check)
        speed = speed_against_float(self._judges[0].reference, runner) if self._times else None
        trial = Trial(step, fitted, built, checks[0], margins[0], min(margins), speed.speedup if speed else None)
        note(
            f"With {counted(len(step.choices), 'node')} changed{' and fitted' * fitted}, the gates' margin is "
            f"{trial.margin:+.2f}."
        )
        self.trials.append(trial)
        return trial

    def climb(self, rungs: Sequence[Candidate], needed: float = 0.0) -> int:
        """By bisection, the first rung above the default with this margin; or else the last."""
        low, high = 0, len(rungs)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self.attempt(rungs[middle]).margin >= needed else (middle, high)
        return min(high, len(rungs) - 1)

    def climb_with_fitting(self, rungs: Sequence[Candidate], may_fit: bool) -> None:
        """Fitting costs no speed and much time, so it is tried only at the default and where it should just suffice."""
        default = self.attempt(rungs[0])
        if default.margin >= 0:
            return
        gain = self.attempt(rungs[0], fitted=True).margin - default.margin if may_fit else 0.0
        if default.margin + gain >= 0:
            return
        if gain > _FLATTERY / 2:
            # Fitting removes a fixed amount of noise, which counts for more dB as the cures remove the rest.
            removed = 10 ** (-default.margin / 10) * (1 - 10 ** (-gain / 10))
            index = self.climb(rungs, decibels(1, 1 + _REPEATED_GAIN * removed))
            if (
                any(trial.margin >= 0 and trial.step is rungs[index] for trial in self.trials)
                or self.attempt(rungs[index], fitted=True).margin >= 0
            ):
                return
            rungs = rungs[index:]
            gain = self.attempt(rungs[0], fitted=True).margin - self.attempt(rungs[0]).margin
            if self.attempt(rungs[self.climb(rungs, -gain)], fitted=True).margin >= 0:
                return
        self.climb(rungs)


def _side_by_side(start: Candidate, climbs: Sequence[Sequence[Candidate]], weights: Sequence[int]) -> list[Candidate]:
    """The parts climb together. The first cures do the most, so the rungs lie closest there."""
    heights = {
        tuple(round(len(steps) ** (index / _MOST_RUNGS)) if steps else 0 for steps in climbs)
        for index in range(_MOST_RUNGS + 1)
    }
    rungs = []
    for height in sorted(filter(any, heights)):
        steps = [steps[number - 1] if number else start for steps, number in zip(climbs, height, strict=True)]
        choices = {name: choice for step in (start, *steps) for name, choice in step.choices.items()}
        shares = np.average([(step.removed, step.slowdown, step.float_macs) for step in steps], 0, weights)
        rungs.append(Candidate(choices, *shares.tolist()))
    return rungs


def fitting_set(data: Dataset | None) -> Dataset | None:
    """A search fits on fewer samples than high effort does, and a replayed plan on the same ones."""
    return data.spread(_TELLING_SAMPLES) if data else None
