"""Where a few roundings cause most of the error, giving those a better precision."""

from dataclasses import replace

from quantkit.core.events import detail, listening
from quantkit.core.modes import Mode
from quantkit.core.types import Feed
from quantkit.core.wording import counted
from quantkit.data.dataset import Dataset
from quantkit.evaluate.evaluator import Evaluator
from quantkit.evaluate.fidelity import decibels
from quantkit.evaluate.runners import open_quantized
from quantkit.quantize.build import Built, Solved, build, solve
from quantkit.quantize.draft import Draft
from quantkit.quantize.job import Job
from quantkit.quantize.plan.precision import Reason
from quantkit.report.models import Repair
from quantkit.tuning.fallbacks import Candidate, Fallbacks
from quantkit.tuning.sensitivity import SensitivityAnalysis, sensitivities

_FIRST_GROUPS, _MOST_RUNS = 8, 48
_MOST_SWITCHED_WEIGHTS = 1 << 24
# A rounding is a culprit from this share of the error, and culprits are worth a second build from that share in all.
_CULPRIT, _LESSER_CULPRIT, _MOST_OF_IT = 0.05, 0.005, 0.4
# A model above this needs no repair, and a repair must gain that much.
_HEALTHY_DB, _LEAST_GAIN_DB = 30.0, 1.0
_MOST_SLOWDOWN = 0.1
# Where the error is spread over many tensors, only a scale for each token is cheap enough, up to this slowdown.
_SPREAD_SLOWDOWN, _SPREAD_REMOVED = 0.05, 0.2
_CONFIRMING_SAMPLES = 6


def repair(job: Job, draft: Draft, data: Dataset, evaluator: Evaluator) -> tuple[Job, Built, Repair | None]:
    """One sample finds the culprits. Others, on the real kernels, say whether the cure is kept."""
    solved, some = solve(job, draft), data.spread(1 + _CONFIRMING_SAMPLES).samples
    feed = some[0].load()
    steps = _proposal(job, solved, feed) if feed is not None and len(some) > 1 else []
    default = solved.emitted()
    if not steps:
        return job, default, None
    cured, referee = job.reassigned(steps[-1].choices), evaluator.on(replace(data, samples=some[1:]))
    candidate = build(cured, draft)
    with listening():
        before, after = (
            referee.compare(open_quantized(each.model, job.scheme.target, job.runtime)).check().sqnr_db
            for each in (default, candidate)
        )
    if before is None or after is None or after < before + _LEAST_GAIN_DB:
        detail(f"A repair of {counted(len(steps[-1].choices), 'node')} did not help on other samples, and is not kept.")
        return job, default, None
    return cured, candidate, Repair(list(steps[-1].choices), before, after, 100 * steps[-1].slowdown)


def _proposal(job: Job, solved: Solved, feed: Feed) -> list[Candidate]:
    board = SensitivityAnalysis(solved.plan, solved.parameters, [feed], job.runtime, _MOST_SWITCHED_WEIGHTS)
    if not board.switches or decibels(1, board.error(board.switches)) >= _HEALTHY_DB:
        return []
    damage = sensitivities(board, _FIRST_GROUPS, _MOST_RUNS, 2 * _CULPRIT)
    del board
    total = sum(damage.values())
    if not total:
        return []
    if sum(error for error in damage.values() if error >= _CULPRIT * total) < _MOST_OF_IT * total:
        if not any(layer.reads_tokens for layer in solved.plan.integer_layers()):
            return []
        steps = Fallbacks(job, solved.plan, feed, Reason.REPAIR).steps(damage, _SPREAD_SLOWDOWN, only=Mode.DYNAMIC)
        return steps if steps and steps[-1].removed >= _SPREAD_REMOVED else []
    # Once the worst are cured, lesser ones stand out.
    culprits = {switch: error for switch, error in damage.items() if error >= _LESSER_CULPRIT * total}
    steps = Fallbacks(job, solved.plan, feed, Reason.REPAIR).steps(culprits, _MOST_SLOWDOWN)
    return steps if steps and steps[-1].removed * sum(culprits.values()) >= _MOST_OF_IT / 2 * total else []
