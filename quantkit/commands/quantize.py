"""quantkit quantize-static and quantize-dynamic"""

from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from quantkit.commands.config import Config
from quantkit.commands.idle_options import warn_of_idle_task_options
from quantkit.commands.page import page_bytes
from quantkit.commands.plan_result import plan_result
from quantkit.commands.result import CommandResult
from quantkit.export.card import model_card
from quantkit.export.loaders import FolderLayout, layout_of
from quantkit.export.output import save_bundle, save_companions
from quantkit.export.provenance import stamp, written_form
from quantkit.graph.oldest_runtime import oldest_runtime
from quantkit.graph.save import saved_size
from quantkit.pipeline.build import as_measured
from quantkit.pipeline.plan_file import plan_bytes
from quantkit.pipeline.state import Part, State
from quantkit.pipeline.steps import follow_plan, tune
from quantkit.pipeline.verification import check_against_target, count_weight_bytes, examine
from quantkit.report.models import Fitting, Planned, Quantized
from quantkit.report.verdict import Sides


def quantize(config: Config) -> CommandResult:
    calibration = config.tuning.ranges.calibration
    parts = {name: Part(context) for name, context in config.contexts.items()}
    state = State(config.workload, config.tuning, parts, Fitting(calibration.samples if calibration else 0))
    if config.dry_run:
        return CommandResult(_dry_run(state))
    state = _stamped(tune(state), config)
    warn_of_idle_task_options(state.samples.evaluator)
    bundle, destinations = config.workload.bundle, config.outputs
    built = {name: part.built for name, part in state.parts.items() if part.built}
    models = {name: each.model for name, each in built.items()}
    verdict, comparison = examine(state, config.force)
    kernels = check_against_target(state)
    placements = [(state.parts[name].context, each.placements) for name, each in built.items()]
    planned = plan_result(placements, bundle.label, None if verdict.failures else destinations.model)
    oldest = oldest_runtime(models.values()) if state.scheme.target.has_fused_operators else None
    sizes = Sides(bundle.size, sum(map(saved_size, models.values())))
    result = Quantized(planned, state.fitting, sizes, kernels, verdict, oldest, count_weight_bytes(state))
    result = replace(result, batch_dependent=[name for each in built.values() for name in each.batch_dependent])
    companions = {}
    if destinations.page:
        samples = state.samples
        page = page_bytes(result, config.workload, models, samples.evaluator, comparison, samples.fitting)
        companions[destinations.page] = page
    if verdict.failures:
        save_companions(bundle, destinations.model, companions)
        return CommandResult(result, missed=f"{'; '.join(verdict.failures)}. Nothing was written. {verdict.remedy}.")
    if destinations.plan:
        contexts = {name: part.context for name, part in state.parts.items()}
        companions[destinations.plan] = plan_bytes(contexts, state.fitting.rounding)
    if destinations.model:
        size = save_bundle(bundle, models, destinations.model, _layout(state, models, result), companions)
        result = replace(result, bytes=Sides(bundle.size, size))
    else:
        save_companions(bundle, None, companions)
    return CommandResult(result, next(iter(models.values())) if len(models) == 1 else None)


def _layout(state: State, models: Mapping[str, ir.Model], result: Quantized) -> FolderLayout:
    bundle, loader = state.workload.bundle, state.config.loader
    if bundle.folder is None:
        return FolderLayout({})
    layout = layout_of(bundle, models, loader, 4 if state.scheme.weight_type == "int4" else 8)
    own = bundle.folder / "README.md"
    own_card = own.read_text("utf-8-sig", "surrogateescape") if own.is_file() else ""
    card = model_card(result, bundle.name, own_card, loader)
    return replace(layout, files={**layout.files, "README.md": card})


def _dry_run(state: State) -> Planned:
    parts = []
    for name, part in (follow_plan(state) if state.config.plan else state).parts.items():
        plan = part.context.plan()
        statistics = (
            state.config.ranges.statistics_for(name, part.context, plan) if state.config.ranges.stored else None
        )
        parts.append(
            (part.context, (plan if statistics is None else as_measured(part.context, plan, statistics)).by_name())
        )
    return plan_result(parts, state.workload.bundle.label, None, dry_run=True)


def _stamped(state: State, config: Config) -> State:
    ranges, fitted = config.tuning.ranges, state.samples.fitting
    built = [part.built for part in state.parts.values() if part.built]
    state = state.reporting(method=ranges.method_name if any(each.has_quantized_nodes for each in built) else None)
    recipe = ranges.recipe or (fitted.recipe if fitted else None)
    for part, each in zip(state.parts.values(), built, strict=True):
        form = written_form(part.context.scheme, each.placements.values())
        stamp(each.model, part.context, form, config.selection, recipe, state.fitting, ranges.method)
    return state
