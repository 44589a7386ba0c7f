"""The mixed-precision search goes from the default model towards float, until a model meets the gates with confidence.

--search times its candidates and takes the fastest. --max-float bounds the share of the work that leaves integers.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.mixed_precision.fallbacks import NO_FALLBACK, Candidate, Fallbacks
from quantkit.algorithms.mixed_precision.node_times import NodeTimes, node_times, slower_in_integers
from quantkit.algorithms.mixed_precision.sensitivity import SensitivityAnalysis, SensitivitySettings
from quantkit.algorithms.mixed_precision.trials import SAME_SPEED, Proposal, Trial, Trials
from quantkit.algorithms.simulation import Switch
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.precision import Reason
from quantkit.backend.plan.selection import pattern_for
from quantkit.core.events import note, warn
from quantkit.data.dataset import feeds
from quantkit.evaluate.fidelity import decibels
from quantkit.evaluate.runners import is_simulated
from quantkit.pipeline.state import State
from quantkit.report.models import Budget, TradeOff
from quantkit.runtime.providers import CPU

# The search makes more runs than a repair does, since the user has asked for the time to be spent.
_ANALYSIS = SensitivitySettings(
    first_groups=32, most_runs=128, least_share=0.002, most_weights=1 << 28, with_tables=True
)
# A ranking of the quantizers on one sample would be mostly that sample's own.
_RANKING_SAMPLES = 2
# A bisection of this many proposals takes five builds.
_MOST_PROPOSALS = 32
# About this share of the weights' error is left after layer-wise reconstruction.
_LEFT_BY_RECONSTRUCTION = 0.3
# Reconstruction is trusted to repeat this share of its gain on another proposal.
_REPEATED_GAIN = 0.9
# Reconstruction that gains less than this, in points or dB, is not tried again.
_LEAST_GAIN = 0.25
# A proposal that was measured to be faster gets this estimate, so that it wins a tie with the default.
_SLIGHTLY_FASTER = -1e-6


def search(state: State) -> State:
    """Return the fastest model that meets the gates, or else the one that comes closest."""
    config = state.config
    target = state.scheme.target
    is_timed = config.search and not is_simulated(target, state.workload.runtime)
    if config.search and not is_timed:
        note(f"{target.name} does not run here, so the search goes by an estimate of time.")
    state = state.built()
    has_integer_layers = any(part.draft.plan.integer_layers() for part in state.parts.values())
    wants_reconstruction = config.effort == "high" or (config.search and has_integer_layers)
    may_reconstruct = state.samples.real is not None and wants_reconstruction

    trials = Trials(state, is_timed)
    default = trials.attempt(Proposal({}))
    if default.margin < 0 or is_timed:
        proposals = _proposals(state, trials, default, may_reconstruct)
        _try_until_gates_are_met(trials, proposals, may_reconstruct)
    best = trials.best()
    if config.effort == "high" and may_reconstruct and best.proposal.nodes:
        trials.attempt(best.proposal, reconstructed=True)
        best = trials.best()
    if best.margin < 0 <= best.held_out_margin:
        warn("The gates are met, but by less than the samples vary, so other samples may miss them. Pass more samples.")

    found = trials.state_of(best)
    if config.max_float is not None:
        patterns = list(dict.fromkeys(map(pattern_for, best.proposal.nodes)))
        found = found.reporting(budget=Budget(config.max_float, 100 * best.proposal.float_macs, patterns))
    if config.search:
        found = found.reporting(search=_trade_offs(trials.seen, best))
    return found


def _proposals(state: State, trials: Trials, default: Trial, may_reconstruct: bool) -> list[Proposal]:
    """List proposals of rising precision. The first is the fastest model known, and is alone if it meets the gates."""
    config = state.config
    workload = state.workload
    start = default.proposal
    candidates_by_part: dict[str, list[Candidate]] = {}
    macs_by_part = []
    for name, part in state.parts.items():
        samples = state.samples.real or state.samples.evaluator.dataset.subsample(_RANKING_SAMPLES)
        part_samples = state.samples.feeds.get(name)
        if part_samples is None or not part_samples.real:
            ranking_samples = samples.subsample(_RANKING_SAMPLES)
            part_samples = workload.part_feeds(ranking_samples, cache(state.open_float)).get(name)
        if part_samples is None:
            continue
        _, feed = next(feeds(part_samples.samples))
        context = part.context
        solved = state.solve(part)

        times = None
        if default.speedup and part.built and context.runtime.provider == CPU and workload.is_one_run:
            times = node_times(context, solved.plan, part.built, feed)
            start = _faster_start(trials, name, solved.plan, times, default.speedup) or start
        if trials.attempt(start).margin >= 0:
            return [start]

        harness = workload.harness(name, samples, part_samples, _RANKING_SAMPLES)
        task = state.samples.evaluator.task
        errors = SensitivityAnalysis(solved, harness, context.runtime, _ANALYSIS, task).sensitivities()
        if may_reconstruct:
            errors = _errors_after_reconstruction(errors)
        reason = Reason.PLAN if config.search else Reason.BUDGET
        fallbacks = Fallbacks(context, solved.plan, feed, reason, plain_float=not config.search, times=times)
        candidates_by_part[name] = fallbacks.candidates(
            errors,
            most_macs=1.0 if config.max_float is None else config.max_float / 100,
            ends_in_float=not context.scheme.target.npu_ops,
            is_whole_model=len(state.parts) == 1,
        )
        macs_by_part.append(fallbacks.all_macs)
    return [start, *_combine_parts(start, candidates_by_part, macs_by_part)]


def _faster_start(
    trials: Trials, part_name: str, plan: Plan, times: NodeTimes, default_speedup: float
) -> Proposal | None:
    """Try float for the regions that are slower on integers, and return that proposal if it is clearly faster."""
    choices = slower_in_integers(plan, times)
    if not choices:
        return None
    trial = trials.attempt(Proposal({part_name: choices}, slowdown=_SLIGHTLY_FASTER))
    if SAME_SPEED * (trial.speedup or 0) > default_speedup:
        return trial.proposal
    return None


def _errors_after_reconstruction(errors: Mapping[Switch, float]) -> dict[Switch, float]:
    """Estimate the errors that reconstruction will leave. It lowers those of weights, and not those of activations."""
    remaining = {}
    for switch, error in errors.items():
        is_of_weights = isinstance(switch, ir.Node)
        remaining[switch] = error * _LEFT_BY_RECONSTRUCTION if is_of_weights else error
    return remaining


def _combine_parts(
    start: Proposal, candidates_by_part: Mapping[str, Sequence[Candidate]], macs_by_part: Sequence[int]
) -> list[Proposal]:
    """Merge the parts' candidates into proposals for the whole model, in which all parts gain precision together."""
    # The first fallbacks remove the most error, so the positions in each part's list are spaced geometrically.
    # They count from 1, and 0 stands for a part without candidates.
    distinct_positions = set()
    for index in range(_MOST_PROPOSALS + 1):
        exponent = index / _MOST_PROPOSALS
        positions = tuple(round(len(found) ** exponent) if found else 0 for found in candidates_by_part.values())
        if any(positions):
            distinct_positions.add(positions)

    proposals = []
    for positions in sorted(distinct_positions):
        choices = {}
        shares = []
        for (name, candidates), position in zip(candidates_by_part.items(), positions, strict=True):
            candidate = candidates[position - 1] if position else NO_FALLBACK
            choices[name] = {**start.choices.get(name, {}), **candidate.choices}
            shares.append((candidate.slowdown, candidate.float_macs))
        slowdown, float_macs = np.average(shares, axis=0, weights=macs_by_part).tolist()
        proposals.append(Proposal(choices, slowdown, float_macs))
    return proposals


