"""Which samples a quantize command fits on, and which it checks on."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

from quantkit.calibration.file import Calibration
from quantkit.commands.inputs import RANDOM_DATA_WARNING, data_specs, dataset_of, facts_of, recipe_of
from quantkit.core.errors import UsageError
from quantkit.core.events import warn
from quantkit.core.options import DataOptions, QuantizeOptions
from quantkit.data.dataset import Dataset
from quantkit.data.generated import generated_samples
from quantkit.evaluate.evaluator import UNGATED_SAMPLES, Evaluator, needs_real_samples, open_evaluator
from quantkit.evaluate.gates import is_gated
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.runners import open_runner
from quantkit.quantize.job import Job

_SMOKE_SAMPLES = 2
# For float's outputs on the samples that show its task, so that they are not computed twice.
_REMEMBERED_BYTES = 32 << 20


def open_samples(job: Job, recorded: Calibration | None, options: QuantizeOptions) -> tuple[Dataset | None, Evaluator]:
    source, scheme = job.source, job.scheme
    data = dataset_of(source, options)
    evaluation = evaluation_set(options, lambda given: dataset_of(source, given, recipe_of(recorded)))
    if scheme.is_static and not (data.real if data else recorded is None or recorded.real_data):
        warn(RANDOM_DATA_WARNING)
    fits = scheme.is_static or (
        scheme.kind == "weight-only" and bool(data and data.real) and "rounding" not in scheme.skip
    )
    fit_on, checked, fitted_on = split_samples(data, evaluation, fits, options)
    if checked is None:
        specs = data_specs(source, {**(recorded.input_shapes if recorded else {}), **options.get("input_shape", {})})
        checked = Dataset(generated_samples(specs, _SMOKE_SAMPLES), real=False)
    reference = Reference(partial(open_runner, source.model, job.runtime, source.label), checked, _REMEMBERED_BYTES)
    return fit_on, open_evaluator(reference, facts_of(source, options), options, fitted_on)


def evaluation_set(options: QuantizeOptions, open_data: Callable[[DataOptions], Dataset | None]) -> Dataset | None:
    """All of --eval-data or --eval-reader, prepared as the other data is."""
    given: Mapping[str, Any] = options
    sources = {key: given[f"eval_{key}"] for key in ("data", "reader") if f"eval_{key}" in given}
    if len(sources) > 1:
        raise UsageError("--eval-data and --eval-reader both give the samples to check on. Pass one of them.")
    others = {key: value for key, value in given.items() if key not in ("data", "random", "reader", "limit")}
    return open_data(cast(DataOptions, others | sources)) if sources else None


def split_samples(
    data: Dataset | None, evaluation: Dataset | None, fits: bool, options: QuantizeOptions
) -> tuple[Dataset | None, Dataset | None, bool]:
    """The samples to fit on, the real ones to check on, and whether those are among the first."""
    real = data if data and data.real else None
    if is_gated(options) and evaluation is None and real is not None and fits:
        if len(real.samples) < 2:
            raise UsageError("A gate needs samples that are kept out of fitting. Pass more than one, or --eval-data.")
        data, evaluation = real.split(max(1, round(len(real.samples) / 5)), options.get("seed", 0))
    checked = evaluation or real
    if checked and not (evaluation or needs_real_samples(options) or "metric" in options):
        checked = checked.spread(UNGATED_SAMPLES)
    return data if fits else None, checked, fits and evaluation is None and real is not None
