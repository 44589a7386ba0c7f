"""Rescue: a model that is close to noise gets more precision, whatever that costs in speed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from quantkit.algorithms.mixed_precision.fallbacks import Candidate, Fallbacks
from quantkit.algorithms.mixed_precision.sensitivity import SensitivityAnalysis, SensitivitySettings
from quantkit.backend.plan.precision import Reason
from quantkit.core.errors import QuantkitError
from quantkit.core.events import listening, note
from quantkit.data.dataset import Dataset, feeds
from quantkit.evaluate.evaluator import Evaluator, closeness_db
from quantkit.evaluate.reference import Reference
from quantkit.pipeline.state import State
from quantkit.report.figures import counted
from quantkit.report.models import Repair

# Below this on real samples, a model is of little use.
_WEAK_DB = 15.0
# Sound models keep more than this even on generated inputs, which suit them badly.
_NOISY_DB = 10.0
# A rescue stops at the first model that keeps this much.
_RESCUED_DB = 24.0
# A step towards float is kept only if it gains this, so that noise which no precision cures costs nothing.
_LEAST_GAIN_DB = 3.0
# Every run pays for the first look, so it is short. Only a model that fails it is measured on more samples.
_SCREENING_SAMPLES = 2
_CONFIRMING_SAMPLES = 6
_ANALYSIS = SensitivitySettings(8, 48, 0.05, 1 << 26, with_tables=True)
# Large errors do not add up, so the candidates that should leave these shares of the error are built and measured.
_REMAINING_SHARES = (0.1, 0.01, 0.001, 0.0)


@dataclass(frozen=True)
class _Rescued:
    """A model in which some nodes have more precision, and how close to float that brought it."""

    state: State
    # The choices for each part that was changed.
    candidates: dict[str, Candidate]
    closeness_db: float


def rescue(state: State) -> State:
    """Measure the model on the real kernels, and give it more precision if it is close to noise."""
    samples = _samples_to_judge_on(state)
    if samples is None or not _float_runs(state.samples.evaluator):
        return state
    least_db = _WEAK_DB if samples.real else _NOISY_DB
    # The final check takes these sessions over, so that a sound model is not loaded twice.
    state = state.built().opened()
    screened_db = _closeness(state, _referee(state, samples.subsample(_SCREENING_SAMPLES)))
    if screened_db is None or screened_db >= least_db:
        return state
    # The first sample locates the error, so the others judge the result.
    some = samples.subsample(1 + _CONFIRMING_SAMPLES).samples
    referee = _referee(state, replace(samples, samples=some[1:] or some))
    before_db = _closeness(state, referee)
    if before_db is None or before_db >= least_db:
        return state
    best = _cheapest_sound_model(state, samples, referee, before_db)
    return state if best is None else _reported(best, samples, before_db)


def _samples_to_judge_on(state: State) -> Dataset | None:
    """Return None where the SQNR on the samples at hand is no reason to change the model."""
    evaluator, config = state.samples.evaluator, state.config
    if not evaluator.dataset.real:
        return None if config.ranges.are_from_real_data else evaluator.dataset
    # Generated text and sound have measures of their own. Whoever asks for 4 bits expects a low SQNR.
    has_own_measure = state.workload.samples_itself or bool(evaluator.task and evaluator.task.error)
    if has_own_measure or state.scheme.weight_type == "int4":
        return None
    if state.samples.real:
        return state.samples.real
    if config.given.evaluation and config.given.data and config.given.data.real:
        return config.given.data
    # A gate's samples must stay unseen. The gate itself stops a model that is too weak.
    return None if config.evaluation.gates else evaluator.dataset


def _referee(state: State, samples: Dataset) -> Evaluator:
    """Return an evaluator of these samples that shares the final check's float session."""
    final = state.samples.evaluator
    referee = final.on(samples)
    return replace(referee, reference=Reference(lambda: final.reference.runner, samples, referee.reference.memory))


def _cheapest_sound_model(state: State, samples: Dataset, referee: Evaluator, before_db: float) -> _Rescued | None:
    """If no candidate is sound, return the best. Return None if more precision does not help."""
    best = None
    least_db = before_db + _LEAST_GAIN_DB
    for candidates in _rungs(_ladders(state, samples)):
        changed = state.reassigned({name: each.choices for name, each in candidates.items()}).built()
        after_db = _closeness(changed, referee)
        if after_db is None or after_db < least_db:
            continue
        best = _Rescued(changed, candidates, after_db)
        least_db = min(after_db + _LEAST_GAIN_DB, _RESCUED_DB)
        if after_db >= _RESCUED_DB:
            break
    return best


def _reported(rescued: _Rescued, samples: Dataset, before_db: float) -> State:
    state = rescued.state
    nodes = [name for candidate in rescued.candidates.values() for name in candidate.choices]
    if not samples.real:
        note(
            f"On generated inputs the result was mostly noise ({before_db:.1f} dB), so "
            f"{counted(len(nodes), 'node')} got more precision ({rescued.closeness_db:.1f} dB)."
        )
        return state
    slowdown_percent = 100 * max(each.slowdown for each in rescued.candidates.values())
    if earlier := state.repair:
        nodes = list(dict.fromkeys([*earlier.nodes, *nodes]))
        before_db = earlier.before_db
        slowdown_percent += earlier.estimated_slowdown_percent
    if samples is state.samples.evaluator.dataset:
        evaluator = replace(state.samples.evaluator, fitted_on=True)
        state = replace(state, drawn=replace(state.samples, evaluator=evaluator))
    return replace(state, repair=Repair(nodes, before_db, rescued.closeness_db, slowdown_percent))


def _ladders(state: State, samples: Dataset) -> dict[str, list[Candidate]]:
    """For each part, list ever more precise candidates, which end with nearly all of it in float."""
    workload = state.workload
    ladders = {}
    for name, fed in workload.part_feeds(samples, cache(state.open_float)).items():
        part = state.parts[name]
        first = next(feeds(fed.samples), None)
        if first is None:
            continue
        solved = state.solve(part)
        rig = workload.harness(name, samples, fed, 1)
        errors = SensitivityAnalysis(solved, rig, part.context.runtime, _ANALYSIS, None).sensitivities()
        fallbacks = Fallbacks(part.context, solved.plan, first[1], Reason.REPAIR)
        if candidates := fallbacks.candidates(errors, ends_in_float=True):
            ladders[name] = candidates
    return ladders


def _rungs(ladders: dict[str, list[Candidate]]) -> Iterator[dict[str, Candidate]]:
    """Yield a few places on the ladders, from the cheapest to the last."""
    if not ladders:
        return
    tried = []
    for remaining in _REMAINING_SHARES:
        rung = {name: _first_to_remove(ladder, 1 - remaining) for name, ladder in ladders.items()}
        if rung not in tried:
            tried.append(rung)
            yield rung
    last = {name: ladder[-1] for name, ladder in ladders.items()}
    if last not in tried:
        yield last


def _first_to_remove(ladder: list[Candidate], share: float) -> Candidate:
    return next((each for each in ladder if each.removed >= share - 1e-9), ladder[-1])


def _closeness(state: State, referee: Evaluator) -> float | None:
    """Measure a built model in dB. One that puts out new NaNs or infinities counts as pure noise."""
    with listening():
        check = referee.compare(state.runner()).check()
    return 0.0 if any(output.new_non_finite for output in check.outputs) else closeness_db(check)


def _float_runs(evaluator: Evaluator) -> bool:
    """The final check says why it does not."""
    try:
        evaluator.reference.outputs(*evaluator.reference.first())
    except QuantkitError:
        return False
    return True
