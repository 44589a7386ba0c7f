"""The options of a quantize command, resolved once with the graph and the target into every decision about method."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantkit.backend.context import ModelContext, open_context
from quantkit.backend.plan.assignment import suits_run_time_scales, with_run_time_scales
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.selection import Selection
from quantkit.calibration.file import Calibration
from quantkit.calibration.methods import RangeMethod
from quantkit.commands.idle_options import warn_of_idle_options
from quantkit.commands.inputs import (
    RANDOM_DATA_WARNING,
    find_calibration,
    method_of,
    open_calibration,
    runtime_of,
    static_shapes,
)
from quantkit.core.errors import UsageError
from quantkit.core.events import warn
from quantkit.data.config import DataConfig
from quantkit.data.dataset import Dataset
from quantkit.data.recording import is_recording
from quantkit.evaluate.config import EvaluationConfig
from quantkit.export.loaders import for_loader
from quantkit.export.output import writable_like
from quantkit.graph.load import ModelSource
from quantkit.graph.trained import is_trained
from quantkit.options.catalog import StaticOptions, StrPath, TaskName
from quantkit.options.declaration import picked
from quantkit.passes.prepare.fake_quantize import has_trained_scales
from quantkit.pipeline.ranges import Ranges, require_same_model
from quantkit.pipeline.state import TuningConfig
from quantkit.workloads.bundle import open_bundle
from quantkit.workloads.choose import brings_whole_feeds, choose_workload
from quantkit.workloads.samples import GivenSamples
from quantkit.workloads.workload import Workload

# Where less of a model's weights can be fitted, its samples are better spent on checking it.
_WORTH_FITTING = 0.1
# Each of these asks for calibrated ranges.
_CALIBRATED = ("calibration", "method", "percentile", "activation_type", "quant_format")


@dataclass(frozen=True)
class Destinations:
    model: Path | None = None
    page: Path | None = None
    plan: Path | None = None


@dataclass(frozen=True)
class Config:
    workload: Workload
    # Each part, with the precision that the flags and the rules assign to its layers.
    contexts: Mapping[str, ModelContext]
    selection: Selection
    tuning: TuningConfig
    outputs: Destinations
    dry_run: bool
    force: bool


def resolve(model: ModelSource, output: StrPath | None, scheme: Scheme, options: StaticOptions) -> Config:
    """The options of quantize-dynamic are read as the same keys. No dict of options goes further than this."""
    dry_run = options.get("dry_run", False)
    scheme = replace(
        scheme,
        limits_pairs="pair-limit" not in scheme.skip,
        allows_token_scales="token-scales" not in scheme.skip,
        smooths="smooth" not in scheme.skip,
        corrects_biases="bias-correction" not in scheme.skip,
    )
    outputs = Destinations() if dry_run else _outputs(model, output, options)
    evaluation = EvaluationConfig.of(options)
    _refuse_conflicts(options, evaluation)
    workload, checked_on = _workload(model, scheme, options, evaluation.task)
    ranges = _ranges(workload, scheme, options)
    _require_samples(workload, scheme, options, evaluation, ranges)
    selection = picked(Selection, options)
    contexts = _jobs(workload, scheme, selection, asks_for_ranges(options, scheme))
    plans = [context.plan() for context in contexts.values()]
    given = GivenSamples(None, None) if dry_run else _given_samples(workload, checked_on, ranges)
    is_calibrated = any(plan.quantized_inputs for plan in plans)
    if is_calibrated and not _is_real(given.data, ranges):
        warn(RANDOM_DATA_WARNING)
    is_chosen = "plan" in options or selection.include or any(is_trained(context.base) for context in contexts.values())
    tuning = picked(
        TuningConfig,
        options,
        ranges=ranges,
        given=given,
        evaluation=evaluation,
        fits=_fits(workload, scheme, plans, given, options),
        fuses="fuse" not in scheme.skip,
        repairs=is_calibrated and not is_chosen and "repair" not in scheme.skip,
        rescues=not is_chosen and "repair" not in scheme.skip,
        plan=Path(options["plan"]) if "plan" in options else None,
    )
    warn_of_idle_options(options, workload, contexts.values(), plans, tuning)
    return Config(workload, contexts, selection, tuning, outputs, dry_run, options.get("force", False))


def asks_for_ranges(options: StaticOptions, scheme: Scheme) -> bool:
    return any(key in options for key in _CALIBRATED) or bool(scheme.skip & {"token-scales", "range-search"})


def _outputs(model: ModelSource, output: StrPath | None, options: StaticOptions) -> Destinations:
    if "calibration" in options:
        # An output that is one of these is then refused as an input, which is the more telling cause.
        find_calibration(options["calibration"])
    page, plan = (Path(each) if each else None for each in (options.get("html"), options.get("save_plan")))
    return Destinations(writable_like(model, output, page, plan), page, plan)


def _refuse_conflicts(options: StaticOptions, evaluation: EvaluationConfig) -> None:
    sources = [key for key in ("data", "random", "reader") if key in options]
    if "calibration" in options and sources:
        raise UsageError(
            f"--calibration and --{sources[0]} both give the ranges. Pass one; samples to check on go in --eval-data."
        )
    if "eval_data" in options and "eval_reader" in options:
        raise UsageError("--eval-data and --eval-reader both give the samples to check on. Pass one of them.")
    if "plan" in options and (options.get("search") or "max_float" in options):
        raise UsageError(
            f"{'--search' if options.get('search') else '--max-float'} and --plan cannot be combined. "
            "--save-plan makes a plan, and --plan replays it."
        )
    if options.get("search") and not evaluation.gates:
        raise UsageError("--search looks for the fastest model that meets a gate. Add --min-sqnr or another gate.")
    if "max_float" in options and not evaluation.gates:
        raise UsageError("--max-float spends its allowance to meet a gate. Add --min-sqnr or another gate.")


def _workload(
    model: ModelSource, scheme: Scheme, options: StaticOptions, task: TaskName
) -> tuple[Workload, DataConfig]:
    """With the config of the samples to check on, which are prepared as the others are."""
    data, runtime = DataConfig.of(options), runtime_of(options)
    bundle = open_bundle(model, nested=is_recording(data.path))
    if "loader" in options:
        bundle = for_loader(bundle, options["loader"], scheme)
    checked_on = replace(
        data, data=options.get("eval_data"), reader=options.get("eval_reader"), random=None, limit=None
    )
    data, whole_data = brings_whole_feeds(bundle, data)
    checked_on, whole_checks = brings_whole_feeds(bundle, checked_on)
    # With no sample to go by, stored ranges are checked as they always can be: on generated inputs.
    has_only_ranges = "calibration" in options and not checked_on.is_real
    workload = choose_workload(bundle, runtime, data, task, whole_data or whole_checks or has_only_ranges, checked_on)
    if not scheme.target.static_shapes:
        return workload, checked_on
    if not workload.has_static_shapes:
        raise UsageError(
            f"The {scheme.target.name} target needs static shapes, and a decoder's grow. Use another target."
        )
    shapes = static_shapes(workload.entry, data.input_shape, scheme.target)
    workload.data = replace(data, input_shape=shapes)
    return workload, replace(checked_on, input_shape=shapes)


def _ranges(workload: Workload, scheme: Scheme, options: StaticOptions) -> Ranges:
    stored = open_calibration(options["calibration"]) if "calibration" in options else None
    method = method_of(options, stored)
    if "range-search" in scheme.skip and method.name == "auto":
        method = RangeMethod("minmax")
    if isinstance(stored, Calibration):
        require_same_model(stored, workload.bundle)
    elif stored and len(workload.bundle.parts) > 1:
        raise UsageError("A table names the tensors of one model. For a folder, pass a file from `quantkit calibrate`.")
    has_nothing = scheme.is_static and stored is None and not workload.data.is_given
    return Ranges(method, stored, has_nothing and has_trained_scales(workload.entry.model))


def _require_samples(
    workload: Workload, scheme: Scheme, options: StaticOptions, evaluation: EvaluationConfig, ranges: Ranges
) -> None:
    data = workload.data
    works_harder = options.get("effort") == "high"
    if works_harder and not (data.is_real or (workload.samples_itself and not ranges.stored)):
        raise UsageError(
            "--effort high reads real samples again. Pass --data or --reader, in place of --calibration or --random."
        )
    if workload.samples_itself:
        return
    if scheme.is_static and not (ranges.stored or ranges.only_trained or options.get("dry_run")):
        data.require_samples(", --calibration PATH")
    if evaluation.needs_real_samples and not (data.is_real or "eval_data" in options or "eval_reader" in options):
        raise UsageError("Gates and labels need real samples to measure on. Pass --eval-data PATH, or --data PATH.")


def _jobs(workload: Workload, scheme: Scheme, selection: Selection, wants_ranges: bool) -> dict[str, ModelContext]:
    shapes = workload.data.input_shape if scheme.target.static_shapes else None
    parts = workload.bundle.parts
    contexts = {
        name: open_context(source, scheme, selection, workload.runtime, shapes) for name, source in parts.items()
    }
    models = [context.base for context in contexts.values()]
    selection.verify(models, {name for source in parts.values() for name in source.node_names})
    # The one rule that chooses between calibrated and run-time scales. A model that was trained with some keeps them.
    is_open = scheme.is_static and scheme.target.scales_tokens and not wants_ranges and not any(map(is_trained, models))
    if is_open and suits_run_time_scales(models):
        return {
            name: replace(context, assignment=with_run_time_scales(context.base, context.assignment))
            for name, context in contexts.items()
        }
    return contexts


def _given_samples(workload: Workload, checked_on: DataConfig, ranges: Ranges) -> GivenSamples:
    data = workload.open_samples(workload.data)
    evaluation = workload.open_samples(checked_on, ranges.recipe) if checked_on.is_real else None
    return GivenSamples(data, evaluation, ranges.calibration.input_shapes if ranges.calibration else {})


def _is_real(data: Dataset | None, ranges: Ranges) -> bool:
    return data.real if data else ranges.calibration is None or ranges.calibration.real_data


def _fits(
    workload: Workload, scheme: Scheme, plans: Sequence[Plan], given: GivenSamples, options: StaticOptions
) -> bool:
    if "calibration" in options:
        return False
    if scheme.is_static or workload.samples_itself:
        return True
    data = given.data
    # A gate's only sample is needed for the gate.
    if data is None or not data.real or (len(data.samples) < 2 and not given.evaluation):
        return False
    fitted = sum(layer.weight.size for plan in plans for layer in plan.fitted_on_rows())
    weights = sum(layer.weight.size for plan in plans for layer in plan.layers.values() if layer.is_linear)
    return options.get("effort") == "high" or fitted > _WORTH_FITTING * weights
