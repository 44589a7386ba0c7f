"""A trial builds one of a search's proposals and holds it to the gates, with an allowance for sampling error."""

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

# Fewer held-out samples than this say too little, so this many calibration samples are judged too.
_SIGNIFICANT_SAMPLES = 48
# Calibration samples are never clipped by surprise, so a model scores better on them by about this, in points or dB.
_OPTIMISM_BIAS = 0.5
# A gate is to be met by this many standard errors, which chance alone gives one time in twenty.
_Z_95 = 1.645
# A model with this share of another's speed counts as equally fast, since timings are noisy.
SAME_SPEED = 0.95


@dataclass(frozen=True)
class Proposal:
    """A proposal changes the precision of nodes in all the parts at once."""

    choices: Choices
    # These are shares of the whole model's estimated time, and of its multiply-accumulates.
    slowdown: float = 0.0
    float_macs: float = 0.0

    @property
    def nodes(self) -> list[str]:
        """Return the names of the nodes that it changes."""
        names: list[str] = []
        for choices in self.choices.values():
            names.extend(choices)
        return names


@dataclass(frozen=True)
class Trial:
    """A trial holds what was measured of one proposal."""

    proposal: Proposal
    is_reconstructed: bool
    # The comparison with float on the held-out samples.
    check: Check
    # The least margin over the gates on the held-out samples. It is negative where a gate is missed.
    held_out_margin: float
    # The least margin that new samples should still have, with 95% confidence.
    margin: float
    # The speed-up over float, where the search times its trials.
    speedup: float | None


@dataclass(frozen=True)
class _GateMargin:
    """One set of samples is this far on the safe side of a gate."""

    samples: int
    value: float
    standard_error: float
    is_calibration_data: bool


class Trials:
    """This builds and measures proposals, each only once. Of the models, only the best so far stays in memory."""

    def __init__(self, start: State, is_timed: bool) -> None:
        self.seen: list[Trial] = []
        self._start = start
        self._is_timed = is_timed
        self._best_built: tuple[Trial, State] | None = None
        held_out = start.samples.evaluator
        held_out.reference.memory = SEARCH_MEMORY
        # The evaluator of the held-out samples always comes first.
        self._evaluators = [held_out]
        calibration_samples = start.samples.real
        gates_without_labels = replace(held_out.config.gates, max_drop=None)
        if calibration_samples and gates_without_labels and held_out.dataset.count < _SIGNIFICANT_SAMPLES:
            more_samples = calibration_samples.subsample(_SIGNIFICANT_SAMPLES)
            self._evaluators.append(held_out.on(more_samples, gates_without_labels))

    def attempt(self, proposal: Proposal, reconstructed: bool = False) -> Trial:
        """Return the trial of a proposal, with or without layer-wise reconstruction. Build it if it is new."""
        for trial in self.seen:
            if trial.proposal is proposal and trial.is_reconstructed == reconstructed:
                return trial
        state = self._build(proposal, reconstructed)
        trial = self._measure(state, proposal, reconstructed)
        note(_describe(trial))
        self.seen.append(trial)
        if self.best() is trial:
            self._best_built = (trial, state)
        return trial

    def best(self) -> Trial:
        """Return the fastest trial that meets the gates with confidence, or else the one that came closest."""
        passing = [trial for trial in self.seen if trial.margin >= 0]
        if not passing:
            return max(self.seen, key=lambda trial: (trial.held_out_margin >= 0, trial.margin))
        best_speedup = max(trial.speedup or 0 for trial in passing)
        as_fast = [trial for trial in passing if (trial.speedup or 0) >= SAME_SPEED * best_speedup]
        return min(as_fast, key=lambda trial: (trial.proposal.slowdown, -trial.margin))

    def state_of(self, trial: Trial) -> State:
        """Return the trial's model, which is built again unless it is the one in memory."""
        if self._best_built is not None:
            kept_trial, kept_state = self._best_built
            if kept_trial is trial:
                return kept_state
        return self._build(trial.proposal, trial.is_reconstructed)

    def _build(self, proposal: Proposal, reconstructed: bool) -> State:
        start = self._start
        samples = start.samples.real
        if reconstructed and samples:
            changed = start.reassigned(proposal.choices)
            if start.config.effort == "high":
                return changed.refitted(samples, "all")
            return changed.refitted(samples.subsample(SEARCH_SAMPLES), "fitted")
        if not proposal.nodes:
            return start
        if start.rounding != "default":
            # The start was reconstructed and this model is not to be, so none of its built parts can be reused.
            unbuilt_parts = {name: replace(part, built=None) for name, part in start.parts.items()}
            start = replace(start, parts=unbuilt_parts)
        built = start.reassigned(proposal.choices).built()
        return replace(built, rounding="default").reporting(high_effort=None)

    def _measure(self, state: State, proposal: Proposal, reconstructed: bool) -> Trial:
        """Hold a built model to the gates, in every way that its parts can be run, and time it if the search does."""
        runners = state.workload.runners(cache(state.open_built))
        verdicts_by_runner = []
        with listening():
            for runner in runners:
                verdicts_by_runner.append([evaluator.verdict(runner) for evaluator in self._evaluators])
        speed = speed_against_float(self._evaluators[0].reference, runners[0]) if self._is_timed else None

        held_out_margins = []
        lower_bounds = []
        for verdicts in verdicts_by_runner:
            for gate in verdicts[0].gates:
                value, _ = margin(gate)
                held_out_margins.append(value)
                lower_bounds.append(_lower_confidence_bound(_margins_of(gate.gate, verdicts)))
        held_out_margin = min(held_out_margins)
        return Trial(
            proposal,
            reconstructed,
            check=verdicts_by_runner[0][0].check,
            held_out_margin=held_out_margin,
            margin=min(held_out_margin, *lower_bounds),
            speedup=speed.speedup if speed else None,
        )


def _describe(trial: Trial) -> str:
    """Say in a sentence how the trial fared."""
    changes = f"{counted(len(trial.proposal.nodes), 'node')} changed"
    if trial.is_reconstructed:
        changes += " and the layers fitted"
    if trial.margin >= 0:
        return f"With {changes}, the model meets the gates."
    if trial.held_out_margin >= 0:
        return f"With {changes}, the model meets the gates, but too narrowly to hold on other samples."
    if math.isfinite(trial.held_out_margin):
        return f"With {changes}, the model misses a gate by {-trial.held_out_margin:.2f}."
    return f"With {changes}, the model misses a gate."


def _margins_of(name: GateName, verdicts: Sequence[Verdict]) -> list[_GateMargin]:
    """Return one gate's margin on each set of samples that was held to it."""
    margins = []
    for verdict in verdicts:
        for gate in verdict.gates:
            if gate.gate is name:
                value, standard_error = margin(gate)
                margins.append(_GateMargin(verdict.check.samples, value, standard_error, verdict.check.fitted_on))
    return margins


def _lower_confidence_bound(margins: Sequence[_GateMargin]) -> float:
    """Pool the sets of samples, and return the margin that new samples should still have, with 95% confidence."""
    weighted_values = []
    weighted_errors = []
    for measured in margins:
        bias = _OPTIMISM_BIAS if measured.is_calibration_data else 0.0
        weighted_values.append(measured.samples * (measured.value - bias))
        weighted_errors.append(measured.samples * measured.standard_error)
    total_samples = sum(measured.samples for measured in margins) or 1
    mean = sum(weighted_values) / total_samples
    standard_error = math.hypot(*weighted_errors) / total_samples
    return mean - _Z_95 * standard_error
