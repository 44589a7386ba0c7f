"""quantkit quantize-static"""

from functools import partial
from typing import Unpack

from quantkit.api.budget import spend_budget
from quantkit.api.build import build, build_with_high_effort
from quantkit.api.command import Result, command
from quantkit.api.inputs import (
    RANDOM_DATA_WARNING,
    dataset_of,
    evaluation_set,
    method_of,
    open_calibration,
    require_data,
)
from quantkit.api.job import Job, examine, finish, open_job, plan_report, require_real_samples, sizes, split_samples
from quantkit.api.page import page_path, write_page
from quantkit.api.provenance import stamp
from quantkit.api.verify import is_gated
from quantkit.calibration.collect import collect, with_responses
from quantkit.calibration.file import Calibration
from quantkit.calibration.methods import RangeMethod
from quantkit.calibration.statistics import Statistics, TensorStats
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.core.options import StaticOptions, StrPath
from quantkit.data.recipe import Recipe
from quantkit.graph.load import ModelSource, fingerprint
from quantkit.graph.nodes import name_of
from quantkit.plan.placement import make_plan
from quantkit.plan.plan import Plan
from quantkit.plan.scheme import choose_scheme
from quantkit.solve.rewrite import obstacles
from quantkit.tables.table import Table


@command(StaticOptions)
def quantize_static(model: ModelSource, output: StrPath | None = None, **options: Unpack[StaticOptions]) -> Result:
    """Quantize weights and activations, from data or a calibration, and check the result against float."""
    scheme = choose_scheme(options.get("quant_format", "qdq"), options)
    _check_usage(options)
    page = page_path(options, model, output)
    job = open_job(model, output, scheme, options)
    stored = open_calibration(options["calibration"]) if "calibration" in options else None
    recorded = stored if isinstance(stored, Calibration) else None
    method = method_of(options, stored)
    if "range-search" in scheme.skip and method.name == "auto":
        method = RangeMethod("minmax")
    plan = make_plan(job.base, scheme, job.selection, lowering=True)
    statistics = _stored_statistics(job, plan, stored) if stored else None
    if options.get("dry_run"):
        return Result(plan_report(job, plan if statistics is None else _final_plan(job, statistics), every_node=True))

    data = dataset_of(job.source, job.options)
    recipe = data.recipe if data else None
    if recorded and recorded.preprocessing:
        recipe = Recipe.from_json(recorded.preprocessing)
    evaluation = evaluation_set(job.source, job.options, recipe if recorded else None)
    data, reference = split_samples(
        job, data, evaluation, fits=True, shapes=recorded.input_shapes if recorded else None
    )
    if (data and not data.real) or (recorded and not recorded.real_data):
        warn(RANDOM_DATA_WARNING)
    if statistics is None:
        assert data is not None
        statistics = collect(job.base, plan.measured(), data.samples, job.runtime, job.source.label)
    samples = data.count if data else recorded and recorded.samples
    effort, budget = options.get("effort", "default"), None
    quick = partial(build, statistics=statistics, method=method)
    thorough = None
    if effort == "high" and data:
        thorough = partial(build_with_high_effort, statistics=statistics, method=method, data=data)
    if "max_float" in options:
        real = data if data and data.real else None
        job, built, budget = spend_budget(job, options["max_float"], quick, thorough, real, reference)
    else:
        built = (thorough or quick)(job)

    settings = {"method": None if isinstance(stored, Table) else method.name, "effort": effort, "samples": samples}
    percentile = {"percentile": method.percentile} if method.name == "percentile" else {}
    stamp(built.model, scheme, job.selection, recipe, settings | percentile)
    plan = _final_plan(job, statistics)
    report = plan_report(job, plan, every_node=False) | settings
    report |= {
        "skipped_images": len(data.skipped) if data else 0,
        "steps": built.steps,
        "high_effort": built.contest,
        "budget": budget,
    }
    report |= sizes(job, built.model) | examine(job, built.model, plan, reference)
    if page:
        write_page(page, report, job.source, built.model, reference, shown=data)
    return finish(job, built.model, report)


def _check_usage(options: StaticOptions) -> None:
    sources = [key for key in ("data", "random", "reader") if key in options]
    if "calibration" in options and sources:
        raise UsageError(
            f"--calibration and --{sources[0]} both give the ranges. Pass one; samples to check on go in --eval-data."
        )
    if "calibration" not in options and not options.get("dry_run"):
        require_data(options, ", --calibration PATH")
    if options.get("effort") == "high" and not options.keys() & {"data", "reader"}:
        raise UsageError(
            "--effort high reads real samples again. Pass --data or --reader, in place of --calibration or --random."
        )
    if "max_float" in options and not is_gated(options):
        raise UsageError("--max-float spends its allowance to meet a gate. Add --min-sqnr or --min-agreement.")
    require_real_samples(options)


def _final_plan(job: Job, statistics: Statistics) -> Plan:
    return make_plan(job.base, job.scheme, job.selection, obstacles(statistics), lowering=True)


def _stored_statistics(job: Job, plan: Plan, stored: Calibration | Table) -> Statistics:
    if isinstance(stored, Calibration):
        if stored.fingerprint != fingerprint(job.source.model):
            raise QuantkitError(
                f"The calibration was made for another model than {job.source.label}. "
                "Run `quantkit calibrate` on this very file."
            )
        return with_responses(stored.statistics, job.base)
    needed = [name_of(value) for value in plan.measured()]
    missing = [name for name in needed if name not in stored.ranges]
    if needed and missing == needed:
        raise QuantkitError(
            f"None of the table's {len(stored.ranges)} names matches a tensor that {job.source.label} needs, "
            f"such as {needed[0]!r}. Use a table made for this model."
        )
    note(
        f"The table matched {len(needed) - len(missing)} of the {len(needed)} tensors needed. "
        "It holds ranges only, so bias correction, equalisation and smoothing are skipped."
    )
    if missing:
        warn(
            f"The table has no range for {len(missing)} of the tensors, such as {missing[0]!r}; "
            "the nodes around them get no static grid."
        )
    return {name: TensorStats.of_range(*bounds) for name, bounds in stored.ranges.items()}
