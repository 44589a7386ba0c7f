"""Measuring one part of a model on its samples, and building it with the effort that was asked for."""

from collections import Counter
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from quantkit.calibration.collect import collect
from quantkit.calibration.rows import collect_rows
from quantkit.core.errors import UsageError
from quantkit.core.options import StaticOptions
from quantkit.data.dataset import Dataset
from quantkit.engine.build import Built, as_measured, build
from quantkit.engine.job import Job
from quantkit.engine.sensitive import sensitive_layers
from quantkit.graph.trained import is_trained
from quantkit.judge.judge import Judge
from quantkit.passes.draft import Draft
from quantkit.pipeline.ranges import Ranges
from quantkit.plan.plan import Plan
from quantkit.results.models import Fitting
from quantkit.search.budget import spend_budget
from quantkit.search.effort import build_with_high_effort
from quantkit.search.fastest import search_fastest
from quantkit.search.ladder import fitting_set
from quantkit.search.plan_file import read_plan
from quantkit.search.repair import repair


def measure(job: Job, plan: Plan, ranges: Ranges, data: Dataset | None, generates: bool) -> tuple[Job, Draft]:
    """The job comes back changed if what was measured assigns some layers another precision."""
    statistics, label = ranges.statistics or {}, job.source.label
    if data is not None and plan.measured():
        statistics = collect(job.base, plan.measured(), data.samples, job.runtime, label)
    plan = as_measured(job, plan, statistics)
    draft = Draft(job.base, plan, statistics, ranges.method)
    if data is not None and data.real:
        rows_of = partial(collect_rows, job.base, samples=data.samples, runtime=job.runtime, label=label)
        planned = dict.fromkeys(layer.source for layer in plan.fitted_on_rows())
        tokens = dict.fromkeys(layer.source for layer in plan.layers.values() if layer.reads_tokens)
        draft = replace(draft, rows=rows_of(list(planned)), token_rows=cache(partial(rows_of, list(tokens))))
    if generates and (sensitive := sensitive_layers(draft)):
        job = job.reassigned(sensitive)
    return job, draft


def fit(
    job: Job, draft: Draft, data: Dataset | None, judge: Judge, fitting: Fitting, options: StaticOptions
) -> tuple[Job, Built, Fitting]:
    """`data` is what the part may be fitted on again. The job comes back with the assignment that was built."""
    if data is not None:
        fitting = replace(fitting, samples=data.count, skipped_images=len(data.skipped))
    real, is_static = data if data and data.real else None, job.scheme.is_static
    works_harder = options.get("effort") == "high" and real is not None
    if "max_float" in options:
        built, budget = spend_budget(job, draft, data, judge, options["max_float"], works_harder)
        return (
            job,
            built,
            _with_steps(replace(fitting, budget=budget, effort="high" if works_harder else "default"), built),
        )
    if options.get("search"):
        best, seen = search_fastest(job, draft, data, judge)
        fitting = replace(fitting, search=seen, rounding="fitted" if best.is_fitted else "default")
        return job.reassigned(best.step.choices), best.built, _with_steps(fitting, best.built)
    if "plan" in options:
        choices, rounding = read_plan(Path(options["plan"]), job)
        if rounding != "default" and real is None:
            raise UsageError(
                f"{options['plan']}: its weights are fitted on real samples. Pass the --data that made it."
            )
        job, works_harder = job.reassigned(choices) if choices else job, rounding == "high"
        fitting = replace(fitting, rounding=rounding)
        built = build(job, draft, {"fitted": fitting_set(real), "all": real}.get(rounding))
    # The nodes that --include names are asked for as they are.
    elif (
        is_static
        and real
        and "repair" not in job.scheme.skip
        and "include" not in options
        and not is_trained(job.base)
        and draft.plan.integer_layers()
    ):
        job, built, repaired = repair(job, draft, real, judge)
        fitting = replace(fitting, repair=repaired)
    else:
        built = build(job, draft, None if is_static else real)
        fitting = replace(fitting, rounding="default" if is_static or real is None else "all")
    if works_harder and real:
        built, contest = build_with_high_effort(job, draft, built, real, judge)
        fitting = replace(fitting, high_effort=contest, effort="high", rounding="high")
    return job, built, _with_steps(fitting, built)


def _with_steps(fitting: Fitting, built: Built) -> Fitting:
    steps = Counter(fitting.steps)
    steps.update(built.steps)
    return replace(fitting, steps=dict(steps))
