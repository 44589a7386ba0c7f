"""From statistics to a quantized model, at either effort."""

from dataclasses import dataclass

import onnx_ir as ir

from quantkit.api.job import Job
from quantkit.api.verify import Reference, open_quantized
from quantkit.calibration.methods import RangeMethod
from quantkit.calibration.statistics import Statistics
from quantkit.core.events import note, warn
from quantkit.core.types import Report
from quantkit.data.dataset import Dataset
from quantkit.emit.model import emit
from quantkit.solve.parameters import solve_parameters
from quantkit.solve.refit import refit
from quantkit.solve.rewrite import rewrite

_MOST_HELD_OUT = 16


@dataclass(frozen=True)
class Built:
    model: ir.Model
    # How many places each accuracy step changed.
    steps: dict[str, int]
    # With high effort, what both efforts reached on the samples held out from fitting.
    contest: Report | None = None


def build(job: Job, statistics: Statistics, method: RangeMethod, fit_on: Dataset | None = None) -> Built:
    rewritten = rewrite(job.base, job.scheme, job.selection, statistics, method)
    model, plan = rewritten.model, rewritten.plan
    parameters = solve_parameters(plan, rewritten.statistics, method)
    if fit_on is not None:
        parameters = refit(model, plan, parameters, fit_on.samples, job.runtime)
    steps = rewritten.steps | {"bias-correction": len(parameters.biases)}
    emit(model, plan, parameters)
    return Built(model, steps)


def build_with_high_effort(job: Job, statistics: Statistics, method: RangeMethod, data: Dataset) -> Built:
    """Fit layer by layer, and keep that only if it beats the default on samples that it has not seen."""
    default = build(job, statistics, method)
    if len(data.samples) < 2:
        warn("--effort high needs at least two samples, one of them to check on; the default result is kept.")
        return default
    fit_on, held_out = data.split(min(max(1, len(data.samples) // 8), _MOST_HELD_OUT), job.options.get("seed", 0))
    fitted = build(job, statistics, method, fit_on)
    reference = Reference(job.source, held_out, job.runtime)
    checks = (
        reference.compare(open_quantized(each.model, job.scheme.target, job.runtime)).report()
        for each in (default, fitted)
    )
    before, after = (check["sqnr_db"] for check in checks)
    better = before is None or after is None or after >= before
    if not better:
        note(
            f"Fitting reached {after:.1f} dB on held-out samples, and the default {before:.1f} dB, "
            "so the default is kept."
        )
    contest = {
        "held_out_samples": len(held_out.samples),
        "default_db": before,
        "high_db": after,
        "kept": "high" if better else "default",
    }
    winner = fitted if better else default
    return Built(winner.model, winner.steps, contest)
