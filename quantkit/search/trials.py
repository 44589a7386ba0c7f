"""A trial measures one built model: its accuracy on held-out samples, its size, and its speed against float."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from quantkit.algorithms.reconstruction.choice import SEARCH_SAMPLES
from quantkit.core.events import Postponed, listening, note
from quantkit.evaluate.evaluator import CHOOSING_SAMPLES, SEARCH_MEMORY, Evaluator
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.runners import is_simulated
from quantkit.pipeline.state import State
from quantkit.search.margins import Margins, default_gates, margins_of
from quantkit.search.ranking import Change, Trial, best_of, contenders
from quantkit.search.summary import progress_text, scheme_names
from quantkit.workloads.race import race

# Fewer held-out samples than this say too little, so up to this many calibration samples are judged too.
_SIGNIFICANT_SAMPLES = 48
# A default gate is only a guide, for which this many are enough.
_GUIDING_SAMPLES = 16
# These are the seconds for which each model is first timed, and for which the fastest ones then take turns.
_FIRST_TIMING_SECONDS = 0.4
_FINAL_TIMING_SECONDS = 2.0


@dataclass(frozen=True)
class _Evaluators:
    """These evaluators judge every trial."""

    held_out: Evaluator
    # These judge on calibration samples, where few are held out. The second has none that a search reconstructs on.
    calibration: Evaluator | None = None
    not_reconstructed: Evaluator | None = None


class Trials:
    """This measures the models of one search. It keeps in memory only those that may still be needed."""

    def __init__(self, calibrated: State) -> None:
        workload = calibrated.workload
        self.config = calibrated.config
        self.seen: list[Trial] = []
        wants_timing = self.config.search or self.config.chooses_scheme
        scheme = calibrated.scheme
        self.is_timed = wants_timing and not is_simulated(scheme.target, workload.runtime, scheme.in_float16)
        self.has_default_gates = not self.config.evaluation.gates
        # Every check and every timing uses these same sessions of the float parts.
        self._open_float = cache(workload.open_float)
        evaluator = calibrated.samples.evaluator
        evaluator.reference.release()
        reference = Reference(
            lambda: workload.runner(self._open_float), evaluator.dataset, SEARCH_MEMORY, workload.runtime
        )
        samples = replace(calibrated.samples, evaluator=replace(evaluator, reference=reference))
        self.calibrated = replace(calibrated, drawn=samples)
        self._evaluators = _choose_evaluators(self.calibrated)
        self._starts: list[Trial] = []
        self._states: dict[Trial, State] = {}

    def attempt(self, build: Callable[[], State], change: Change, is_start: bool = False) -> Trial:
        """Build a model and measure it. What the build has to say is shown only if the model is chosen.

        With `is_start`, the model is kept whatever its figures, so that others can be made from it.
        """
        messages = Postponed(change.base.messages if change.base else None)
        with listening(messages):
            state = build()
        with listening(Postponed()):
            trial = self._measure(state, change, messages)
        self.seen.append(trial)
        self._states[trial] = state.closed()
        note(progress_text(trial))
        if is_start:
            self._starts.append(trial)
        needed = [*self._starts, self.best(), *contenders(list(self._states), self.config)]
        self._states = {kept: state for kept, state in self._states.items() if kept in needed}
        return trial

    def best(self) -> Trial:
        return best_of(list(self._states), self.config)

    def fastest_accurate(self) -> Trial | None:
        """Return the fastest model that meets the accuracy gates, even if it may not be written."""
        return next(iter(contenders(list(self._states), self.config)), None)

    def state_of(self, trial: Trial) -> State:
        """Return the built state of a start, or of the best trial."""
        return self._states[trial]

    def time_the_contenders(self) -> None:
        """Time the fastest models that meet the gates again, for longer, and in turns with each other."""
        finalists = contenders(list(self._states), self.config)
        if not self.is_timed or len(finalists) < 2:
            return
        entrants = [cache(self._states[trial].open_built) for trial in finalists]
        samples = self._evaluators.held_out.dataset
        laps = race(self.calibrated.workload, samples, self._open_float, entrants, _FINAL_TIMING_SECONDS)
        for trial, lap in zip(finalists, laps, strict=True):
            trial.lap = lap

    def _measure(self, state: State, change: Change, messages: Postponed) -> Trial:
        """Hold a built model to the gates, in every way that its parts can be run, and time it if the search does."""
        open_part = cache(state.open_built)
        evaluators = self._evaluators_for(state)
        checks = []
        margins = []
        for runner in state.workload.runners(open_part):
            verdicts = [evaluator.verdict(runner) for evaluator in evaluators]
            checks.append(verdicts[0].check)
            margins.append(margins_of(verdicts, self.has_default_gates))
        least_held_out = min(found.held_out for found in margins)
        least_expected = min(found.expected for found in margins)
        least = Margins(least_held_out, least_expected)
        lap = None
        if self.is_timed:
            (lap,) = race(state.workload, evaluators[0].dataset, self._open_float, [open_part], _FIRST_TIMING_SECONDS)
        size = sum(state.built_sizes().values())
        return Trial(scheme_names(state), change, checks[0], least, size, lap, messages)

    def _evaluators_for(self, state: State) -> Sequence[Evaluator]:
        """Return the evaluators of a model. None of them has a sample that its layers were reconstructed on."""
        evaluators = self._evaluators
        by_rounding = {"default": evaluators.calibration, "fitted": evaluators.not_reconstructed}
        extra = by_rounding.get(state.rounding)
        return [evaluators.held_out, extra] if extra else [evaluators.held_out]


def _choose_evaluators(calibrated: State) -> _Evaluators:
    """Return the evaluator of the held-out samples and, where those are too few, some of calibration samples."""
    held_out = calibrated.samples.evaluator
    gates = held_out.config.gates
    enough = _SIGNIFICANT_SAMPLES
    if not gates:
        gates = default_gates(held_out, calibrated.workload.feeds_back)
        enough = _GUIDING_SAMPLES if calibrated.workload.is_judged_by_sqnr else 0
        some_samples = held_out.dataset.subsample(CHOOSING_SAMPLES)
        held_out = replace(held_out.on(some_samples, gates), fitted_on=held_out.fitted_on)
    samples = calibrated.samples.real
    gates_without_labels = replace(gates, max_drop=None)
    if not samples or not gates_without_labels or held_out.fitted_on or held_out.dataset.count >= enough:
        return _Evaluators(held_out)
    calibration = held_out.on(samples.subsample(enough), gates_without_labels)
    reconstructed_on = {sample.index for sample in samples.subsample(SEARCH_SAMPLES).samples}
    others = [sample for sample in samples.samples if sample.index not in reconstructed_on]
    if not others:
        return _Evaluators(held_out, calibration)
    not_reconstructed = held_out.on(replace(samples, samples=others).subsample(enough), gates_without_labels)
    return _Evaluators(held_out, calibration, not_reconstructed)
