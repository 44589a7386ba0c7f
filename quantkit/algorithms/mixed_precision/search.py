"""The mixed-precision search: from the default towards float, to the first model that surely meets the gates.

--search times its candidates and takes the fastest. --max-float bounds the share of the work that leaves integers.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.mixed_precision.fallbacks import Candidate, Fallbacks
from quantkit.algorithms.mixed_precision.node_times import node_times, slower_in_integers
from quantkit.algorithms.mixed_precision.sensitivity import SensitivityAnalysis, SensitivitySettings
from quantkit.algorithms.mixed_precision.trials import TRIALS, Proposal, Trial, Trials
from quantkit.backend.plan.precision import Reason
from quantkit.backend.plan.selection import pattern_for
from quantkit.core.events import note, warn
from quantkit.data.dataset import feeds
from quantkit.evaluate.fidelity import decibels
from quantkit.evaluate.runners import is_simulated
from quantkit.pipeline.state import State
from quantkit.report.models import Budget, TradeOff
from quantkit.runtime.providers import CPU


@dataclass(frozen=True)
class SearchSettings:
    # More runs than repair's, since the user has asked for the time to be spent.
    analysis: SensitivitySettings = SensitivitySettings(32, 128, 0.002, 1 << 28, with_tables=True)  # noqa: RUF009
    # One sample's ranking would be mostly its own.
    ranking_samples: int = 2
    # A bisection of this many takes five builds.
    most_candidates: int = 32
    # About this share of the weights' error outlives fitting, and fitting is trusted to repeat that share of its gain.
    left_by_fitting: float = 0.3
    repeated_gain: float = 0.9
    # In points or dB. Fitting that gains less is not tried again.
    least_gain: float = 0.25


_SETTINGS = SearchSettings()


def search(state: State) -> State:
    config, scheme = state.config, state.scheme
    is_timed = config.search and not is_simulated(scheme.target, state.workload.runtime)
    if config.search and not is_timed:
        note(f"{scheme.target.name} does not run here, so the search goes by an estimate of time.")
    state = state.built()
    has_ranges = any(part.draft.plan.integer_layers() for part in state.parts.values())
    may_fit = state.samples.real is not None and (config.effort == "high" or (config.search and has_ranges))
    trials = Trials(state, is_timed)
    default = trials.attempt(Proposal({}))
    if default.margin < 0 or is_timed:
        _climb_with_fitting(trials, _proposals(state, trials, default, may_fit), may_fit)
    best = trials.best()
    if config.effort == "high" and may_fit and best.proposal.nodes:
        trials.attempt(best.proposal, fitted=True)
        best = trials.best()
    if best.margin < 0 <= best.held_out_margin:
        warn("The gates are met, but by less than the samples vary, so other samples may miss them. Pass more samples.")
    found = trials.state_of(best)
    if config.max_float is not None:
        patterns = list(dict.fromkeys(map(pattern_for, best.proposal.nodes)))
        found = found.reporting(budget=Budget(config.max_float, 100 * best.proposal.float_macs, patterns))
    return found.reporting(search=_trade_offs(trials.seen, best)) if config.search else found


def _proposals(state: State, trials: Trials, default: Trial, may_fit: bool) -> list[Proposal]:
    """The start comes first. Where the search times, it also tries float for what is slower on integers."""
    config, start = state.config, default.proposal
    climbs: dict[str, list[Candidate]] = {}
    weights = []
    for name, part in state.parts.items():
        data = state.samples.feeds.get(name)
        whole = state.samples.real or state.samples.evaluator.dataset.subsample(_SETTINGS.ranking_samples)
        if data is None or not data.real:
            data = state.workload.part_feeds(whole.subsample(_SETTINGS.ranking_samples), cache(state.open_float)).get(
                name
            )
        if data is None:
            continue
        _, feed = next(feeds(data.samples))
        context, solved = part.context, state.solve(part)
        times = None
        if default.speedup and part.built and context.runtime.provider == CPU and state.workload.is_one_run:
            times = node_times(context, solved.plan, part.built, feed)
            if slower := slower_in_integers(solved.plan, times):
                trial = trials.attempt(Proposal({name: slower}, slowdown=-1e-6))
                start = trial.proposal if TRIALS.same_speed * (trial.speedup or 0) > default.speedup else start
        if trials.attempt(start).margin >= 0:
            return [start]
        rig = state.workload.harness(name, whole, data, _SETTINGS.ranking_samples)
        analysis = SensitivityAnalysis(
            solved,
            rig,
            context.runtime,
            _SETTINGS.analysis,
            state.samples.evaluator.task,
        )
        errors = {
            switch: error * (_SETTINGS.left_by_fitting if may_fit and isinstance(switch, ir.Node) else 1)
            for switch, error in analysis.sensitivities().items()
        }
        del analysis
        reason = Reason.PLAN if config.search else Reason.BUDGET
        fallbacks = Fallbacks(context, solved.plan, feed, reason, plain_float=not config.search, times=times)
        most_macs = 1.0 if config.max_float is None else config.max_float / 100
        climbs[name] = fallbacks.candidates(
            errors,
            most_macs=most_macs,
            ends_in_float=not context.scheme.target.npu_ops,
            is_whole_model=len(state.parts) == 1,
        )
        weights.append(fallbacks.all_macs)
    return [start, *_side_by_side(start, climbs, weights)]


def _side_by_side(start: Proposal, climbs: Mapping[str, Sequence[Candidate]], weights: Sequence[int]) -> list[Proposal]:
    """The parts climb together. The first fallbacks do the most, so the proposals lie closest there."""
    most = _SETTINGS.most_candidates
    heights = {
        tuple(round(len(climb) ** (index / most)) if climb else 0 for climb in climbs.values())
        for index in range(most + 1)
    }
    proposals = []
    for height in sorted(filter(any, heights)):
        reached = {
            name: climb[number - 1] if number else Candidate({}, 0, 0, 0)
            for (name, climb), number in zip(climbs.items(), height, strict=True)
        }
        choices = {name: {**start.choices.get(name, {}), **each.choices} for name, each in reached.items()}
        shares = np.average([(each.slowdown, each.float_macs) for each in reached.values()], 0, weights)
        proposals.append(Proposal(choices, *shares.tolist()))
    return proposals


def _climb(trials: Trials, proposals: Sequence[Proposal], needed: float = 0.0) -> int:
    """By bisection, the first proposal above the start with this margin; or else the last."""
    low, high = 0, len(proposals)
    while high - low > 1:
        middle = (low + high) // 2
        if trials.attempt(proposals[middle]).margin >= needed:
            high = middle
        else:
            low = middle
    return min(high, len(proposals) - 1)


def _climb_with_fitting(trials: Trials, proposals: Sequence[Proposal], may_fit: bool) -> None:
    """Fitting costs no speed and much time, so it is tried only at the start and where it should just suffice."""

    def gain_at(proposal: Proposal) -> float:
        return trials.attempt(proposal, fitted=True).margin - trials.attempt(proposal).margin

    def suffices(proposal: Proposal) -> bool:
        return trials.attempt(proposal).margin >= 0 or trials.attempt(proposal, fitted=True).margin >= 0

    short = -trials.attempt(proposals[0]).margin
    if short <= 0 or (may_fit and suffices(proposals[0])):
        return
    if may_fit and math.isfinite(short) and (gain := gain_at(proposals[0])) > _SETTINGS.least_gain:
        # Fitting removes a fixed amount of noise, which counts for more dB as the fallbacks remove the rest.
        removed = 10 ** (short / 10) * (1 - 10 ** (-gain / 10))
        proposals = proposals[_climb(trials, proposals, decibels(1, 1 + _SETTINGS.repeated_gain * removed)) :]
        if suffices(proposals[0]) or suffices(proposals[_climb(trials, proposals, -gain_at(proposals[0]))]):
            return
    _climb(trials, proposals)


def _trade_offs(seen: Sequence[Trial], best: Trial) -> list[TradeOff]:
    distinct = {(each.proposal.slowdown, len(each.proposal.nodes), each.is_fitted): each for each in (*seen, best)}
    return [
        TradeOff(
            len(trial.proposal.nodes),
            trial.is_fitted,
            trial.speedup,
            trial.check.sqnr_db,
            trial.check.agreement.percent if trial.check.agreement else None,
            trial.margin >= 0 or (trial is best and trial.held_out_margin >= 0),
            trial is best,
        )
        for _, trial in sorted(distinct.items(), key=lambda item: item[0])
    ]
