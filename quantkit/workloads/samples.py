"""Which samples a quantize command fits on, and which it checks on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantkit.core.errors import UsageError
from quantkit.core.options import Shapes
from quantkit.data.dataset import Dataset
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.evaluator import UNGATED_SAMPLES, Evaluator
from quantkit.workloads.workload import OpenPart, Workload

# The share of the data that a gate holds out of fitting.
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
    fit_on, checked, is_fitted_on = _split(given, config, fits, workload.data.seed)
    if fit_on and workload.samples_itself:
        fit_on = fit_on.spread(_MOST_COMPLETED)
    fit_on, checked = (each and workload.completed(each, open_part) for each in (fit_on, checked))
    wants_more = fits and fit_on is None and workload.samples_itself
    if checked is None or wants_more:
        made_to_fit, made_to_check = workload.stand_ins(open_part, given.shapes, wants_more)
        fit_on = fit_on or made_to_fit
        checked = checked or made_to_check
    evaluator = replace(workload.evaluator(checked, config), fitted_on=is_fitted_on)
    return Samples(fit_on, workload.part_feeds(fit_on, open_part) if fit_on else {}, evaluator)


def _split(
    given: GivenSamples, config: EvaluationConfig, fits: bool, seed: int
) -> tuple[Dataset | None, Dataset | None, bool]:
    """The samples to fit on, the real ones to check on, and whether those are among the first."""
    data = given.data
    fit_on = data if fits else None
    if given.evaluation or data is None or not data.real:
        return fit_on, given.evaluation, False
    if config.gates and fits:
        if len(data.samples) < 2:
            raise UsageError("A gate needs samples that are kept out of fitting. Pass more than one, or --eval-data.")
        return *data.split(max(1, round(len(data.samples) * _HELD_OUT_SHARE)), seed), False
    checks_all = config.needs_real_samples or config.metric
    return fit_on, data if checks_all else data.spread(UNGATED_SAMPLES), fits
