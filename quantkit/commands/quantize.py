"""quantkit quantize-static and quantize-dynamic"""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path

import onnx_ir as ir

from quantkit.commands.examine import check_against_target, examine
from quantkit.commands.inputs import require_data, runtime_of, static_shapes
from quantkit.commands.page import write_page
from quantkit.commands.plan_result import plan_result
from quantkit.commands.ranges import Ranges, open_ranges
from quantkit.commands.result import CommandResult
from quantkit.core.atomic import writable
from quantkit.core.declaration import flag_of
from quantkit.core.errors import UsageError
from quantkit.core.options import StaticOptions, StrPath
from quantkit.data.dataset import Dataset
from quantkit.evaluate.evaluator import Evaluator, needs_real_samples
from quantkit.evaluate.gates import is_gated
from quantkit.graph.load import ModelSource
from quantkit.graph.passes.fake_quantize import has_trained_scales
from quantkit.graph.save import save, saved_size
from quantkit.quantize.build import Built, as_measured
from quantkit.quantize.job import Job, open_job
from quantkit.quantize.plan.assignment import with_run_time_scales
from quantkit.quantize.plan.scheme import Scheme
from quantkit.quantize.plan.selection import Selection
from quantkit.quantize.provenance import stamp
from quantkit.report.models import Fitting, Quantized
from quantkit.report.verdict import Sides
from quantkit.tuning.fit import fit, measure, search
from quantkit.tuning.plan_file import read_plan, write_plan
from quantkit.workloads.bundle import Bundle, open_bundle
from quantkit.workloads.generation.workload import generates, generative_samples
from quantkit.workloads.output import save_folder, writable_folder
from quantkit.workloads.samples import open_samples


def quantize(model: ModelSource, output: StrPath | None, scheme: Scheme, options: StaticOptions) -> CommandResult:
    """The options of quantize-dynamic are read as the same keys."""
    dry_run, selection = options.get("dry_run", False), Selection.of(options)
    destination, page = (None, None) if dry_run else (_destination(model, output), writable(options.get("html")))
    plan_path = None if dry_run else writable(options.get("save_plan"))
    runtime, bundle = runtime_of(options), open_bundle(model, generates(options))
    _check_usage(scheme, bundle, options)
    shapes = static_shapes(bundle.entry, options, scheme.target)
    options = {**options, "input_shape": shapes} if shapes else options

    jobs = {name: open_job(source, scheme, selection, runtime, shapes) for name, source in bundle.parts.items()}
    selection.verify(
        [job.base for job in jobs.values()], {name for job in jobs.values() for name in job.source.node_names}
    )
    if _scales_at_run_time(scheme, bundle, options):
        jobs = {
            name: replace(job, assignment=with_run_time_scales(job.base, job.assignment)) for name, job in jobs.items()
        }
    if dry_run and "plan" in options:
        jobs = {name: job.reassigned(read_plan(Path(options["plan"]), name, job)[0]) for name, job in jobs.items()}
    plans = {name: job.plan() for name, job in jobs.items()}
    ranges = open_ranges(next(iter(jobs.values())), next(iter(plans.values())), options)
    if dry_run:
        if ranges.statistics is not None:
            plans = {name: as_measured(job, plans[name], ranges.statistics) for name, job in jobs.items()}
        return CommandResult(
            plan_result([(jobs[name], plan.by_name()) for name, plan in plans.items()], bundle.label, None, dry_run)
        )

    data, fitting, evaluator = _samples(bundle, jobs, ranges, options)
    fitting, built = replace(fitting, method=ranges.method_name if scheme.is_static else None), dict[str, Built]()
    # One at a time, unless a search needs them all.
    drafts = (
        (name, measure(job, plans.pop(name), ranges, data.get(name), bool(bundle.chains))) for name, job in jobs.items()
    )
    if options.get("search") or "max_float" in options:
        jobs, built, fitting = search(bundle, dict(drafts), data, evaluator, fitting, options)
    else:
        for name, (job, draft) in drafts:
            again = None if bundle.chains else data.get(name)
            jobs[name], built[name], fitting = fit(name, job, draft, again, evaluator, fitting, options)
    for name, each in built.items():
        recipe = ranges.recipe or (data[name].recipe if name in data else None)
        stamp(each.model, scheme, selection, recipe, fitting, ranges.method)

    verdict, comparison = examine(bundle, built, scheme, runtime, evaluator, options)
    kernels = check_against_target([(jobs[name], built[name]) for name in jobs])
    planned = plan_result(
        [(jobs[name], built[name].placements) for name in jobs], bundle.label, None if verdict.failures else destination
    )
    models = {name: each.model for name, each in built.items()}
    result = Quantized(planned, fitting, Sides(bundle.size, sum(map(saved_size, models.values()))), kernels, verdict)
    if page:
        write_page(page, result, bundle, models, evaluator, comparison, runtime, shown=next(iter(data.values()), None))
    if verdict.failures:
        return CommandResult(result, missed=f"{'; '.join(verdict.failures)}. Nothing was written. {verdict.remedy}.")
    if plan_path:
        write_plan(plan_path, jobs, fitting.rounding)
    if destination:
        result = replace(result, bytes=Sides(bundle.size, _save(bundle, models, destination)))
    return CommandResult(result, next(iter(models.values())) if len(models) == 1 else None)


