"""Options that cannot act on a run are named in a warning. None is accepted and then ignored."""

from collections.abc import Collection, Iterator, Sequence

from quantkit.algorithms.fusion import can_fuse
from quantkit.algorithms.standardisation import has_unlike_features
from quantkit.backend.context import ModelContext
from quantkit.backend.plan.plan import Plan
from quantkit.core.modes import Mode
from quantkit.data.config import SampleKind
from quantkit.data.dataset import Dataset
from quantkit.evaluate.evaluator import Evaluator
from quantkit.options.catalog import EvaluationOptions, StaticOptions, Step
from quantkit.options.declaration import declared, warn_of_no_effect
from quantkit.passes.fusion.fuse import with_fixed_sizes
from quantkit.pipeline.state import TuningConfig
from quantkit.workloads.workload import Workload

# What a dry run, which reads no sample and writes nothing, has no use for.
_NOT_FOR_A_DRY_RUN = (
    *declared(EvaluationOptions).keys() - {"input_shape", "task"},
    *("eval_data", "eval_reader", "effort", "search", "max_float", "save_plan", "html", "force"),
)


def warn_of_idle_options(
    options: StaticOptions,
    workload: Workload,
    contexts: Collection[ModelContext],
    plans: Sequence[Plan],
    tuning: TuningConfig,
) -> None:
    if options.get("dry_run"):
        idle = [key for key, value in options.items() if key in _NOT_FOR_A_DRY_RUN and value is not False]
        warn_of_no_effect(idle, "--dry-run reads no samples and writes nothing")
        return
    data, given = workload.data, tuning.given
    datasets = [each for each in (given.data, given.evaluation) if each]
    warn_of_idle_data_options(workload, datasets, has_labels=bool(tuning.evaluation.labels))
    holds_out = tuning.fits and ((tuning.evaluation.gates and not given.evaluation) or tuning.effort == "high")
    makes_samples = not data.is_real and (workload.samples_itself or not given.evaluation)
    if "seed" in options and not (data.limit or data.random or holds_out or makes_samples):
        warn_of_no_effect(["seed"], "no samples are drawn, generated or held out")
    if "random" in options and not (plans[0].scheme.is_static or workload.samples_itself):
        warn_of_no_effect(["random"], "run-time scales need no ranges, and random samples cannot guide the rounding")
    if not any(each.real for each in datasets) and not workload.samples_itself:
        idle = [
            key
            for key in ("task", "postprocess", "metric", "class_names")
            if options.get(key, "auto") not in ("auto", "none")
        ]
        warn_of_no_effect(idle, "there are no real samples to judge on")
    if not tuning.fuses and not any(
        can_fuse(context) or with_fixed_sizes(context.base) is not context.base for context in contexts
    ):
        warn_of_no_effect(["skip fuse"], "this run would fuse no attention, and fold no shape arithmetic")
    has_rows = workload.samples_itself or (tuning.fits and data.is_real)
    for step, why in _idle_steps(plans, tuning, has_rows, generates_text=workload.samples_itself):
        if step in plans[0].scheme.skip:
            warn_of_no_effect([f"skip {step}"], why)


def warn_of_idle_data_options(workload: Workload, datasets: Sequence[Dataset], has_labels: bool = False) -> None:
    data, kinds = workload.data, {each.kind for each in datasets}
    if SampleKind.IMAGES not in kinds:
        warn_of_no_effect(data.images.given(), "only images are prepared, and the samples are none")
    if SampleKind.TEXTS not in kinds:
        given = {
            "tokenizer": data.tokenizer and not workload.samples_itself,
            "text_column": data.text_column,
            "label_column": data.label_column and not has_labels,
        }
        warn_of_no_effect([key for key, value in given.items() if value], "the samples are no texts")
    if data.limit and not (data.is_given or workload.samples_itself):
        warn_of_no_effect(["limit"], "it limits --data, --reader and --random, and none was given")


def warn_of_idle_task_options(evaluator: Evaluator) -> None:
    if evaluator.config.vocabulary and (evaluator.task is None or evaluator.task.name != "ctc"):
        warn_of_no_effect(["vocabulary"], "the task is not ctc")
    has_classes = evaluator.task is not None and evaluator.task.name in ("classify", "tag", "detect")
    if evaluator.config.class_names and evaluator.dataset.real and not has_classes:
        warn_of_no_effect(["class_names"], "the task is not classify, tag or detect")


def _idle_steps(
    plans: Sequence[Plan], tuning: TuningConfig, has_rows: bool, generates_text: bool
) -> Iterator[tuple[Step, str]]:
    """The steps that would not have run in any case, each with the cause."""
    scheme = plans[0].scheme
    modes = {plan.mode(node) for plan in plans for node in plan.layers}
    fits_rows = has_rows and any(plan.fitted_on_rows() for plan in plans)
    if Mode.INTEGER not in modes:
        steps: list[Step] = ["equalize", "range-search", "bias-correction"]
        if tuning.effort == "high":
            steps.remove("bias-correction")
        # Any other result that is close to noise is rescued, whatever its mode.
        if generates_text:
            steps.append("repair")
        if "smooth" in scheme.skip and not fits_rows and not any(map(has_unlike_features, plans)):
            steps.append("smooth")
        yield from ((step, "no layer has calibrated ranges") for step in steps)
    elif tuning.ranges.method.name not in ("auto", "minmax"):
        yield "range-search", "--method chooses the ranges"
    if scheme.target.weight_limit != "pairs" or scheme.reduce_range or scheme.weight_type != "int8":
        yield "pair-limit", "these weights are not limited in pairs"
    if not any(layer.reads_tokens for plan in plans for layer in plan.layers.values()):
        yield "token-scales", "no layer reads tokens"
    elif not (scheme.target.scales_tokens or scheme.kind == "dynamic") or scheme.kind == "weight-only":
        yield "token-scales", "these kernels get no scale for each token"
    if scheme.kind == "weight-only" and not fits_rows:
        yield "rounding", "block-wise weights are rounded with care only on real samples"
