"""Repair: where a few roundings cause most of the error, giving those a better precision."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from quantkit.core.events import detail, listening
from quantkit.core.modes import Mode
from quantkit.core.types import Feed
from quantkit.core.wording import counted
from quantkit.evaluate.evaluator import closeness_db
from quantkit.evaluate.fidelity import decibels
from quantkit.evaluate.tasks.task import Task
from quantkit.quantize.build import Solved, solve
from quantkit.quantize.job import Job
from quantkit.quantize.plan.precision import Reason
from quantkit.report.models import Repair
from quantkit.tuning.fallbacks import Candidate, Fallbacks
from quantkit.tuning.sensitivity import SensitivityAnalysis, SensitivitySettings
from quantkit.tuning.state import State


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


_SETTINGS = RepairSettings()


def repair(state: State) -> State:
    """One sample finds the culprits. Others say whether the repair is kept."""
    real = state.samples.real
    if real is None or len(real.samples) < 2:
        return state
    parts, proposals = dict(state.parts), dict[str, Candidate]()
    for name, part in state.parts.items():
        data = state.samples.feeds.get(name)
        feed = data.samples[0].load() if data and data.real else None
        if feed is not None and part.draft.plan.integer_layers():
            solved = solve(part.job, part.draft)
            if proposal := _proposal(
                part.job, solved, feed, state.workload.signal_outputs(name), state.samples.evaluator.task
            ):
                proposals[name] = proposal
            parts[name] = replace(part, built=solved.emitted())
    default = replace(state, parts=parts).built()
    if not proposals:
        return default
    repaired = default.reassigned({name: each.choices for name, each in proposals.items()}).built()
    others = replace(real, samples=real.spread(1 + _SETTINGS.confirming_samples).samples[1:])
    referee = state.samples.evaluator.on(others)
    with listening():
        before, after = (closeness_db(referee.compare(each.runner()).check()) for each in (default, repaired))
    nodes = [name for each in proposals.values() for name in each.choices]
    if before is None or after is None or after < before + _SETTINGS.least_gain_db:
        detail(f"A repair of {counted(len(nodes), 'node')} did not help on other samples, and is not kept.")
        return default
    slowdown = max(each.slowdown for each in proposals.values())
    return repaired.reporting(repair=Repair(nodes, before, after, 100 * slowdown))


def _proposal(job: Job, solved: Solved, feed: Feed, outputs: Sequence[str], task: Task | None) -> Candidate | None:
    settings = _SETTINGS
    analysis = SensitivityAnalysis(solved, [feed], outputs, job.runtime, settings.analysis, task)
    if not analysis.switches or decibels(1, analysis.error(analysis.switches)) >= settings.healthy_db:
        return None
    errors = analysis.sensitivities()
    del analysis
    total = sum(errors.values())
    if not total:
        return None
    of_culprits = sum(error for error in errors.values() if error >= settings.culprit_share * total)
    if of_culprits >= settings.culprits_share * total:
        culprits = {switch: error for switch, error in errors.items() if error >= settings.lesser_share * total}
        found = Fallbacks(job, solved.plan, feed, Reason.REPAIR).candidates(culprits, settings.most_slowdown)
        needed = settings.culprits_share / 2 * total / sum(culprits.values())
    elif any(layer.reads_tokens for layer in solved.plan.integer_layers()):
        fallbacks = Fallbacks(job, solved.plan, feed, Reason.REPAIR)
        found = fallbacks.candidates(errors, settings.spread_slowdown, only=Mode.DYNAMIC)
        needed = settings.spread_share
    else:
        return None
    return found[-1] if found and found[-1].removed >= needed else None
