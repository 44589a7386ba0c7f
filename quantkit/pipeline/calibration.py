"""Two steps draw the samples, and then run the float parts on them to collect statistics."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial

import onnx_ir as ir

from quantkit.backend.context import ModelContext, obstacles
from quantkit.backend.draft import Draft
from quantkit.backend.plan.plan import Plan, is_worth_fitting
from quantkit.backend.plan.precision import Reason
from quantkit.calibration.collect import collect
from quantkit.calibration.rows import collect_rows, collect_synthetic_rows
from quantkit.calibration.statistics import Statistics
from quantkit.calibration.watchers import FeedWatcher, SamplingWatcher, Watcher
from quantkit.core.events import warn
from quantkit.core.modes import Mode
from quantkit.core.types import Feed
from quantkit.data.dataset import Dataset
from quantkit.graph.nodes import is_random, name_of
from quantkit.numerics.tokens import RowSource
from quantkit.pipeline.protocol import RunAlgorithm
from quantkit.pipeline.ranges import Ranges
from quantkit.pipeline.state import State
from quantkit.report.figures import counted
from quantkit.workloads.samples import draw_samples, samples_to_fit


class DrawSamples(RunAlgorithm):
    """This step decides which samples fit the model and which check it."""

    name = "draw-samples"

    def apply(self, state: State) -> State:
        config = state.config
        watchers = _watchers(state)
        open_part = cache(lambda name: watchers.get(name) or state.open_float(name))
        samples = draw_samples(
            state.workload,
            config.given,
            config.evaluation,
            config.fits,
            open_part,
            always_holds_out=config.chooses_scheme,
            # 4-bit weights are fitted closely to their samples. In 8 bits, variety gained SmolLM2 little on chat and
            # code, and cost it 7% on prose.
            varied=any(scheme.weight_type == "int4" for scheme in state.schemes),
        )
        rows = {}
        for name, watcher in watchers.items():
            stress = _stress_for(state.parts[name].context.plan(), state.workload.stress_feeds(name))
            rows[name] = watcher.rows_for(samples.feeds[name], stress)
        return replace(state, drawn=replace(samples, rows=rows))


def _watchers(state: State) -> dict[str, Watcher]:
    """Return a watcher for the part, if any, that drawing the samples runs on all that it will be calibrated on."""
    workload = state.workload
    config = state.config
    given = samples_to_fit(workload, config.given, config.evaluation, config.fits, config.chooses_scheme)
    name = workload.completing_part() if given else workload.sampling_part()
    if name is None or not config.fits:
        return {}
    context = state.parts[name].context
    tensors = _fitted_inputs(context.plan())
    if not tensors or is_random(context.base):
        return {}
    label = context.source.label
    if given:
        return {name: FeedWatcher(context.base, tensors, len(given.samples), context.runtime, label)}
    return {name: SamplingWatcher(context.base, tensors, context.runtime, label)}


def _fitted_inputs(plan: Plan) -> list[ir.Value]:
    """Return the inputs of the layers that are fitted on rows, each once."""
    return list(dict.fromkeys(layer.source for layer in plan.fitted_on_rows()))


def _stress_for(plan: Plan, stress_feeds: Iterable[Feed]) -> list[Feed]:
    """Return the stress feeds if the plan has dynamic layers, since only those can use a fixed range."""
    has_dynamic_layers = any(plan.mode(node) is Mode.DYNAMIC for node in plan.layers)
    return list(stress_feeds) if has_dynamic_layers else []


class Calibrate(RunAlgorithm):
    """This step gives each part a draft, which holds its plan, its statistics and rows of its layers' inputs."""

    name = "calibrate"
    label = "Measuring the float model"

    def apply(self, state: State) -> State:
        parts = {}
        for name, part in state.parts.items():
            data = state.samples.feeds.get(name)
            stress = state.workload.stress_feeds(name)
            watched = state.samples.rows.get(name)
            draft = calibrated_draft(part.context, state.config.ranges, name, data, stress, watched)
            if data is None or not data.real:
                draft = _with_synthetic_rows(draft, state, name)
            parts[name] = replace(part, measured=draft)
        state = replace(state, parts=parts)
        fitted_on = state.samples.fitting
        if not fitted_on:
            return state
        return state.reporting(samples=fitted_on.count, skipped_images=len(fitted_on.skipped))


