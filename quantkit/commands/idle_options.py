"""Options that cannot act on a run are named in a warning. None is accepted and then ignored."""

from collections.abc import Sequence

from quantkit.data.config import SampleKind
from quantkit.data.dataset import Dataset
from quantkit.evaluate.evaluator import Evaluator
from quantkit.options.catalog import EvaluationOptions, StaticOptions
from quantkit.options.declaration import declared, warn_of_no_effect
from quantkit.pipeline.algorithms import why_none_acts
from quantkit.pipeline.config import PipelineConfig
from quantkit.pipeline.state import State
from quantkit.workloads.workload import Workload

_FOR_JUDGING = ("task", "postprocess", "metric", "class_names")
# A dry run reads no sample and writes nothing, so it has no use for these.
_NOT_FOR_A_DRY_RUN = (
    *declared(EvaluationOptions).keys() - {"input_shape", "task"},
    *("eval_data", "eval_reader", "effort", "search", "max_float", "save_plan", "html", "force"),
    *("min_speedup", "max_size"),
)


def warn_of_idle_options(options: StaticOptions, state: State) -> None:
    """Warn of each option of a quantize command that cannot act on the run that starts from this state."""
    if options.get("dry_run"):
        idle = [key for key, value in options.items() if key in _NOT_FOR_A_DRY_RUN and value is not False]
        warn_of_no_effect(idle, "--dry-run reads no samples and writes nothing")
        return
    workload = state.workload
    config = state.config
    datasets = [dataset for dataset in (config.given.data, config.given.evaluation) if dataset]
    warn_of_idle_data_options(workload, datasets, has_labels=bool(config.evaluation.labels))
    if "seed" in options and not _uses_seed(workload, config):
        warn_of_no_effect(["seed"], "no samples are drawn, generated or held out")
    if "random" in options and not (state.scheme.is_static or state.scheme.in_float16 or workload.is_always_fitted):
        warn_of_no_effect(["random"], "run-time scales need no ranges, and random samples cannot guide the rounding")
    if not (workload.has_real_samples or any(dataset.real for dataset in datasets)):
        idle = [key for key in _FOR_JUDGING if options.get(key, "auto") not in ("auto", "none")]
        warn_of_no_effect(idle, "there are no real samples to judge on")
    for name in dict.fromkeys(options.get("skip", ())):
        reasons = [why_none_acts(name, state.switched_to(form)) for form in state.forms]
        if all(reasons):
            warn_of_no_effect([f"skip {name}"], str(reasons[0]))


def _uses_seed(workload: Workload, config: PipelineConfig) -> bool:
    """Return whether the run draws, generates or holds out any samples."""
    has_evaluation_data = bool(config.given.evaluation)
    holds_out_for_gates = bool(config.evaluation.gates or config.chooses_scheme) and not has_evaluation_data
    holds_out = config.fits and (holds_out_for_gates or config.effort == "high")
    return holds_out or workload.uses_seed(has_evaluation_data)


def warn_of_idle_data_options(workload: Workload, datasets: Sequence[Dataset], has_labels: bool = False) -> None:
    """Warn of the options for images, texts and limits that these samples have no use for."""
    data = workload.data
    kinds = {dataset.kind for dataset in datasets}
    if SampleKind.IMAGES not in kinds:
        warn_of_no_effect(data.images.given(), "only images are prepared, and the samples are none")
    if SampleKind.TEXTS not in kinds:
        given = {
            "tokenizer": data.tokenizer and not workload.detokenizes,
            "text_column": data.text_column,
            "label_column": data.label_column and not has_labels,
        }
        warn_of_no_effect([key for key, value in given.items() if value], "the samples are no texts")
    if data.limit and not (data.is_given or workload.has_real_samples):
        warn_of_no_effect(["limit"], "it limits --data, --reader and --random, and none was given")


def warn_of_idle_task_options(evaluator: Evaluator) -> None:
    """Warn of the options that belong to another task than the one that was chosen."""
    tasks = {task.name for task in evaluator.tasks}
    if evaluator.config.vocabulary and "ctc" not in tasks:
        warn_of_no_effect(["vocabulary"], "the task is not ctc")
    has_classes = bool(tasks & {"classify", "tag", "detect"})
    if evaluator.config.class_names and evaluator.dataset.real and not has_classes:
        warn_of_no_effect(["class_names"], "the task is not classify, tag or detect")
