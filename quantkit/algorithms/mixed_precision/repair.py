"""Where a few quantizers cause most of the error, a repair gives their nodes more precision at little cost in speed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from quantkit.algorithms.mixed_precision.fallbacks import Candidate, Fallbacks, first_to_remove
from quantkit.algorithms.mixed_precision.sensitivity import SensitivityAnalysis, SensitivitySettings
from quantkit.algorithms.simulation import Switch
from quantkit.backend.context import ModelContext
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.precision import Reason
from quantkit.core.events import detail, listening
from quantkit.core.modes import Mode
from quantkit.core.types import Feed
from quantkit.evaluate.evaluator import closeness_db
from quantkit.evaluate.fidelity import decibels
from quantkit.evaluate.tasks.task import Task
from quantkit.pipeline.build import Solved
from quantkit.pipeline.state import State
from quantkit.report.figures import counted
from quantkit.report.models import Repair
from quantkit.workloads.workload import Harness

# The analysis makes few runs, since every default run of a weak model pays for them.
_SHORT_ANALYSIS = SensitivitySettings(first_groups=8, most_runs=48, least_share=0.1, most_weights=1 << 24)


@dataclass(frozen=True)
class RepairSettings:
    """The settings say when a model needs a repair, and how much speed the repair may cost."""

    analysis: SensitivitySettings = _SHORT_ANALYSIS
    # A model above this does its job as float does, on every task measured.
    healthy_db: float = 30.0
    # A quantizer is dominant if it causes this share of the error.
    dominant_share: float = 0.05
    # The dominant quantizers are worth a second build if together they cause this share.
    total_dominant_share: float = 0.4
    # Once the worst are gone, quantizers with this share stand out, so they are repaired too.
    lesser_share: float = 0.005
    # This is a share of the model's time. It is small because people quantize for speed.
    most_slowdown: float = 0.1
    # Where no quantizer dominates, only per-token scales are cheap enough. They may cost this much time,
    # and have to remove this share of the error.
    per_token_slowdown: float = 0.05
    per_token_share: float = 0.2
    # On this many other samples, on the real kernels, a repair must gain more than chance would.
    confirming_samples: int = 6
    least_gain_db: float = 1.0
    # If this is set, the repair goes just far enough to reach `healthy_db`, whether or not a quantizer dominates.
    aims_at_health: bool = False


_USUAL = RepairSettings()
# Errors that are fed back go on adding up after a recorded call sequence has ended, so these need more, at any price.
_FED_BACK = replace(_USUAL, healthy_db=36.0, most_slowdown=math.inf, aims_at_health=True)
# Audio is healthy at about 1 dB of log-mel distance. Integers speed a vocoder up by more than this allowance.
_AUDIO = replace(
    _USUAL,
    analysis=SensitivitySettings(first_groups=6, most_runs=14, least_share=0.1, most_weights=0),
    healthy_db=18.0,
    most_slowdown=0.25,
    confirming_samples=4,
    aims_at_health=True,
)


def repair(state: State) -> State:
    """Find the worst quantizers on one sample, and keep their repair if it also helps on other samples."""
    samples = state.samples.real
    if samples is None or len(samples.samples) < 2:
        return state
    task = state.samples.evaluator.task
    settings = _settings_for(state)
    parts = dict(state.parts)
    repairs: dict[str, Candidate] = {}
    for name, part in state.parts.items():
        part_samples = state.samples.feeds.get(name)
        if not part_samples or not part_samples.real:
            continue
        feed = part_samples.samples[0].load()
        if feed is None or not part.draft.plan.integer_layers():
            continue
        harness = state.workload.harness(name, samples, part_samples, 1)
        solved = state.solve(part)
        if candidate := _propose_repair(part.context, solved, feed, harness, task, settings):
            repairs[name] = candidate
        parts[name] = replace(part, built=solved.emitted())
    default = replace(state, parts=parts).built()
    if not repairs:
        return default

    repaired = default.reassigned({name: candidate.choices for name, candidate in repairs.items()}).built()
    other_samples = samples.subsample(1 + settings.confirming_samples).samples[1:]
    evaluator = state.samples.evaluator.on(replace(samples, samples=other_samples))
    with listening():
        before_db = closeness_db(evaluator.compare(default.runner()).check())
        after_db = closeness_db(evaluator.compare(repaired.runner()).check())
    nodes: list[str] = []
    for candidate in repairs.values():
        nodes.extend(candidate.choices)
    if before_db is None or after_db is None or after_db < before_db + settings.least_gain_db:
        detail(f"A repair of {counted(len(nodes), 'node')} did not help on other samples, and is not kept.")
        return default
    slowdown = max(candidate.slowdown for candidate in repairs.values())
    return replace(repaired, repair=Repair(nodes, before_db, after_db, 100 * slowdown))


def _settings_for(state: State) -> RepairSettings:
    task = state.samples.evaluator.task
    if task and task.error:
        return _AUDIO
    if state.workload.feeds_back:
        return _FED_BACK
    return _USUAL


def _propose_repair(
    context: ModelContext, solved: Solved, feed: Feed, harness: Harness, task: Task | None, settings: RepairSettings
) -> Candidate | None:
    """Return the changes of precision for one part, or None if it is healthy or no cheap change would help enough."""
    analysis = SensitivityAnalysis(solved, harness, context.runtime, settings.analysis, task)
    if not analysis.switches:
        return None
    shortfall_db = settings.healthy_db - decibels(1, analysis.error(analysis.switches))
    if shortfall_db <= 0:
        return None
    errors = analysis.sensitivities()
    # The analysis holds a session, which is freed before the next one is opened.
    del analysis
    if not sum(errors.values()):
        return None
    if not settings.aims_at_health:
        return _cheap_repair(context, solved.plan, feed, errors, settings)
    candidates = Fallbacks(context, solved.plan, feed, Reason.REPAIR).candidates(errors, settings.most_slowdown)
    if not candidates:
        return None
    needed_db = shortfall_db + settings.least_gain_db
    return first_to_remove(candidates, share=1 - 10 ** (-needed_db / 10))


def _cheap_repair(
    context: ModelContext, plan: Plan, feed: Feed, errors: Mapping[Switch, float], settings: RepairSettings
) -> Candidate | None:
    """Repair the dominant quantizers, or else add per-token scales. Return None if too little error is removed."""
    total = sum(errors.values())
    dominant_error = sum(error for error in errors.values() if error >= settings.dominant_share * total)
    if dominant_error >= settings.total_dominant_share * total:
        largest = {switch: error for switch, error in errors.items() if error >= settings.lesser_share * total}
        candidates = Fallbacks(context, plan, feed, Reason.REPAIR).candidates(largest, settings.most_slowdown)
        # Half of what justified the repair has to go. The candidates' shares are of `largest`, and not of the total.
        needed_share = settings.total_dominant_share / 2 * total / sum(largest.values())
    elif any(layer.reads_tokens for layer in plan.integer_layers()):
        fallbacks = Fallbacks(context, plan, feed, Reason.REPAIR)
        candidates = fallbacks.candidates(errors, settings.per_token_slowdown, only=Mode.DYNAMIC)
        needed_share = settings.per_token_share
    else:
        return None
    if candidates and candidates[-1].removed >= needed_share:
        return candidates[-1]
    return None