def calibrated_draft(
    context: ModelContext,
    ranges: Ranges,
    part: str,
    data: Dataset | None,
    stress_feeds: Iterable[Feed] = (),
    watched_rows: Mapping[str, RowSource] | None = None,
) -> Draft:
    """Return one part's draft, with stored statistics if there are any, and otherwise with those of the data.

    `watched_rows` are the rows on that data which are known already.
    """
    plan = context.plan()
    label = context.source.label
    statistics = ranges.statistics_for(part, context, plan)
    tensors = plan.measured()
    if context.assignment.unplanned:
        # A replayed plan measures the same tensors as the run that saved it.
        tensors += replace(context, assignment=context.assignment.unplanned).plan().measured()
    if statistics is None and data is not None and tensors:
        statistics = collect(context.base, tensors, data.samples, context.runtime, label)
    statistics = statistics or {}
    draft = Draft(context.base, plan_after_calibration(context, plan, statistics), statistics, ranges.method)
    if data is None or not data.real:
        return draft

    stress = _stress_for(draft.plan, stress_feeds)
    rows_of = partial(collect_rows, context.base, data=data, stress=stress, runtime=context.runtime, label=label)
    fitted_inputs = _fitted_inputs(draft.plan)
    if watched_rows and watched_rows.keys() == set(map(name_of, fitted_inputs)):
        rows = watched_rows
    else:
        rows = rows_of(fitted_inputs)
    more_rows = cache(lambda: rows_of(_inputs_fitted_later(context, draft.plan)))
    return replace(draft, rows=rows, more_rows=more_rows)


def _inputs_fitted_later(context: ModelContext, plan: Plan) -> list[ir.Value]:
    """Return the inputs of the layers that a fallback, or one of the part's other schemes, would fit on rows."""
    layers = [layer for layer in plan.layers.values() if layer.reads_tokens]
    for form in context.alternatives:
        other_plan = context.switched_to(form).plan()
        if is_worth_fitting([other_plan]):
            layers += other_plan.fitted_on_rows()
    return list(dict.fromkeys(layer.source for layer in layers))


def plan_after_calibration(context: ModelContext, plan: Plan, statistics: Statistics) -> Plan:
    """Return the plan, or make it again if a tensor that it quantizes was never seen or has no finite range."""
    obstacle = obstacles(statistics)
    if not any(obstacle(value) for value in plan.measured()):
        return plan
    revised = context.plan(statistics)
    unbounded = [node for node in revised.layers if revised.placements[node].reason is Reason.UNBOUNDED]
    if unbounded:
        warn(
            "The model itself computes non-finite or enormous values around "
            f"{counted(len(unbounded), 'weighted node')}, such as {unbounded[0].name!r}, so they compute in float."
        )
    return revised


def _with_synthetic_rows(draft: Draft, state: State, part: str) -> Draft:
    """Add rows from synthetic inputs, which show whether a dynamic layer's input is mostly positive or negative."""
    context = state.parts[part].context
    # Only tokens are looked at, since the signs of a table's features depend on data that is not at hand.
    inputs = dict.fromkeys(
        layer.source
        for layer in draft.plan.fitted_on_rows()
        if draft.plan.mode(layer.node) is Mode.DYNAMIC and layer.reads_tokens
    )
    if not inputs or is_random(context.base):
        return draft
    first_trial = itertools.islice(state.workload.trials(part), 1)
    feeds = itertools.chain.from_iterable(trial.feeds for trial in first_trial)
    rows = collect_synthetic_rows(context.base, list(inputs), feeds, context.runtime, context.source.label)
    return replace(draft, synthetic_rows=rows)
