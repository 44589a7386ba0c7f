"""Measuring one part of a model on its samples, and building it with the effort that was asked for."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial, reduce
from pathlib import Path

from quantkit.calibration.collect import collect
from quantkit.calibration.rows import collect_rows
from quantkit.commands.ranges import Ranges
from quantkit.core.errors import UsageError
from quantkit.core.options import StaticOptions
from quantkit.data.dataset import Dataset, feeds
from quantkit.evaluate.evaluator import Evaluator
from quantkit.graph.trained import is_trained
from quantkit.quantize.build import Built, as_measured, build
from quantkit.quantize.draft import Draft
from quantkit.quantize.job import Job
from quantkit.quantize.plan.plan import Plan
from quantkit.report.models import Fitting
from quantkit.tuning.budget import spend_budget
from quantkit.tuning.effort import build_with_high_effort
from quantkit.tuning.fastest import search_fastest
from quantkit.tuning.mixed_bits import sensitive_layers
from quantkit.tuning.plan_file import read_plan
from quantkit.tuning.repair import repair
from quantkit.tuning.search import RANKING_SAMPLES, fitting_set
from quantkit.tuning.subject import Part, Subject
from quantkit.workloads.bundle import Bundle
from quantkit.workloads.generation.workload import assemble


def measure(job: Job, plan: Plan, ranges: Ranges, data: Dataset | None, generates: bool) -> tuple[Job, Draft]:
    """The job comes back changed if what was measured assigns some layers another precision."""
    statistics, label = ranges.statistics or {}, job.source.label
    # An encoder that has seen only noise is not smoothed on it.
    if data is not None and plan.measured() and (data.real or not generates or plan.integer_layers()):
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


def search(
    bundle: Bundle,
    drafts: Mapping[str, tuple[Job, Draft]],
    data: Mapping[str, Dataset],
    evaluator: Evaluator,
    fitting: Fitting,
    options: StaticOptions,
) -> tuple[dict[str, Job], dict[str, Built], Fitting]:
    """--search and --max-float, which judge all the parts together."""
    if bundle.chains:
        # A decoder's first two samples are a whole text and a step through its cache.
        samples = {name: each.samples[:RANKING_SAMPLES] for name, each in data.items()}
        real = None
    else:
        own = next(iter(data.values()), None)
        real, fitting = own if own and own.real else None, _with_samples(fitting, own)
        samples = dict.fromkeys(drafts, (real or evaluator.dataset).spread(RANKING_SAMPLES).samples)
    parts = {
        name: Part(job, draft, [feed for _, feed in feeds(samples[name])]) for name, (job, draft) in drafts.items()
    }
    subject = Subject(parts, partial(assemble, bundle), real, bool(bundle.chains))
    if "max_float" in options:
        works_harder = options.get("effort") == "high" and real is not None
        built, budget = spend_budget(subject, evaluator, options["max_float"], works_harder)
        jobs, fitting = subject.jobs({}), replace(fitting, budget=budget, effort="high" if works_harder else "default")
    else:
        best, seen = search_fastest(subject, evaluator)
        jobs, built = subject.jobs(best.step.choices), best.built
        fitting = replace(fitting, search=seen, rounding="fitted" if best.is_fitted else "default")
    return jobs, dict(built), reduce(_with_steps, built.values(), fitting)


def fit(
    part: str,
    job: Job,
    draft: Draft,
    data: Dataset | None,
    evaluator: Evaluator,
    fitting: Fitting,
    options: StaticOptions,
) -> tuple[Job, Built, Fitting]:
    """`data` is what the part may be fitted on again. The job comes back with the assignment that was built."""
    fitting = _with_samples(fitting, data)
    real, is_static = data if data and data.real else None, job.scheme.is_static
    works_harder = options.get("effort") == "high" and real is not None
    if "plan" in options:
        choices, rounding = read_plan(Path(options["plan"]), part, job)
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
        job, built, repaired = repair(job, draft, real, evaluator)
        fitting = replace(fitting, repair=repaired)
    else:
        built = build(job, draft, None if is_static else real)
        fitting = replace(fitting, rounding="default" if is_static or real is None else "all")
    if works_harder and real:
        built, contest = build_with_high_effort(job, draft, built, real, evaluator)
        fitting = replace(fitting, high_effort=contest, effort="high", rounding="high")
    return job, built, _with_steps(fitting, built)


def _with_samples(fitting: Fitting, data: Dataset | None) -> Fitting:
    return fitting if data is None else replace(fitting, samples=data.count, skipped_images=len(data.skipped))


def _with_steps(fitting: Fitting, built: Built) -> Fitting:
    steps = Counter(fitting.steps)
    steps.update(built.steps)
    return replace(fitting, steps=dict(steps))
