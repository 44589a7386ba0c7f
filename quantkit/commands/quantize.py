"""This module carries out `quantkit quantize`, `quantize-static` and `quantize-dynamic`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from quantkit.backend.plan.selection import Selection
from quantkit.commands.config import Config
from quantkit.commands.idle_options import warn_of_idle_task_options
from quantkit.commands.page import page_bytes
from quantkit.commands.plan_result import plan_result
from quantkit.commands.result import CommandResult
from quantkit.core.events import note
from quantkit.export.card import model_card
from quantkit.export.float16_cache import narrow_cache
from quantkit.export.loaders import FolderLayout, layout_of
from quantkit.export.output import save_bundle, save_companions
from quantkit.export.provenance import stamp, written_form
from quantkit.graph.oldest_runtime import oldest_runtime
from quantkit.graph.save import saved_size
from quantkit.pipeline.build import Built
from quantkit.pipeline.calibration import plan_after_calibration
from quantkit.pipeline.coverage import check_against_target, count_weight_bytes
from quantkit.pipeline.plan_file import FollowChosenPlan, FollowPlan, plan_bytes
from quantkit.pipeline.run import run_after_calibration, run_pipeline
from quantkit.pipeline.state import State
from quantkit.pipeline.verification import examine
from quantkit.report.models import Fitting, Planned, Quantized
from quantkit.report.verdict import Sides, Verdict
from quantkit.search.engine import search


def quantize(config: Config) -> CommandResult:
    """Run the pipeline, check its result, and write that unless a check has failed."""
    if config.dry_run:
        return CommandResult(_dry_run(config.initial))
    asked = config.initial.config
    state = run_pipeline(config.initial, search if asked.searches or asked.chooses_scheme else run_after_calibration)
    bundle = state.workload.bundle
    destinations = config.outputs
    built = {name: part.built for name, part in state.parts.items() if part.built}
    models = {name: part.model for name, part in built.items()}
    if asked.loader:
        for model in models.values():
            narrow_cache(model)
    has_quantized_nodes = any(part.has_quantized_nodes for part in built.values())
    fitting = replace(state.report(), method=state.config.ranges.method_name if has_quantized_nodes else None)
    _record_provenance(state, built, config.selection, fitting)
    warn_of_idle_task_options(state.samples.evaluator)
    verdict, comparison = examine(state, config.force)
    result = _summary(state, built, fitting, verdict, None if verdict.failures else destinations.model)

    companions = {}
    if destinations.page:
        samples = state.samples
        page = page_bytes(result, state.workload, models, samples.evaluator, comparison, samples.fitting)
        companions[destinations.page] = page
    if verdict.failures:
        save_companions(bundle, destinations.model, companions)
        return CommandResult(result, missed=f"{'; '.join(verdict.failures)}. Nothing was written. {verdict.remedy}.")
    if destinations.plan:
        contexts = {name: part.context for name, part in state.parts.items()}
        companions[destinations.plan] = plan_bytes(contexts, state.rounding)
    if destinations.model:
        sizes = save_bundle(bundle, models, destinations.model, _layout(state, models, result), companions)
        result = _with_written_sizes(result, sizes)
    else:
        save_companions(bundle, None, companions)
    only_model = next(iter(models.values())) if len(models) == 1 else None
    return CommandResult(result, only_model)


def _summary(
    state: State, built: Mapping[str, Built], fitting: Fitting, verdict: Verdict, output: Path | None
) -> Quantized:
    """Check the built parts against their target, and gather all that the summary says of them."""
    bundle = state.workload.bundle
    kernels = check_against_target(state)
    models = []
    placements = []
    batch_dependent: list[str] = []
    for name, part in built.items():
        models.append(part.model)
        placements.append((state.parts[name].context, part.placements))
        batch_dependent.extend(part.batch_dependent)
    planned = plan_result(placements, bundle.label, output)
    # The table of releases has not been tried with float16 kernels.
    knows_oldest = state.scheme.target.has_fused_operators and not state.scheme.in_float16
    oldest = oldest_runtime(models) if knows_oldest else None
    sizes = Sides(bundle.size, sum(map(saved_size, models)))
    weight_bytes = count_weight_bytes(state)
    in_float32 = _float32_nodes(state, built) if any(scheme.in_float16 for scheme in state.schemes) else None
    return Quantized(planned, fitting, sizes, kernels, verdict, oldest, weight_bytes, batch_dependent, in_float32)


def _with_written_sizes(result: Quantized, sizes: Mapping[str, int]) -> Quantized:
    """Put the bytes that each part took on disk in place of the estimates."""
    rows = [replace(row, bytes=Sides(row.bytes.float, sizes[row.name])) for row in result.verdict.parts]
    total = Sides(result.bytes.float, sum(sizes.values()))
    return replace(result, bytes=total, verdict=replace(result.verdict, parts=rows))


def _float32_nodes(state: State, built: Mapping[str, Built]) -> dict[str, list[str]]:
    """Name the nodes of a float16 model that stay in float32, under each reason."""
    groups: dict[str, list[str]] = {}
    for part in built.values():
        for name, reason in part.in_float32.items():
            groups.setdefault(reason.text(state.scheme.target.name), []).append(name)
    return groups


def _layout(state: State, models: Mapping[str, ir.Model], result: Quantized) -> FolderLayout:
    """Return where the parts go in an output folder, with the loader's files and the model card."""
    bundle = state.workload.bundle
    loader = state.config.loader
    if bundle.folder is None:
        return FolderLayout({})
    layout = layout_of(bundle, models, loader, state.schemes)
    readme = bundle.folder / "README.md"
    original_card = readme.read_text("utf-8-sig", "surrogateescape") if readme.is_file() else ""
    card = model_card(result, bundle.name, original_card, loader, is_on_hub=bundle.from_hub is not None)
    return replace(layout, files={**layout.files, "README.md": card})


def _dry_run(state: State) -> Planned:
    """Return how each node would be quantized, as far as that is known without reading a sample."""
    if state.config.plan:
        state = FollowPlan().apply(state)
        if state.config.chooses_scheme:
            state = FollowChosenPlan().apply(state)
    elif len(state.forms) > 1:
        note("This is the first of the schemes that `quantize` would measure.")
    ranges = state.config.ranges
    placements = []
    for name, part in state.parts.items():
        plan = part.context.plan()
        statistics = ranges.statistics_for(name, part.context, plan) if ranges.stored else None
        if statistics is not None:
            plan = plan_after_calibration(part.context, plan, statistics)
        placements.append((part.context, plan.by_name()))
    return plan_result(placements, state.workload.bundle.label, None, dry_run=True)


def _record_provenance(state: State, built: Mapping[str, Built], selection: Selection, fitting: Fitting) -> None:
    """Write the options and the preprocessing of this run into each model's metadata."""
    ranges = state.config.ranges
    fitted_on = state.samples.fitting
    preprocessing = ranges.preprocessing or (fitted_on.preprocessing if fitted_on else None)
    for name, part in built.items():
        context = state.parts[name].context
        form = written_form(context.scheme, part.placements.values())
        stamp(part.model, context, form, selection, preprocessing, fitting, ranges.method, state.config.skip)
