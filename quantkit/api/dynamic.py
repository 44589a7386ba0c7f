"""quantkit quantize-dynamic"""

from typing import Unpack

from quantkit.api.command import Result, command
from quantkit.api.inputs import dataset_of, evaluation_set
from quantkit.api.job import examine, finish, open_job, plan_report, require_real_samples, sizes, split_samples
from quantkit.api.provenance import stamp
from quantkit.calibration.methods import RangeMethod
from quantkit.core.options import DynamicOptions, StrPath
from quantkit.emit.model import emit
from quantkit.graph.load import ModelSource
from quantkit.plan.placement import make_plan
from quantkit.plan.scheme import choose_scheme
from quantkit.solve.parameters import solve_parameters
from quantkit.solve.refit import refit


@command(DynamicOptions)
def quantize_dynamic(model: ModelSource, output: StrPath | None = None, **options: Unpack[DynamicOptions]) -> Result:
    """Quantize the weights, and leave activations to be quantized at run time, or in float. No data is needed."""
    weight_only = options.get("weight_only", False)
    scheme = choose_scheme("weight-only" if weight_only else "dynamic", options, options.get("block_size"))
    require_real_samples(options)
    job = open_job(model, output, scheme, options)
    plan = make_plan(job.base, scheme, job.selection)
    report = plan_report(job, plan, every_node=options.get("dry_run", False))
    if report["dry_run"]:
        return Result(report)
    data = dataset_of(job.source, options)
    fits = weight_only and data is not None and data.real and "rounding" not in scheme.skip
    data, reference = split_samples(job, data, evaluation_set(job.source, options, data.recipe if data else None), fits)
    quantized = job.base.clone()
    plan = make_plan(quantized, scheme, job.selection)
    parameters = solve_parameters(plan, {}, RangeMethod())
    fitted = 0
    if fits and data is not None:
        parameters = refit(quantized, plan, parameters, data.samples, job.runtime)
        fitted = data.count
    emit(quantized, plan, parameters)
    stamp(quantized, scheme, job.selection, data.recipe if fits and data else None, {"samples": fitted})
    report |= {"samples": fitted} | sizes(job, quantized) | examine(job, quantized, plan, reference)
    return finish(job, quantized, report)
