"""Proposals lead from a model towards float. Each gives a few more layers more precision than the one before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import onnx_ir as ir

from quantkit.algorithms.mixed_precision.fallbacks import NO_FALLBACK, Candidate, Fallbacks
from quantkit.algorithms.mixed_precision.node_times import node_times
from quantkit.algorithms.mixed_precision.sensitivity import SensitivityAnalysis, SensitivitySettings
from quantkit.algorithms.simulation import Switch
from quantkit.backend.plan.precision import Reason
from quantkit.data.dataset import Dataset, feeds
from quantkit.pipeline.state import Choices, State
from quantkit.runtime.providers import CPU
from quantkit.workloads.race import Lap

# About this share of the weights' error is left after layer-wise reconstruction.
_LEFT_BY_RECONSTRUCTION = 0.3
# Every step costs at least this share of the time, so that free ones are still ranked by the error that they remove.
_LEAST_SLOWDOWN = 1e-4


@dataclass(frozen=True)
class SearchLimits:
    """These limits bound the time that the search spends on the layers of one model."""

    analysis: SensitivitySettings
    # The quantizers are ranked on this many samples.
    ranking_samples: int
    # One look for the cheapest proposal builds at most this many.
    most_builds: int
    # If true, layers may go on to float weights after their cheaper fallbacks are used up.
    ends_in_float: bool


@dataclass(frozen=True)
class Proposal:
    """A proposal changes the precision of nodes in all the parts at once."""

    choices: Choices
    # These are shares of the whole model's error, of its estimated time, and of its multiply-accumulates.
    removed: float = 0.0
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
class _PartCandidates:
    """These are one part's candidates, and what the part counts for in the whole model."""

    # The first one changes nothing.
    candidates: Sequence[Candidate]
    error: float
    time: float
    macs: int


def proposals_for(state: State, lap: Lap | None, limits: SearchLimits, will_reconstruct: bool) -> list[Proposal]:
    """List proposals of rising precision for a built model. The first changes nothing."""
    samples = state.samples.real or state.samples.evaluator.dataset.subsample(limits.ranking_samples)
    by_part = {}
    for name in state.parts:
        if found := _part_candidates(state, name, samples, lap, limits, will_reconstruct):
            by_part[name] = found
    return _merged(by_part)


def feeds_of_part(state: State, name: str, count: int) -> Dataset | None:
    """Return what a part is fed in real use, or None if no sample runs it."""
    fitted_on = state.samples.feeds.get(name)
    if fitted_on is not None and fitted_on.real:
        return fitted_on
    samples = state.samples.real or state.samples.evaluator.dataset
    return state.workload.part_feeds(samples.subsample(count), cache(state.open_float)).get(name)


def _part_candidates(
    state: State, name: str, samples: Dataset, lap: Lap | None, limits: SearchLimits, will_reconstruct: bool
) -> _PartCandidates | None:
    """Measure each quantizer's error in one part, and rank the fallbacks by the error removed for their cost."""
    config = state.config
    workload = state.workload
    part = state.parts[name]
    context = part.context
    part_samples = feeds_of_part(state, name, limits.ranking_samples)
    if part_samples is None:
        return None
    _, feed = next(feeds(part_samples.samples))
    solved = state.solve(part)
    harness = workload.harness(name, samples, part_samples, limits.ranking_samples)
    task = state.samples.evaluator.task
    errors = SensitivityAnalysis(solved, harness, context.runtime, limits.analysis, task).sensitivities()
    if will_reconstruct:
        errors = _errors_after_reconstruction(errors)

    times = None
    if lap and part.built and context.runtime.provider == CPU and workload.is_one_run:
        times = node_times(context, solved.plan, part.built, feed)
    # With --max-float alone, every fallback is to float, so that --exclude can repeat it.
    is_budget = not (config.search or config.chooses_scheme)
    reason = Reason.BUDGET if is_budget else Reason.PLAN
    fallbacks = Fallbacks(context, solved.plan, feed, reason, plain_float=is_budget, times=times)
    candidates = fallbacks.candidates(
        errors,
        most_macs=1.0 if config.max_float is None else config.max_float / 100,
        ends_in_float=limits.ends_in_float and not context.scheme.target.npu_ops,
        is_whole_model=len(state.parts) == 1,
    )
    time = float(fallbacks.all_macs)
    if lap:
        time = lap.part_ms[name].quantized if name in lap.part_ms else 0.0
    return _PartCandidates([NO_FALLBACK, *candidates], sum(errors.values()), time, fallbacks.all_macs)


def _errors_after_reconstruction(errors: Mapping[Switch, float]) -> dict[Switch, float]:
    """Estimate the errors that reconstruction will leave. It lowers those of weights, and not those of activations."""
    remaining = {}
    for switch, error in errors.items():
        is_of_weights = isinstance(switch, ir.Node)
        remaining[switch] = error * _LEFT_BY_RECONSTRUCTION if is_of_weights else error
    return remaining


def _merged(by_part: Mapping[str, _PartCandidates]) -> list[Proposal]:
    """Merge the parts' candidates. Each step advances the part that then loses the most error for the time it adds."""
    positions = dict.fromkeys(by_part, 0)
    total_time = sum(part.time for part in by_part.values()) or 1.0

    def error_per_cost(name: str) -> float:
        part = by_part[name]
        current, following = part.candidates[positions[name] : positions[name] + 2]
        removed_error = (following.removed - current.removed) * part.error
        slowdown = (following.slowdown - current.slowdown) * part.time / total_time
        return removed_error / max(slowdown, _LEAST_SLOWDOWN)

    proposals = [Proposal({})]
    while unfinished := [name for name, part in by_part.items() if positions[name] + 1 < len(part.candidates)]:
        positions[max(unfinished, key=error_per_cost)] += 1
        proposals.append(_proposal_at(positions, by_part))
    return proposals


def _proposal_at(positions: Mapping[str, int], by_part: Mapping[str, _PartCandidates]) -> Proposal:
    """Join one candidate of each part, and turn their shares of a part into shares of the whole."""
    choices = {}
    removed_error = 0.0
    added_time = 0.0
    float_macs = 0.0
    for name, part in by_part.items():
        candidate = part.candidates[positions[name]]
        choices[name] = candidate.choices
        removed_error += candidate.removed * part.error
        added_time += candidate.slowdown * part.time
        float_macs += candidate.float_macs * part.macs
    total_error = sum(part.error for part in by_part.values()) or 1.0
    total_time = sum(part.time for part in by_part.values()) or 1.0
    total_macs = sum(part.macs for part in by_part.values())
    return Proposal(
        choices,
        removed=removed_error / total_error,
        slowdown=added_time / total_time,
        float_macs=float_macs / total_macs,
    )
