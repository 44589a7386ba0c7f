"""A quantized model's outputs against the float model's, sample by sample, in bounded memory."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn
from quantkit.core.types import Array, Feed, Outputs, Sample
from quantkit.evaluate.fidelity import OutputFidelity
from quantkit.evaluate.tasks.task import Tally, Task
from quantkit.report.verdict import Basis, Check, Score, Sides, Verdict

_MOST_CHANGES = 6
# Enough shares of the samples to tell a spread from, and few enough that each has a figure of its own.
_FOLDS = 8
# A sample's label, by its name.
Labels = Callable[[str], Any]


@dataclass(frozen=True)
class ChangedSample:
    change: float
    name: str
    sample: Sample
    row: int
    # In words, where the task has words for them.
    answers: Sides[Any]


@dataclass
class _Fold:
    """What every eighth sample added."""

    tally: Tally | None
    sums: defaultdict[str, Array] = field(default_factory=lambda: defaultdict(lambda: np.zeros(4)))
    answers: int = 0


class Comparison:
    def __init__(self, task: Task | None = None, labels: Labels | None = None, with_folds: bool = False) -> None:
        self.task = task
        self._labels = labels
        self._tally = task.tally() if task else None
        self._outputs: dict[str, OutputFidelity] = {}
        self._samples = 0
        # A recording may also hold samples of other parts, whose outputs the task cannot read.
        self._outputs_of_task: set[str] = set()
        self._folds = [
            _Fold(task.tally() if task and not task.ranks_samples else None) for _ in range(_FOLDS * with_folds)
        ]
        self._turns = cycle(self._folds)
        # The samples whose answers changed most, worst first.
        self.changed: list[ChangedSample] = []

    def add(self, sample: Sample, feed: Feed, expected: Outputs, actual: Outputs) -> None:
        """Rows that only pad the sample's batch count for SQNR alone."""
        self._outputs_of_task = self._outputs_of_task or set(expected)
        task = self.task if self._outputs_of_task == set(expected) else None
        fold = next(self._turns, None)
        with np.errstate(all="ignore"):  # what is not finite is counted, and fails every gate
            before, after = task.align(expected, actual, feed) if task and task.align else (expected, actual)
            for name, output in before.items():
                fidelity = self._outputs.setdefault(name, OutputFidelity(name))
                was_sound = not fidelity.float_non_finite
                earlier = fidelity.sums()
                fidelity.add(output, after[name])
                if fold:
                    fold.sums[name] += fidelity.sums() - earlier
                if was_sound and fidelity.float_non_finite:
                    warn(
                        f"{sample.names[0]}: the float model's output {name!r} holds NaN or infinity, so nothing can "
                        "be measured against it. Check this sample and its preprocessing."
                    )
            self._samples += self._add_answers(sample, feed, expected, actual, fold) if task else len(sample.names)

    def _add_answers(self, sample: Sample, feed: Feed, expected: Outputs, actual: Outputs, fold: _Fold | None) -> int:
        assert self.task is not None and self._tally is not None
        rows = len(sample.names) if sample.padded else None
        pairs = list(zip(*(self.task.decode(each, feed)[:rows] for each in (expected, actual)), strict=True))
        if self._labels and len(pairs) != len(sample.names):
            raise QuantkitError("Labels are one a file, but these files hold whole batches. Save a sample a file.")
        for row, answers in enumerate(pairs):
            name = sample.names[min(row, len(sample.names) - 1)]
            label = self._labels(name) if self._labels else None
            change = self._tally.add(answers[0], answers[1], label)
            if fold and fold.tally:
                fold.tally.add(answers[0], answers[1], label)
                fold.answers += 1
            if change > (self.changed[-1].change if len(self.changed) == _MOST_CHANGES else 0):
                shown = map(self.task.describe, answers) if self.task.describe else answers
                self.changed.append(ChangedSample(change, name, sample, row, Sides(*shown)))
                self.changed = sorted(self.changed, key=lambda each: -each.change)[:_MOST_CHANGES]
        return len(pairs)

    def check(self, kind: Basis = Basis.REAL) -> Check:
        outputs = [output.figures() for output in self._outputs.values()]
        check = Check(kind, samples=self._samples, outputs=outputs)
        if self.task:
            check = replace(check, task=self.task.name, task_evidence=self.task.evidence)
        if not self.is_sound:
            return check
        worst = min((output.sqnr_db for output in outputs if output.sqnr_db is not None), default=None)
        return replace(check, sqnr_db=worst, agreement=self._tally.agreement() if self._tally else None)

    def folds(self, with_accuracy: bool) -> list[Verdict]:
        """The figures of each share of the samples."""
        verdicts = []
        for fold in (fold for fold in self._folds if fold.sums and self.is_sound):
            tally = fold.tally if fold.answers else None
            outputs = [self._outputs[name].figures_of(sums) for name, sums in fold.sums.items()]
            check = Check(Basis.REAL, agreement=tally.agreement() if tally else None, outputs=outputs)
            verdicts.append(Verdict(check, tally.accuracy() if tally and with_accuracy else None))
        return verdicts

    @property
    def is_sound(self) -> bool:
        """Whether there is anything to measure against."""
        return self._samples > 0 and not any(output.float_non_finite for output in self._outputs.values())

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        return self._tally.accuracy() if self._tally and self.is_sound else None
