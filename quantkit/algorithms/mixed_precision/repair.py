"""Repair: where a few roundings cause most of the error, giving those a better precision."""

import math
from dataclasses import dataclass, replace

from quantkit.algorithms.mixed_precision.fallbacks import Candidate, Fallbacks
from quantkit.algorithms.mixed_precision.sensitivity import SensitivityAnalysis, SensitivitySettings
from quantkit.backend.context import ModelContext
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


@dataclass(frozen=True)
class RepairSettings:
    # Few runs, since every default run of a weak model pays for them.
    analysis: SensitivitySettings = SensitivitySettings(8, 48, 0.1, 1 << 24)  # noqa: RUF009
    # A model above this does its job as float does, on every task measured.
    healthy_db: float = 30.0
    # A rounding is a culprit from this share of the error, and culprits are worth a second build from that share.
    culprit_share: float = 0.05
    culprits_share: float = 0.4
    # Once the worst are gone, those from this share stand out, so they are taken along.
    lesser_share: float = 0.005
    # Of the model's time. People quantize for speed.
    most_slowdown: float = 0.1
    # Where the error is spread over many tensors, only token scales are cheap enough, if they remove this share.
    spread_slowdown: float = 0.05
    spread_share: float = 0.2
    # On this many other samples, on the real kernels, a repair must gain more than chance would.
    confirming_samples: int = 6
    least_gain_db: float = 1.0
    # Whether it stops as soon as the model should be healthy, however the error is spread.
    aims_at_health: bool = False


_USUAL = RepairSettings()
# Errors that are fed back go on adding up after a recording's stretch has ended, so these need more, at any price.
_FED_BACK = replace(_USUAL, healthy_db=36.0, most_slowdown=math.inf, aims_at_health=True)
# Sound is healthy at about 1 dB of log-mel distance. Integers speed a vocoder up by more than this allowance.
_SOUND = replace(
    _USUAL,
    analysis=SensitivitySettings(6, 14, 0.1, 0),
    healthy_db=18.0,
    most_slowdown=0.25,
    confirming_samples=4,
    aims_at_health=True,
)


def repair(state: State) -> State:
    """One sample finds the culprits. Others say whether the repair is kept."""
    real = state.samples.real
    if real is None or len(real.samples) < 2:
        return state
    task = state.samples.evaluator.task
    settings = _SOUND if task and task.error else _FED_BACK if state.workload.feeds_back else _USUAL
    parts, proposals = dict(state.parts), dict[str, Candidate]()
    for name, part in state.parts.items():
        data = state.samples.feeds.get(name)
        feed = data.samples[0].load() if data and data.real else None
        if data and feed is not None and part.draft.plan.integer_layers():
            rig = state.workload.harness(name, real, data, 1)
            solved = state.solve(part)
            if proposal := _proposal(part.context, solved, feed, rig, task, settings):
                proposals[name] = proposal
            parts[name] = replace(part, built=solved.emitted())
    default = replace(state, parts=parts).built()
    if not proposals:
        return default
    repaired = default.reassigned({name: each.choices for name, each in proposals.items()}).built()
    others = replace(real, samples=real.subsample(1 + settings.confirming_samples).samples[1:])
    referee = state.samples.evaluator.on(others)
    with listening():
        before, after = (closeness_db(referee.compare(each.runner()).check()) for each in (default, repaired))
    nodes = [name for each in proposals.values() for name in each.choices]
    if before is None or after is None or after < before + settings.least_gain_db:
        detail(f"A repair of {counted(len(nodes), 'node')} did not help on other samples, and is not kept.")
        return default
    slowdown = max(each.slowdown for each in proposals.values())
    return replace(repaired, repair=Repair(nodes, before, after, 100 * slowdown))


def _proposal(
    context: ModelContext, solved: Solved, feed: Feed, rig: Harness, task: Task | None, settings: RepairSettings
) -> Candidate | None:
    analysis = SensitivityAnalysis(solved, rig, context.runtime, settings.analysis, task)
    shortfall_db = settings.healthy_db - decibels(1, analysis.error(analysis.switches)) if analysis.switches else 0
    if shortfall_db <= 0:
        return None
    errors = analysis.sensitivities()
    del analysis
    total = sum(errors.values())
    if not total:
        return None
    if settings.aims_at_health:
        found = Fallbacks(context, solved.plan, feed, Reason.REPAIR).candidates(errors, settings.most_slowdown)
        enough = 1 - 10 ** (-(shortfall_db + settings.least_gain_db) / 10)
        return next((each for each in found if each.removed >= enough), found[-1] if found else None)
    of_culprits = sum(error for error in errors.values() if error >= settings.culprit_share * total)
    if of_culprits >= settings.culprits_share * total:
        culprits = {switch: error for switch, error in errors.items() if error >= settings.lesser_share * total}
        found = Fallbacks(context, solved.plan, feed, Reason.REPAIR).candidates(culprits, settings.most_slowdown)
        needed = settings.culprits_share / 2 * total / sum(culprits.values())
    elif any(layer.reads_tokens for layer in solved.plan.integer_layers()):
        fallbacks = Fallbacks(context, solved.plan, feed, Reason.REPAIR)
        found = fallbacks.candidates(errors, settings.spread_slowdown, only=Mode.DYNAMIC)
        needed = settings.spread_share
    else:
        return None
    return found[-1] if found and found[-1].removed >= needed else None
