"""Rescue: a model that is close to noise gets more precision, whatever that costs in speed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from quantkit.algorithms.mixed_precision.fallbacks import Candidate, Fallbacks, first_to_remove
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
# Healthy models keep more than this even on generated inputs, which suit them badly.
_NOISY_DB = 10.0
# A rescue stops at the first model that keeps this much.
_RESCUED_DB = 24.0
# A step towards float is kept only if it gains this, so that noise which no precision cures costs nothing.
_LEAST_GAIN_DB = 3.0
# Every run pays for the first look, so it is short. Only a model that fails it is measured on more samples.
_SCREENING_SAMPLES = 2
_CONFIRMING_SAMPLES = 6
_ANALYSIS = SensitivitySettings(first_groups=8, most_runs=48, least_share=0.05, most_weights=1 << 26, with_tables=True)
# Large errors do not add up, so the candidates that should leave these shares of the error are built and measured.
_REMAINING_SHARES = (0.1, 0.01, 0.001, 0.0)


@dataclass(frozen=True)
class _Rescued:
    """This model has more precision in some nodes, which brought it within `closeness_db` of float."""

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
    # The final check takes these sessions over, so that a healthy model is not loaded twice.
    state = state.built().opened()
    screened_db = _measure_db(state, _evaluator_on(state, samples.subsample(_SCREENING_SAMPLES)))
    if screened_db is None or screened_db >= least_db:
        return state
    # The first sample locates the error, so the others judge the result.
    chosen = samples.subsample(1 + _CONFIRMING_SAMPLES).samples
    evaluator = _evaluator_on(state, replace(samples, samples=chosen[1:] or chosen))
    before_db = _measure_db(state, evaluator)
    if before_db is None or before_db >= least_db:
        return state
    rescued = _cheapest_healthy_model(state, samples, evaluator, before_db)
    if rescued is None:
        return state
    return _report_rescue(rescued, samples, before_db)


def _samples_to_judge_on(state: State) -> Dataset | None:
    """Return the samples whose SQNR decides on a rescue, or None where a low SQNR is no reason to change the model."""
    evaluator = state.samples.evaluator
    config = state.config
    if not evaluator.dataset.real:
        # Generated inputs do not fit ranges that were calibrated on real data.
        return None if config.ranges.are_from_real_data else evaluator.dataset
    # Generated text and sound have measures of their own. Whoever asks for 4 bits expects a low SQNR.
    has_own_measure = not state.workload.is_judged_by_sqnr or bool(evaluator.task and evaluator.task.error)
    if has_own_measure or state.scheme.weight_type == "int4":
        return None
    if state.samples.real:
        return state.samples.real
    if config.given.evaluation and config.given.data and config.given.data.real:
        return config.given.data
    # A gate's samples must stay unseen. The gate itself stops a model that is too weak.
    return None if config.evaluation.gates else evaluator.dataset


def _evaluator_on(state: State, samples: Dataset) -> Evaluator:
    """Return an evaluator of these samples that shares the final check's float session."""
    final = state.samples.evaluator
    evaluator = final.on(samples)
    reference = Reference(lambda: final.reference.runner, samples, evaluator.reference.memory)
    return replace(evaluator, reference=reference)


def _cheapest_healthy_model(state: State, samples: Dataset, evaluator: Evaluator, before_db: float) -> _Rescued | None:
    """Build ever more precise models until one reaches `_RESCUED_DB`, and return the last that was a clear gain.

    Return None if more precision does not help.
    """
    best = None
    least_db = before_db + _LEAST_GAIN_DB
    for candidates in _candidates_to_build(_candidates_by_part(state, samples)):
        choices = {name: candidate.choices for name, candidate in candidates.items()}
        changed = state.reassigned(choices).built()
        after_db = _measure_db(changed, evaluator)
        if after_db is None or after_db < least_db:
            continue
        best = _Rescued(changed, candidates, after_db)
        least_db = min(after_db + _LEAST_GAIN_DB, _RESCUED_DB)
        if after_db >= _RESCUED_DB:
            break
    return best


def _report_rescue(rescued: _Rescued, samples: Dataset, before_db: float) -> State:
    """Return the rescued state. Its report counts the rescue and any earlier repair as one repair."""
    state = rescued.state
    nodes: list[str] = []
    for candidate in rescued.candidates.values():
        nodes.extend(candidate.choices)
    if not samples.real:
        note(
            f"On generated inputs the result was mostly noise ({before_db:.1f} dB), so "
            f"{counted(len(nodes), 'node')} got more precision ({rescued.closeness_db:.1f} dB)."
        )
        return state
    slowdown_percent = 100 * max(candidate.slowdown for candidate in rescued.candidates.values())
    if earlier := state.repair:
        nodes = list(dict.fromkeys([*earlier.nodes, *nodes]))
        before_db = earlier.before_db
        slowdown_percent += earlier.estimated_slowdown_percent
    if samples is state.samples.evaluator.dataset:
        # The final check's samples have shaped the model, so they are not held out.
        evaluator = replace(state.samples.evaluator, fitted_on=True)
        state = replace(state, drawn=replace(state.samples, evaluator=evaluator))
    return replace(state, repair=Repair(nodes, before_db, rescued.closeness_db, slowdown_percent))


def _candidates_by_part(state: State, samples: Dataset) -> dict[str, list[Candidate]]:
    """For each part, list ever more precise candidates, which end with nearly all of it in float.

    The rescue of a model that is close to noise takes the first that is good enough.
    """
    workload = state.workload
    by_part = {}
    for name, part_samples in workload.part_feeds(samples, cache(state.open_float)).items():
        part = state.parts[name]
        first = next(feeds(part_samples.samples), None)
        if first is None:
            continue
        _, feed = first
        solved = state.solve(part)
        harness = workload.harness(name, samples, part_samples, 1)
        errors = SensitivityAnalysis(solved, harness, part.context.runtime, _ANALYSIS, task=None).sensitivities()
        fallbacks = Fallbacks(part.context, solved.plan, feed, Reason.REPAIR)
        if candidates := fallbacks.candidates(errors, ends_in_float=True):
            by_part[name] = candidates
    return by_part


def _candidates_to_build(by_part: dict[str, list[Candidate]]) -> Iterator[dict[str, Candidate]]:
    """Yield a few distinct choices of one candidate for each part, from the cheapest to the most precise."""
    if not by_part:
        return
    tried = []
    for remaining in _REMAINING_SHARES:
        # The tolerance lets shares whose sum is rounded to just under 1 count as all of the error.
        share = 1 - remaining - 1e-9
        chosen = {name: first_to_remove(candidates, share) for name, candidates in by_part.items()}
        if chosen not in tried:
            tried.append(chosen)
            yield chosen
    most_precise = {name: candidates[-1] for name, candidates in by_part.items()}
    if most_precise not in tried:
        yield most_precise


def _measure_db(state: State, evaluator: Evaluator) -> float | None:
    """Measure how close a built model is to float. One that puts out new NaNs or infinities counts as pure noise."""
    with listening():
        check = evaluator.compare(state.runner()).check()
    if any(output.new_non_finite for output in check.outputs):
        return 0.0
    return closeness_db(check)


def _float_runs(evaluator: Evaluator) -> bool:
    """Return whether the float model runs on the first sample. If it does not, the final check says why."""
    try:
        evaluator.reference.outputs(*evaluator.reference.first())
    except QuantkitError:
        return False
    return True
