"""The options of a quantize command are resolved here, once, with the graph and the target."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantkit.backend.context import ModelContext, open_context
from quantkit.backend.plan.assignment import suits_run_time_scales, with_run_time_scales
from quantkit.backend.plan.plan import Plan, is_worth_fitting
from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.selection import Selection
from quantkit.backend.plan.targets import TARGETS, Target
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
from quantkit.commands.scale_choice import note_choice_of_scales
from quantkit.commands.schemes import CALIBRATED_OPTIONS, schemes_to_try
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
from quantkit.options.catalog import AutoOptions, StaticOptions, StrPath, TaskName
from quantkit.options.declaration import picked
from quantkit.options.kinds import size_in_bytes
from quantkit.passes.prepare.fake_quantize import has_trained_scales
from quantkit.pipeline.algorithms import scheme_without
from quantkit.pipeline.config import PipelineConfig
from quantkit.pipeline.ranges import Ranges, require_same_model, with_tensors_by_path
from quantkit.pipeline.run import initial_state
from quantkit.pipeline.state import State
from quantkit.workloads.bundle import open_bundle
from quantkit.workloads.choose import brings_whole_feeds, choose_workload
from quantkit.workloads.samples import GivenSamples
from quantkit.workloads.workload import Workload


@dataclass(frozen=True)
class Destinations:
    """The destinations are the paths that a run writes to."""

    model: Path | None = None
    page: Path | None = None
    plan: Path | None = None


@dataclass(frozen=True)
class Config:
    """The config holds all that a quantize command needs, so that no dict of options goes any further."""

    # In this state, each layer has the precision that the flags and the rules assign to it.
    initial: State
    selection: Selection
    outputs: Destinations
    dry_run: bool
    force: bool


def resolve(model: ModelSource, output: StrPath | None, named: Scheme | None, options: AutoOptions) -> Config:
    """Check the options against each other and the model. With no scheme named, the run chooses among several."""
    dry_run = options.get("dry_run", False)
    skip = frozenset(options.get("skip", ()))
    outputs = Destinations() if dry_run else _outputs(model, output, options)
    evaluation = EvaluationConfig.of(options)
    _refuse_conflicts(options, evaluation)
    workload, checked_on = _workload(model, TARGETS[options.get("target", "cpu")], options, evaluation.task)
    schemes = [named] if named else schemes_to_try(options, workload)
    scheme, *others = (scheme_without(scheme, skip) for scheme in schemes)
    ranges = _ranges(workload, scheme, options)
    _require_samples(workload, scheme, options, evaluation, ranges)
    selection = picked(Selection, options)
    contexts = _open_contexts(workload, scheme, selection, _asks_for_ranges(options, scheme))
    if named is None:
        contexts = {name: context.with_alternatives(others, selection) for name, context in contexts.items()}
    plans = [context.plan() for context in contexts.values()]
    given = GivenSamples(None, None) if dry_run else _given_samples(workload, checked_on, ranges)
    if any(plan.quantized_inputs for plan in plans) and not _has_real_data(given.data, ranges):
        warn(RANDOM_DATA_WARNING)
    has_trained_part = any(is_trained(context.base) for context in contexts.values())
    pipeline_config = picked(
        PipelineConfig,
        options,
        ranges=ranges,
        given=given,
        evaluation=evaluation,
        fits=_fits_on_samples(workload, scheme, plans, given, options),
        has_fixed_precisions="plan" in options or bool(selection.include) or has_trained_part,
        skip=skip,
        plan=Path(options["plan"]) if "plan" in options else None,
        chooses_scheme=named is None,
        max_bytes=size_in_bytes(options["max_size"], workload.bundle.size) if "max_size" in options else None,
    )
    initial = initial_state(workload, contexts, pipeline_config)
    warn_of_idle_options(options, initial)
    if len(schemes) == 1:
        note_choice_of_scales(initial, [key for key in CALIBRATED_OPTIONS if key in options])
    return Config(initial, selection, outputs, dry_run, options.get("force", False))


def _asks_for_ranges(options: StaticOptions, scheme: Scheme) -> bool:
    """Return whether any option makes sense only with calibrated ranges."""
    if any(key in options for key in CALIBRATED_OPTIONS):
        return True
    return not scheme.allows_token_scales or not scheme.searches_ranges


def _outputs(model: ModelSource, output: StrPath | None, options: StaticOptions) -> Destinations:
    """Return the paths to write to, and refuse any that cannot or must not be written."""
    if "calibration" in options:
        # An output that is one of these is then refused as an input, which is the more useful cause to name.
        find_calibration(options["calibration"])
    page = Path(options["html"]) if options.get("html") else None
    plan = Path(options["save_plan"]) if options.get("save_plan") else None
    return Destinations(writable_like(model, output, page, plan), page, plan)


def _refuse_conflicts(options: StaticOptions, evaluation: EvaluationConfig) -> None:
    sources = [key for key in ("data", "random", "reader") if key in options]
    if "calibration" in options and sources:
        raise UsageError(
            f"--calibration and --{sources[0]} both give the ranges. Pass one; samples to check on go in --eval-data."
        )
    if "eval_data" in options and "eval_reader" in options:
        raise UsageError("--eval-data and --eval-reader both give the samples to check on. Pass one of them.")
    if options.get("loader") == "genai" and "fuse" in options.get("skip", ()):
        raise UsageError("--loader genai needs fused attention. Leave --skip fuse out.")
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
    model: ModelSource, target: Target, options: StaticOptions, task: TaskName
) -> tuple[Workload, DataConfig]:
    """Open the model. Also return the config of the samples to check on, which are prepared as the others are."""
    data = DataConfig.of(options)
    runtime = runtime_of(options)
    bundle = open_bundle(model, nested=is_recording(data.path))
    if "loader" in options:
        bundle = for_loader(bundle, options["loader"], target)
    checked_on = replace(
        data, data=options.get("eval_data"), reader=options.get("eval_reader"), random=None, limit=None
    )
    data, whole_data = brings_whole_feeds(bundle, data)
    checked_on, whole_checks = brings_whole_feeds(bundle, checked_on)
    # With no sample to go by, stored ranges are checked as they always can be: on generated inputs.
    has_only_ranges = "calibration" in options and not checked_on.is_real
    has_whole_feeds = whole_data or whole_checks or has_only_ranges
    workload = choose_workload(bundle, runtime, data, task, has_whole_feeds, checked_on, has_only_ranges)
    if not target.static_shapes:
        return workload, checked_on
    if not workload.has_static_shapes:
        raise UsageError(f"The {target.name} target needs static shapes, and a decoder's grow. Use another target.")
    shapes = static_shapes(workload.entry, data.input_shape, target)
    workload.data = replace(data, input_shape=shapes)
    return workload, replace(checked_on, input_shape=shapes)


def _ranges(workload: Workload, scheme: Scheme, options: StaticOptions) -> Ranges:
    """Decide where the ranges come from, and refuse stored ones that do not belong to this model."""
    stored = open_calibration(options["calibration"]) if "calibration" in options else None
    method = method_of(options, stored)
    if not scheme.searches_ranges and method.name == "auto":
        method = RangeMethod("minmax")
    if isinstance(stored, Calibration):
        require_same_model(stored, workload.bundle)
        stored = with_tensors_by_path(stored, workload.bundle)
    elif stored and len(workload.bundle.parts) > 1:
        raise UsageError("A table names the tensors of one model. For a folder, pass a file from `quantkit calibrate`.")
    lacks_ranges = scheme.is_static and stored is None and not workload.data.is_given
    return Ranges(method, stored, lacks_ranges and has_trained_scales(workload.entry.model))


def _require_samples(
    workload: Workload, scheme: Scheme, options: StaticOptions, evaluation: EvaluationConfig, ranges: Ranges
) -> None:
    """Refuse a run whose options need samples that were not given."""
    # A run on stored ranges generates no samples to fit on.
    can_refit = workload.data.is_real if ranges.stored else workload.has_real_samples
    if options.get("effort") == "high" and not can_refit:
        raise UsageError(
            "--effort high reads real samples again. Pass --data or --reader, in place of --calibration or --random."
        )
    if scheme.is_static and not (ranges.stored or ranges.only_trained or options.get("dry_run")):
        workload.require_samples(", --calibration PATH")
    has_evaluation_data = "eval_data" in options or "eval_reader" in options
    if evaluation.needs_real_samples and not (workload.has_real_samples or has_evaluation_data):
        raise UsageError("Gates and labels need real samples to measure on. Pass --eval-data PATH, or --data PATH.")


def _open_contexts(
    workload: Workload, scheme: Scheme, selection: Selection, wants_ranges: bool
) -> dict[str, ModelContext]:
    """Prepare each part, and assign a precision to each of its layers."""
    shapes = workload.data.input_shape if scheme.target.static_shapes else None
    contexts = {}
    node_names: set[str] = set()
    for name, source in workload.bundle.parts.items():
        contexts[name] = open_context(source, scheme, selection, workload.runtime, shapes)
        node_names.update(source.node_names)
    models = [context.base for context in contexts.values()]
    selection.verify(models, node_names)
    # This one rule chooses between calibrated and run-time scales. A model that was trained with scales keeps them.
    may_choose = scheme.is_static and scheme.target.scales_tokens and not wants_ranges
    if not may_choose or any(map(is_trained, models)) or not suits_run_time_scales(models):
        return contexts
    return {
        name: replace(context, assignment=with_run_time_scales(context.base, context.assignment))
        for name, context in contexts.items()
    }


def _given_samples(workload: Workload, checked_on: DataConfig, ranges: Ranges) -> GivenSamples:
    data = workload.open_samples(workload.data)
    evaluation = workload.open_samples(checked_on, ranges.preprocessing) if checked_on.is_real else None
    return GivenSamples(data, evaluation, ranges.calibration.input_shapes if ranges.calibration else {})


def _has_real_data(data: Dataset | None, ranges: Ranges) -> bool:
    """Return False if the ranges come from random samples, of this run or of a stored calibration."""
    if data:
        return data.real
    return ranges.calibration is None or ranges.calibration.real_data


def _fits_on_samples(
    workload: Workload, scheme: Scheme, plans: Sequence[Plan], given: GivenSamples, options: StaticOptions
) -> bool:
    """Return whether the samples are used to fit the model, and not only to check it."""
    if "calibration" in options:
        return False
    if scheme.is_static or workload.is_always_fitted:
        return True
    data = given.data
    if data is None or not data.real:
        return False
    # A single sample is needed for the check.
    if len(data.samples) < 2 and not given.evaluation:
        return False
    if options.get("effort") == "high" or scheme.in_float16:
        return True
    return is_worth_fitting(plans)
