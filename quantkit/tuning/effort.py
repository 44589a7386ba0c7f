"""High effort: fitting layer by layer, kept only if it beats the default on samples that it has not seen."""

from quantkit.core.events import note, warn
from quantkit.data.dataset import Dataset
from quantkit.evaluate.evaluator import Evaluator
from quantkit.evaluate.fidelity import decibels
from quantkit.evaluate.runners import open_quantized
from quantkit.quantize.build import Built, build
from quantkit.quantize.draft import Draft
from quantkit.quantize.job import Job
from quantkit.report.models import Contest
from quantkit.report.verdict import Check

_MOST_HELD_OUT = 16
# Agreements that lie closer than this, in points, differ by chance on so few samples.
_TELLING_POINTS = 3.0


def build_with_high_effort(
    job: Job, draft: Draft, default: Built, data: Dataset, evaluator: Evaluator
) -> tuple[Built, Contest | None]:
    if len(data.samples) < 2:
        warn("--effort high needs at least two samples, one of them to check on; the default result is kept.")
        return default, None
    fit_on, held_out = data.split(min(max(1, len(data.samples) // 8), _MOST_HELD_OUT), evaluator.options.get("seed", 0))
    fitted, referee = build(job, draft, fit_on), evaluator.on(held_out)
    before, after = (
        referee.compare(open_quantized(each.model, job.scheme.target, job.runtime)).check()
        for each in (default, fitted)
    )
    better = _is_better(after, before)
    if not better:
        note("Fitting did no better than the default on held-out samples, so the default is kept.")
    return fitted if better else default, Contest(
        len(held_out.samples), before.sqnr_db, after.sqnr_db, "high" if better else "default"
    )


def _is_better(check: Check, other: Check) -> bool:
    """By the task's own figure where that can tell them apart, and otherwise by SQNR."""
    if (own := check.agreement) and (theirs := other.agreement):
        if own.kl is not None and theirs.kl is not None and abs(decibels(own.kl, theirs.kl)) > 1:
            return own.kl < theirs.kl
        if own.kl is None and own.percent and theirs.percent and abs(own.percent - theirs.percent) > _TELLING_POINTS:
            return own.percent > theirs.percent
    return check.sqnr_db is None or other.sqnr_db is None or check.sqnr_db >= other.sqnr_db
