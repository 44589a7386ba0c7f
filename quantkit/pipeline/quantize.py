"""quantkit quantize-static and quantize-dynamic"""

from dataclasses import replace

import onnx_ir as ir

from quantkit.calibration.collect import collect
from quantkit.calibration.statistics import Statistics
from quantkit.core.atomic import writable
from quantkit.core.errors import UsageError
from quantkit.core.options import StaticOptions, StrPath
from quantkit.data.dataset import Dataset
from quantkit.engine.build import Built, as_measured, build
from quantkit.engine.job import Job, open_job
from quantkit.graph.load import ModelSource, load
from quantkit.graph.save import save, saved_size
from quantkit.judge.gates import is_gated
from quantkit.judge.judge import Judge, needs_real_samples
from quantkit.pipeline.examine import check_against_target, examine
from quantkit.pipeline.inputs import require_data, runtime_of, static_shapes
from quantkit.pipeline.made import Made
from quantkit.pipeline.page import write_page
from quantkit.pipeline.plan_result import plan_result
from quantkit.pipeline.provenance import stamp
from quantkit.pipeline.ranges import Ranges, open_ranges
from quantkit.pipeline.samples import open_samples
from quantkit.plan.plan import Plan
from quantkit.plan.scheme import Scheme
from quantkit.plan.selection import Selection
from quantkit.results.models import Contest, Fitting, Quantized
from quantkit.results.verdict import Sides
from quantkit.search.budget import spend_budget
from quantkit.search.effort import build_with_high_effort


def quantize(model: ModelSource, output: StrPath | None, scheme: Scheme, options: StaticOptions) -> Made:
    """The options of quantize-dynamic are read as the same keys."""
    dry_run = options.get("dry_run", False)
    _check_usage(scheme, options)
    destination, page = (None, None) if dry_run else (writable(output), writable(options.get("html")))
    source, selection, runtime = load(model), Selection.of(options), runtime_of(options)
    shapes = static_shapes(source, options, scheme.target)
    options = {**options, "input_shape": shapes} if shapes else options

    job = open_job(source, scheme, selection, runtime, shapes)
    selection.verify([job.base], source.node_names)
    plan = job.plan()
    ranges = open_ranges(job, plan, options)
    if dry_run:
        plan = plan if ranges.statistics is None else as_measured(job, plan, ranges.statistics)
        return Made(plan_result([(job, plan.by_name())], source.label, None, dry_run=True))

    data, judge = open_samples(job, ranges.recorded, options)
    statistics = ranges.statistics or _calibrate(job, plan, data)
    plan = as_measured(job, plan, statistics)
    built, fitting = _fit(job, plan, statistics, ranges, data, judge, options)
    stamp(built.model, scheme, selection, ranges.recipe or (data.recipe if data else None), fitting, ranges.method)

    verdict, comparison = examine(job, built, judge, options)
    kernels = check_against_target(job, built)
    planned = plan_result([(job, built.placements)], source.label, None if verdict.failures else destination)
    result = Quantized(planned, fitting, Sides(source.size, saved_size(built.model)), kernels, verdict)
    if page:
        write_page(page, result, source, built.model, judge, comparison, runtime, shown=data)
    if verdict.failures:
        return Made(result, missed=f"{'; '.join(verdict.failures)}. Nothing was written. {verdict.remedy}.")
    if destination:
        result = replace(result, bytes=Sides(source.size, save(built.model, destination, bool(source.side_files))))
    return Made(result, built.model)


def _check_usage(scheme: Scheme, options: StaticOptions) -> None:
    sources = [key for key in ("data", "random", "reader") if key in options]
    if "calibration" in options and sources:
        raise UsageError(
            f"--calibration and --{sources[0]} both give the ranges. Pass one; samples to check on go in --eval-data."
        )
    if scheme.is_static and "calibration" not in options and not options.get("dry_run"):
        require_data(options, ", --calibration PATH")
    if options.get("effort") == "high" and not options.keys() & {"data", "reader"}:
        raise UsageError(
            "--effort high reads real samples again. Pass --data or --reader, in place of --calibration or --random."
        )
    if "max_float" in options and not is_gated(options):
        raise UsageError("--max-float spends its allowance to meet a gate. Add --min-sqnr or another gate.")
    if needs_real_samples(options) and not options.keys() & {"data", "reader", "eval_data", "eval_reader"}:
        raise UsageError("Gates and labels need real samples to measure on. Pass --eval-data PATH, or --data PATH.")


def _calibrate(job: Job, plan: Plan, data: Dataset | None) -> Statistics:
    if data is None or not job.scheme.is_static:
        return {}
    return collect(job.base, plan.measured(), data.samples, job.runtime, job.source.label)


def _fit(
    job: Job,
    plan: Plan,
    statistics: Statistics,
    ranges: Ranges,
    data: Dataset | None,
    judge: Judge,
    options: StaticOptions,
) -> tuple[Built, Fitting]:
    method, effort = ranges.method, options.get("effort", "default")
    if not job.scheme.is_static:
        return build(job, plan, statistics, method, data), Fitting(data.count if data else 0)
    contests: dict[ir.Model, Contest | None] = {}

    def planned(trial: Job) -> Plan:
        return plan if trial is job else trial.plan(statistics)

    def quick(trial: Job) -> Built:
        return build(trial, planned(trial), statistics, method)

    def thorough(trial: Job) -> Built:
        assert data is not None
        built, contests[built.model] = build_with_high_effort(trial, planned(trial), statistics, method, data, judge)
        return built

    if "max_float" in options:
        real = data if data and data.real else None
        built, budget = spend_budget(
            job, options["max_float"], quick, thorough if effort == "high" else None, real, judge
        )
    else:
        built, budget = thorough(job) if effort == "high" else quick(job), None
    samples = data.count if data else ranges.recorded.samples if ranges.recorded else None
    skipped = len(data.skipped) if data else 0
    return built, Fitting(samples, skipped, ranges.method_name, effort, built.steps, contests.get(built.model), budget)
