"""Which samples a quantize command fits on, and which it checks on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantkit.core.errors import UsageError
from quantkit.core.types import Sample
from quantkit.data.dataset import Dataset
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.diagnosis import ENOUGH_ANSWERS
from quantkit.evaluate.evaluator import UNGATED_SAMPLES, Evaluator
from quantkit.numerics.subsampling import evenly
from quantkit.options.catalog import Shapes
from quantkit.workloads.workload import OpenPart, Workload

# The share of the data that a gate, labels or a metric hold out of fitting.
_HELD_OUT_SHARE = 0.2
# Completing a text runs the float model, and calibration keeps a bounded number of rows in any case.
_MOST_COMPLETED = 128


@dataclass(frozen=True)
class GivenSamples:
    """What the user gave, opened but not read yet."""

    data: Dataset | None
    evaluation: Dataset | None
    # The shapes that a calibration file saw.
    shapes: Shapes = field(default_factory=dict)


@dataclass(frozen=True)
class Samples:
    # Whole uses of the model, to fit on, and what each part is fed in them.
    fitting: Dataset | None
    feeds: Mapping[str, Dataset]
    evaluator: Evaluator

    @property
    def real(self) -> Dataset | None:
        return self.fitting if self.fitting and self.fitting.real else None


def draw_samples(
    workload: Workload, given: GivenSamples, config: EvaluationConfig, fits: bool, open_part: OpenPart
) -> Samples:
    """`open_part` opens the float parts, in any form that computes the same."""
    fit_on, checked, is_fitted_on = _split(workload, given, config, fits)
    if fit_on:
        fit_on = workload.affordable(fit_on)
        fit_on = fit_on.subsample(_MOST_COMPLETED) if workload.samples_itself else fit_on
        fit_on = workload.completed(fit_on, open_part)
    if checked:
        checked = samples_to_check(workload, checked, config, open_part)
    wants_more = fits and fit_on is None and workload.samples_itself
    if checked is None or wants_more:
        made_to_fit, made_to_check = workload.synthetic_samples(open_part, given.shapes, wants_more)
        fit_on = fit_on or made_to_fit
        checked = checked or made_to_check
    evaluator = replace(workload.evaluator(checked, config), fitted_on=is_fitted_on)
    is_from_data = given.evaluation is None and is_fitted_on == fits
    if given.data and is_from_data and not (evaluator.labels or workload.samples_itself):
        evaluator = replace(evaluator, reserve=_reserve(given.data, checked))
    return Samples(fit_on, workload.part_feeds(fit_on, open_part) if fit_on else {}, evaluator)


def samples_to_check(workload: Workload, given: Dataset, config: EvaluationConfig, open_part: OpenPart) -> Dataset:
    if config.reads_everything:
        return workload.completed(given, open_part, in_full=True)
    return workload.completed(workload.affordable(given), open_part)


def _reserve(data: Dataset, checked: Dataset) -> list[Sample]:
    """Return some of the samples that a quick check passed over."""
    if not checked.left_out:
        return []
    seen = {sample.index for sample in checked.samples}
    others = [sample for sample in data.samples if sample.index not in seen]
    return evenly(others, max(ENOUGH_ANSWERS - len(seen), 0))


def _split(
    workload: Workload, given: GivenSamples, config: EvaluationConfig, fits: bool
) -> tuple[Dataset | None, Dataset | None, bool]:
    """Return the samples to fit on, the real ones to check on, and whether those are among the first."""
    data = given.data
    fit_on = data if fits else None
    if given.evaluation or data is None or not data.real:
        return fit_on, given.evaluation, False
    if not fits:
        return None, data if config.reads_everything else data.subsample(UNGATED_SAMPLES), False
    if len(data.samples) < 2:
        if config.gates:
            raise UsageError("A gate needs samples that are kept out of fitting. Pass more than one, or --eval-data.")
        return data, data, True
    held_out = max(1, round(len(data.samples) * _HELD_OUT_SHARE))
    if config.reads_everything:
        return *data.split(held_out, workload.data.seed), False
    if data.texts and (data.texts.labels or data.texts.annotations) and not workload.samples_itself:
        # Labels that come with the texts are scored unasked, so that check stays as quick as any other.
        fit_on, checked = data.split(min(held_out, UNGATED_SAMPLES), workload.data.seed)
        return fit_on, replace(checked, left_out=len(fit_on.names)), False
    return data, data.subsample(UNGATED_SAMPLES), True