def _destination(model: ModelSource, output: StrPath | None) -> Path | None:
    is_folder = isinstance(model, str | PathLike) and Path(model).is_dir()
    return writable_folder(output, Path(str(model))) if is_folder else writable(output)


def _save(bundle: Bundle, models: Mapping[str, ir.Model], destination: Path) -> int:
    if bundle.folder:
        return save_folder(bundle, models, destination)
    return save(next(iter(models.values())), destination, bool(bundle.entry.side_files))


def _check_usage(scheme: Scheme, bundle: Bundle, options: StaticOptions) -> None:
    sources = [key for key in ("data", "random", "reader") if key in options]
    if "calibration" in options and sources:
        raise UsageError(
            f"--calibration and --{sources[0]} both give the ranges. Pass one; samples to check on go in --eval-data."
        )
    choosers = [flag_of(key) for key in ("search", "plan", "max_float") if options.get(key, False) is not False]
    if len(choosers) > 1 or ("max_float" in options and "save_plan" in options):
        raise UsageError(
            f"{' and '.join([*choosers, '--save-plan'][:2])} cannot be combined. "
            f"--search with --save-plan makes a plan, and --plan replays it."
        )
    if options.get("search") and not is_gated(options):
        raise UsageError("--search looks for the fastest model that meets a gate. Add --min-sqnr or another gate.")
    if "max_float" in options and not is_gated(options):
        raise UsageError("--max-float spends its allowance to meet a gate. Add --min-sqnr or another gate.")
    if bundle.chains:
        if "calibration" in options:
            raise UsageError(
                "--calibration is not available for a model that generates text. Pass --data, or no samples."
            )
        if scheme.target.static_shapes:
            raise UsageError(
                f"The {scheme.target.name} target needs static shapes, and a decoder's grow. Use another target."
            )
        return
    has_ranges = "calibration" in options or has_trained_scales(bundle.entry.model)
    if scheme.is_static and not has_ranges and not options.get("dry_run"):
        require_data(options, ", --calibration PATH")
    if options.get("effort") == "high" and not options.keys() & {"data", "reader"}:
        raise UsageError(
            "--effort high reads real samples again. Pass --data or --reader, in place of --calibration or --random."
        )
    if needs_real_samples(options) and not options.keys() & {"data", "reader", "eval_data", "eval_reader"}:
        raise UsageError("Gates and labels need real samples to measure on. Pass --eval-data PATH, or --data PATH.")


def _scales_at_run_time(scheme: Scheme, bundle: Bundle, options: StaticOptions) -> bool:
    """For a decoder or an exported folder, unless a flag asks for calibrated grids or the target needs them."""
    asked_for_grids = (
        options.keys() & {"activation_type", "quant_format", "calibration"} or "token-scales" in scheme.skip
    )
    return (
        scheme.is_static
        and scheme.target.scales_tokens
        and bool(bundle.chains or bundle.folder)
        and not asked_for_grids
    )


def _samples(
    bundle: Bundle, jobs: Mapping[str, Job], ranges: Ranges, options: StaticOptions
) -> tuple[dict[str, Dataset], Fitting, Evaluator]:
    name, job = next(iter(jobs.items()))
    if bundle.chains:
        return generative_samples(bundle, job.runtime, options)
    data, evaluator = open_samples(job, ranges.recorded, options)
    recorded = ranges.recorded.samples if ranges.recorded else None
    return {name: data} if data else {}, Fitting(recorded if job.scheme.is_static else 0), evaluator
