"""Measuring one part of a model on its samples, and building it with the effort that was asked for."""

from collections import Counter
from dataclasses import replace

import onnx_ir as ir

from quantkit.calibration.collect import collect
from quantkit.calibration.rows import collect_rows
from quantkit.core.options import StaticOptions
from quantkit.data.dataset import Dataset
from quantkit.engine.build import Built, as_measured, build
from quantkit.engine.job import Job
from quantkit.engine.sensitive import sensitive_layers
from quantkit.judge.judge import Judge
from quantkit.passes.draft import Draft
from quantkit.pipeline.ranges import Ranges
from quantkit.plan.plan import Plan
from quantkit.results.models import Contest, Fitting
from quantkit.search.budget import spend_budget
from quantkit.search.effort import build_with_high_effort


def measure(job: Job, plan: Plan, ranges: Ranges, data: Dataset | None, generates: bool) -> tuple[Job, Draft]:
    """The job comes back changed if what was measured assigns some layers another precision."""
    statistics, rows, label = ranges.statistics or {}, {}, job.source.label
    if data is not None and plan.measured():
        statistics = collect(job.base, plan.measured(), data.samples, job.runtime, label)
    plan = as_measured(job, plan, statistics)
    if data is not None and data.real:
        sources = list(dict.fromkeys(layer.source for layer in plan.fitted_on_rows()))
        rows = collect_rows(job.base, sources, data.samples, job.runtime, label)
    draft = Draft(job.base, plan, statistics, ranges.method, rows)
    if generates and (sensitive := sensitive_layers(draft)):
        job = job.reassigned(sensitive)
        draft = replace(draft, planned=job.plan(statistics))
    return job, draft


def fit(
    job: Job, draft: Draft, data: Dataset | None, judge: Judge, fitting: Fitting, options: StaticOptions
) -> tuple[Built, Fitting]:
    """`data` is what the part may be fitted on again, layer by layer."""
    if data is not None:
        fitting = replace(fitting, samples=data.count, skipped_images=len(data.skipped))
    if not job.scheme.is_static:
        return build(job, draft, data), fitting
    effort, contests = options.get("effort", "default"), dict[ir.Model, Contest | None]()

    def planned(trial: Job) -> Draft:
        return draft if trial is job else replace(draft, planned=trial.plan(draft.statistics))

    def quick(trial: Job) -> Built:
        return build(trial, planned(trial))

    def thorough(trial: Job) -> Built:
        assert data is not None
        built, contests[built.model] = build_with_high_effort(trial, planned(trial), data, judge)
        return built

    works_harder = effort == "high" and data is not None
    if "max_float" in options:
        real = data if data and data.real else None
        built, budget = spend_budget(job, options["max_float"], quick, thorough if works_harder else None, real, judge)
    else:
        built, budget = thorough(job) if works_harder else quick(job), None
    steps = Counter(fitting.steps)
    steps.update(built.steps)
    return built, replace(
        fitting, effort=effort, steps=dict(steps), high_effort=contests.get(built.model), budget=budget
    )
