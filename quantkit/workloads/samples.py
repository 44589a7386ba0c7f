"""Decide which samples a quantize command fits on, and which it checks on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantkit.core.errors import UsageError
from quantkit.core.types import Sample
from quantkit.data.dataset import Dataset
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.diagnosis import ENOUGH_ANSWERS
from quantkit.evaluate.evaluator import CHOOSING_SAMPLES, UNGATED_SAMPLES, Evaluator
from quantkit.numerics.subsampling import evenly
from quantkit.numerics.tokens import RowSource
from quantkit.options.catalog import Shapes
from quantkit.workloads.workload import OpenPart, Workload

# A gate, labels or a metric hold this share of the data out of fitting, as the usual 80/20 split does.
_HELD_OUT_SHARE = 0.2


@dataclass(frozen=True)
class GivenSamples:
    """These are the user's --data and --eval-data, opened but not read yet."""

    data: Dataset | None
    evaluation: Dataset | None
    # These are the input shapes that a calibration file saw.
    shapes: Shapes = field(default_factory=dict)


@dataclass(frozen=True)
class Samples:
    """These are the samples that a run fits on, and the evaluator that checks its result."""

    # Each of these samples is one whole use of the model.
    fitting: Dataset | None
    # This holds what each part is fed while those samples run.
    feeds: Mapping[str, Dataset]
    evaluator: Evaluator
    # For a part that ran on its feeds while the samples were drawn, this holds the rows of its layers' inputs.
    rows: Mapping[str, Mapping[str, RowSource]] = field(default_factory=dict)

    @property
    def real(self) -> Dataset | None:
        """Return the samples to fit on, unless they are random numbers."""
        return self.fitting if self.fitting and self.fitting.real else None


@dataclass(frozen=True)
class _Split:
    """A split divides the user's samples between fitting and checking."""

    to_fit: Dataset | None
    to_check: Dataset | None
    # This is true if the samples to check on are among those to fit on.
    overlaps: bool = False


def draw_samples(
    workload: Workload,
    given: GivenSamples,
    config: EvaluationConfig,
    fits: bool,
    open_part: OpenPart,
    always_holds_out: bool,
    varied: bool,
) -> Samples:
    """Divide the user's samples between fitting and checking, and generate those that are missing.

    `fits` says whether the run fits anything on data. `open_part` opens the float parts, in any form that computes
    the same. With `always_holds_out`, the same samples are held out with a gate and without one. `varied`
    asks for more kinds of input among any samples that are generated.
    """
    split = _split(workload, given, config, fits, always_holds_out)
    to_fit = split.to_fit
    if to_fit:
        to_fit = workload.completed(workload.affordable_to_fit(to_fit), open_part)
    to_check = split.to_check
    if to_check and to_fit and split.overlaps and not config.reads_everything:
        to_check = workload.completed_again(workload.affordable(to_check), to_fit, open_part)
    elif to_check:
        to_check = samples_to_check(workload, to_check, config, open_part)

    fits_on_synthetic = fits and to_fit is None and workload.is_always_fitted
    if to_check is None or fits_on_synthetic:
        synthetic_to_fit, synthetic_to_check = workload.synthetic_samples(
            open_part, given.shapes, fits_on_synthetic, varied
        )
        to_fit = to_fit or synthetic_to_fit
        to_check = to_check or synthetic_to_check

    evaluator = replace(workload.evaluator(to_check, config), fitted_on=split.overlaps)
    # A check can draw more samples from --data only if it was not held out of fitting.
    can_draw_more = given.evaluation is None and split.overlaps == fits
    # A reserve is run as it was read, so its samples have to hold every input.
    if given.data and can_draw_more and not (evaluator.labels or workload.derives_inputs):
        evaluator = replace(evaluator, reserve=_reserve(given.data, to_check))
    part_feeds = workload.part_feeds(to_fit, open_part) if to_fit else {}
    return Samples(to_fit, part_feeds, evaluator)


def samples_to_fit(
    workload: Workload, given: GivenSamples, config: EvaluationConfig, fits: bool, always_holds_out: bool
) -> Dataset | None:
    """Return those of the user's samples that `draw_samples` fits on, before they are completed."""
    to_fit = _split(workload, given, config, fits, always_holds_out).to_fit
    return workload.affordable_to_fit(to_fit) if to_fit else None


def samples_to_check(workload: Workload, given: Dataset, config: EvaluationConfig, open_part: OpenPart) -> Dataset:
    """Prepare samples for a check: all of them in full if the config asks for that, or else an affordable few."""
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
    workload: Workload, given: GivenSamples, config: EvaluationConfig, fits: bool, always_holds_out: bool
) -> _Split:
    """Choose the samples to fit on and the real ones to check on. Gates and labels get samples that are held out."""
    data = given.data
    if given.evaluation or data is None or not data.real:
        return _Split(data if fits else None, given.evaluation)
    if not fits:
        return _Split(None, data if config.reads_everything else data.subsample(UNGATED_SAMPLES))
    if len(data.samples) < 2:
        if config.gates:
            raise UsageError("A gate needs samples that are kept out of fitting. Pass more than one, or --eval-data.")
        return _Split(data, data, overlaps=True)
    held_out = max(1, round(len(data.samples) * _HELD_OUT_SHARE))
    if config.reads_everything:
        to_fit, to_check = data.split(held_out, workload.data.seed)
        return _Split(to_fit, to_check)
    if always_holds_out:
        to_fit, to_check = data.split(held_out, workload.data.seed)
        # A text has a figure for each of its tokens, so fewer texts say as much.
        return _Split(to_fit, to_check.subsample(CHOOSING_SAMPLES if workload.is_judged_by_sqnr else UNGATED_SAMPLES))
    has_labels = data.texts and (data.texts.labels or data.texts.annotations)
    # Labels do not apply to a model whose outputs are text.
    if has_labels and not workload.detokenizes:
        # Labels that come with the texts are scored unasked, so that check stays as quick as any other.
        to_fit, to_check = data.split(min(held_out, UNGATED_SAMPLES), workload.data.seed)
        return _Split(to_fit, replace(to_check, left_out=len(to_fit.names)))
    return _Split(data, data.subsample(UNGATED_SAMPLES), overlaps=True)
