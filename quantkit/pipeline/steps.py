"""The accuracy work, as one ordered list of steps. Options add steps, and none takes another's place.

Only the steps that edit the assignment decide a layer's precision, and none of them changes what a plan has pinned.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial

from quantkit.algorithms.fusion import fuse
from quantkit.algorithms.mixed_precision.mixed_bits import sensitive_layers
from quantkit.algorithms.mixed_precision.repair import repair
from quantkit.algorithms.mixed_precision.rescue import rescue
from quantkit.algorithms.mixed_precision.search import search
from quantkit.algorithms.reconstruction.choice import refit_as_planned, refit_if_better
from quantkit.algorithms.smoothquant.tokens import token_scale_choices
from quantkit.algorithms.steady_inputs import spare_steady_inputs
from quantkit.backend.context import ModelContext
from quantkit.backend.draft import Draft
from quantkit.calibration.collect import collect
from quantkit.calibration.rows import collect_rows, collect_synthetic_rows
from quantkit.core.events import note
from quantkit.core.modes import Mode
from quantkit.core.types import Feed
from quantkit.data.dataset import Dataset
from quantkit.graph.nodes import is_random
from quantkit.pipeline.build import as_measured
from quantkit.pipeline.plan_file import read_plan
from quantkit.pipeline.ranges import Ranges
from quantkit.pipeline.saturation import may_saturate, shows_saturation, with_seven_bits
from quantkit.pipeline.state import Part, State, TuningConfig
from quantkit.workloads.samples import draw_samples

TuningStep = Callable[[State], State]


def steps_for(config: TuningConfig) -> list[TuningStep]:
    chooses = config.plan is None
    searches = config.search or config.max_float is not None
    steps: list[tuple[TuningStep, bool]] = [
        (follow_plan, not chooses),
        (fuse, config.fuses),
        (draw, True),
        (spare_steady_inputs, True),
        (calibrate, True),
        (keep_sensitive_layers_wide, chooses),
        (choose_token_scales, True),
        (repair, config.repairs),
        (rescue, config.rescues and not searches),
        (refit_as_planned, not chooses),
        (refit_if_better, chooses and config.effort == "high"),
        (search, searches),
        (State.built, True),
    ]
    return [step for step, runs in steps if runs]


def tune(state: State) -> State:
    """Run the steps, and run them again with 7-bit weights if the result saturates this CPU's kernels."""
    tuned = _run_steps(state)
    if may_saturate(tuned) and shows_saturation(tuned := tuned.opened()):
        note("Some sums of 8-bit weights overflow on this CPU, so the model is built again with 7-bit weights.")
        del tuned
        return _run_steps(with_seven_bits(state))
    return tuned


def _run_steps(state: State) -> State:
    for step in steps_for(state.config):
        state = step(state)
    steps: Counter[str] = Counter(state.fitting.steps)
    for part in state.parts.values():
        steps.update(part.built.steps if part.built else {})
    return state.reporting(steps=dict(steps), repair=state.repair, rounding=state.rounding)


def follow_plan(state: State) -> State:
    assert state.config.plan is not None
    plans = {name: read_plan(state.config.plan, name, part.context) for name, part in state.parts.items()}
    rounding = next(rounding for _, rounding in plans.values())
    parts = {}
    for name, part in state.parts.items():
        context = part.context.reassigned(plans[name][0])
        parts[name] = Part(replace(context, assignment=replace(context.assignment, unplanned=part.context.assignment)))
    return replace(state, parts=parts, rounding=rounding)


def draw(state: State) -> State:
    config = state.config
    samples = draw_samples(state.workload, config.given, config.evaluation, config.fits, cache(state.open_float))
    return replace(state, drawn=samples)


def calibrate(state: State) -> State:
    parts = {name: replace(part, measured=_measured_part(state, name)) for name, part in state.parts.items()}
    state = replace(state, parts=parts)
    fitted = state.samples.fitting
    return state.reporting(samples=fitted.count, skipped_images=len(fitted.skipped)) if fitted else state


def _measured_part(state: State, part: str) -> Draft:
    context = state.parts[part].context
    data = state.samples.feeds.get(part)
    draft = measured(context, state.config.ranges, part, data, state.workload.stress_feeds(part))
    return draft if data is not None and data.real else _with_synthetic_rows(draft, state, part)


def measured(
    context: ModelContext, ranges: Ranges, part: str, data: Dataset | None, stress: Iterable[Feed] = ()
) -> Draft:
    plan, label = context.plan(), context.source.label
    statistics = ranges.statistics_for(part, context, plan)
    tensors = plan.measured()
    if context.assignment.unplanned:
        tensors += replace(context, assignment=context.assignment.unplanned).plan().measured()
    if statistics is None and data is not None and tensors:
        statistics = collect(context.base, tensors, data.samples, context.runtime, label)
    draft = Draft(context.base, as_measured(context, plan, statistics or {}), statistics or {}, ranges.method)
    if data is None or not data.real:
        return draft
    stress = list(stress) if _has_dynamic_layers(draft) else []
    rows_of = partial(collect_rows, context.base, data=data, stress=stress, runtime=context.runtime, label=label)
    planned = dict.fromkeys(layer.source for layer in draft.plan.fitted_on_rows())
    tokens = dict.fromkeys(layer.source for layer in draft.plan.layers.values() if layer.reads_tokens)
    return replace(draft, rows=rows_of(list(planned)), token_rows=cache(partial(rows_of, list(tokens))))


def _with_synthetic_rows(draft: Draft, state: State, part: str) -> Draft:
    context = state.parts[part].context
    layers = (layer for layer in draft.plan.fitted_on_rows() if draft.plan.mode(layer.node) is Mode.DYNAMIC)
    # The features of a table lean as its data does, which generated inputs cannot show.
    sources = list(dict.fromkeys(layer.source for layer in layers if layer.reads_tokens))
    if not sources or is_random(context.base):
        return draft
    feeds = (feed for trial in itertools.islice(state.workload.trials(part), 1) for feed in trial.feeds)
    return replace(
        draft,
        synthetic_rows=collect_synthetic_rows(context.base, sources, feeds, context.runtime, context.source.label),
    )


def _has_dynamic_layers(draft: Draft) -> bool:
    return any(draft.plan.mode(node) is Mode.DYNAMIC for node in draft.plan.layers)


def keep_sensitive_layers_wide(state: State) -> State:
    return state.reassigned({name: sensitive_layers(part.draft) for name, part in state.parts.items()})


def choose_token_scales(state: State) -> State:
    parts = {name: part.replanned() for name, part in state.parts.items()}
    choices = {name: token_scale_choices(part.draft) for name, part in parts.items()}
    return replace(state, parts=parts).reassigned(choices)
