"""Building a search's candidates, and holding each to the gates with room for chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from quantkit.algorithms.reconstruction.choice import SEARCH_SAMPLES
from quantkit.core.events import listening, note
from quantkit.evaluate.evaluator import SEARCH_MEMORY
from quantkit.evaluate.gates import margin
from quantkit.evaluate.speed import speed_against_float
from quantkit.pipeline.state import Choices, State
from quantkit.report.figures import counted
from quantkit.report.verdict import Check, GateName, Verdict


@dataclass(frozen=True)
class TrialSettings:
    # Fewer held-out samples than this say too little, so as many of those that were fitted on are judged too.
    telling_samples: int = 48
    # Those are never clipped by surprise, and flatter a model by about this: in points, or in dB.
    flattery: float = 0.5
    # A gate is to be met by this many standard errors, which chance alone gives one time in twenty.
    standard_errors: float = 1.645
    # Timings closer than this are noise, and the model with the fewest changes wins.
    same_speed: float = 0.95


TRIALS = TrialSettings()


@dataclass(frozen=True)
class Proposal:
    """A candidate for each part at once. Its shares are of the whole model."""

    choices: Choices
    slowdown: float = 0.0
    float_macs: float = 0.0

    @property
    def nodes(self) -> list[str]:
        return [name for choices in self.choices.values() for name in choices]


@dataclass(frozen=True)
class Trial:
    proposal: Proposal
    is_fitted: bool
    # On the held-out samples.
    check: Check
    # The least margin over the gates, negative where one is missed: as measured, and less what chance could give.
    held_out_margin: float
    margin: float
    # Over float, where the search times its trials.
    speedup: float | None


class Trials:
    """Of the models that are built, only the best so far stays in memory."""

    def __init__(self, start: State, is_timed: bool) -> None:
        self.seen: list[Trial] = []
        self._start = start
        self._is_timed = is_timed
        self._kept: tuple[Trial, State] | None = None
        evaluator, real = start.samples.evaluator, start.samples.real
        evaluator.reference.memory = SEARCH_MEMORY
        self._evaluators = [evaluator]
        unlabelled = replace(evaluator.config.gates, max_drop=None)
        if real and unlabelled and evaluator.dataset.count < TRIALS.telling_samples:
            self._evaluators.append(evaluator.on(real.subsample(TRIALS.telling_samples), unlabelled))

    def attempt(self, proposal: Proposal, fitted: bool = False) -> Trial:
        for trial in self.seen:
            if trial.proposal is proposal and trial.is_fitted == fitted:
                return trial
        state = self._build(proposal, fitted)
        runners = state.workload.runners(cache(state.open_built))
        with listening():
            ways = [[evaluator.verdict(runner) for evaluator in self._evaluators] for runner in runners]
        speed = speed_against_float(self._evaluators[0].reference, runners[0]) if self._is_timed else None
        # The gates must hold in every way that the parts can be run.
        held_out = min(margin(gate)[0] for verdicts in ways for gate in verdicts[0].gates)
        sure = min(held_out, *(_sure_margin(gate.gate, verdicts) for verdicts in ways for gate in verdicts[0].gates))
        trial = Trial(proposal, fitted, ways[0][0].check, held_out, sure, speed.speedup if speed else None)
        changed = f"{counted(len(proposal.nodes), 'node')} changed{' and fitted' * fitted}"
        note(f"With {changed}, the gates' margin is {held_out:+.2f}, and {sure:+.2f} after allowing for chance.")
        self.seen.append(trial)
        if self.best() is trial:
            self._kept = trial, state
        return trial

    def _build(self, proposal: Proposal, fitted: bool) -> State:
        start, data = self._start, self._start.samples.real
        if fitted and data:
            changed = start.reassigned(proposal.choices)
            works_harder = start.config.effort == "high"
            return (
                changed.refitted(data, "all")
                if works_harder
                else changed.refitted(data.subsample(SEARCH_SAMPLES), "fitted")
            )
        if not proposal.nodes:
            return start
        if start.rounding != "default":
            start = replace(start, parts={name: replace(part, built=None) for name, part in start.parts.items()})
        return replace(start.reassigned(proposal.choices).built(), rounding="default").reporting(high_effort=None)

    def best(self) -> Trial:
        """The fastest that surely meets the gates, or else the one that came closest."""
        met = [trial for trial in self.seen if trial.margin >= 0]
        if not met:
            return max(self.seen, key=lambda trial: (trial.held_out_margin >= 0, trial.margin))
        fastest = max(trial.speedup or 0 for trial in met)
        as_fast = (trial for trial in met if (trial.speedup or 0) >= TRIALS.same_speed * fastest)
        return min(as_fast, key=lambda trial: (trial.proposal.slowdown, -trial.margin))

    def state_of(self, trial: Trial) -> State:
        return self._kept[1] if self._kept and self._kept[0] is trial else self._build(trial.proposal, trial.is_fitted)


def _sure_margin(name: GateName, verdicts: Sequence[Verdict]) -> float:
    """Pooled over all the samples, less the part of it that their spread could account for."""
    sides = [
        (verdict.check.samples, *margin(gate), TRIALS.flattery * verdict.check.fitted_on)
        for verdict in verdicts
        for gate in verdict.gates
        if gate.gate is name
    ]
    total = sum(samples for samples, *_ in sides) or 1
    pooled = sum(samples * (room - flattery) for samples, room, _, flattery in sides) / total
    spread = math.hypot(*(samples * spread for samples, _, spread, _ in sides)) / total
    return pooled - TRIALS.standard_errors * spread