def _bisect(trials: Trials, proposals: Sequence[Proposal], needed_margin: float = 0.0) -> int:
    """Return the index of the first proposal after the start that has this margin, or else the last index."""
    low = 0
    high = len(proposals)
    while high - low > 1:
        middle = (low + high) // 2
        if trials.attempt(proposals[middle]).margin >= needed_margin:
            high = middle
        else:
            low = middle
    return min(high, len(proposals) - 1)


def _try_until_gates_are_met(trials: Trials, proposals: Sequence[Proposal], may_reconstruct: bool) -> None:
    """Look for the cheapest proposal that meets the gates. The results are left in `trials`.

    Reconstruction costs no speed but takes long, so it is tried only at the start and where it should just suffice.
    """

    def reconstruction_gain(proposal: Proposal) -> float:
        return trials.attempt(proposal, reconstructed=True).margin - trials.attempt(proposal).margin

    def can_meet_gates(proposal: Proposal) -> bool:
        return trials.attempt(proposal).margin >= 0 or trials.attempt(proposal, reconstructed=True).margin >= 0

    start = proposals[0]
    shortfall = -trials.attempt(start).margin
    if shortfall <= 0 or (may_reconstruct and can_meet_gates(start)):
        return
    gain = reconstruction_gain(start) if may_reconstruct and math.isfinite(shortfall) else 0.0
    if gain > _LEAST_GAIN:
        # Reconstruction removes a fixed amount of noise, which counts for more dB as the fallbacks remove the rest.
        # Noise is measured here in multiples of what the gates allow.
        noise_at_start = 10 ** (shortfall / 10)
        removed_noise = noise_at_start * (1 - 10 ** (-gain / 10))
        needed_margin = decibels(1, 1 + _REPEATED_GAIN * removed_noise)
        proposals = proposals[_bisect(trials, proposals, needed_margin) :]
        if can_meet_gates(proposals[0]):
            return
        # The estimate was too hopeful, so the second guess goes by the gain that was just measured.
        needed_margin = -reconstruction_gain(proposals[0])
        if can_meet_gates(proposals[_bisect(trials, proposals, needed_margin)]):
            return
    _bisect(trials, proposals)


def _trade_offs(seen: Sequence[Trial], best: Trial) -> list[TradeOff]:
    """Describe each distinct trial for the report, from the lowest estimated slowdown to the highest."""
    distinct = {}
    for trial in (*seen, best):
        distinct[trial.proposal.slowdown, len(trial.proposal.nodes), trial.is_reconstructed] = trial
    trade_offs = []
    for key in sorted(distinct):
        trial = distinct[key]
        is_chosen = trial is best
        meets_gates = trial.margin >= 0 or (is_chosen and trial.held_out_margin >= 0)
        agreement_percent = trial.check.agreement.percent if trial.check.agreement else None
        trade_offs.append(
            TradeOff(
                len(trial.proposal.nodes),
                trial.is_reconstructed,
                trial.speedup,
                trial.check.sqnr_db,
                agreement_percent,
                meets_gates,
                is_chosen,
            )
        )
    return trade_offs
