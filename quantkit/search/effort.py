"""High effort: fitting layer by layer, kept only if it beats the default on samples that it has not seen."""

from quantkit.core.events import note, warn
from quantkit.data.dataset import Dataset
from quantkit.engine.build import Built, build
from quantkit.engine.job import Job
from quantkit.judge.judge import Judge
from quantkit.judge.runners import open_quantized
from quantkit.passes.draft import Draft
from quantkit.results.models import Contest

_MOST_HELD_OUT = 16


def build_with_high_effort(job: Job, draft: Draft, data: Dataset, judge: Judge) -> tuple[Built, Contest | None]:
    default = build(job, draft)
    if len(data.samples) < 2:
        warn("--effort high needs at least two samples, one of them to check on; the default result is kept.")
        return default, None
    fit_on, held_out = data.split(min(max(1, len(data.samples) // 8), _MOST_HELD_OUT), judge.options.get("seed", 0))
    fitted, referee = build(job, draft, fit_on), judge.on(held_out)
    before, after = (
        referee.compare(open_quantized(each.model, job.scheme.target, job.runtime)).check().sqnr_db
        for each in (default, fitted)
    )
    better = before is None or after is None or after >= before
    if not better:
        note(
            f"Fitting reached {after:.1f} dB on held-out samples, and the default {before:.1f} dB, so the default is "
            f"kept."
        )
    return fitted if better else default, Contest(len(held_out.samples), before, after, "high" if better else "default")
