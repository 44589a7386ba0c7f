"""This module compares a quantized model's outputs with float's, sample by sample, in bounded memory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn
from quantkit.core.types import Array, Feed, Outputs, Sample
from quantkit.evaluate.fidelity import OutputFidelity
from quantkit.evaluate.ranked_rows import MatchedRows, Ranking, match_rows
from quantkit.evaluate.tasks.task import Task, is_state
from quantkit.report.verdict import Basis, Check, OutputFigures, Score, Sides, Verdict

# The report shows this many of the samples whose answers changed most.
_MOST_CHANGES = 6
# This is enough shares of the samples to estimate a standard error, and few enough that each has a figure.
_FOLDS = 8
# A reader of labels returns a sample's label, given its name.
Labels = Callable[[str], Any]


@dataclass(frozen=True)
class ChangedSample:
    """A changed sample holds both models' answers to one row, for the report to show."""

    change: float
    name: str
    sample: Sample
    row: int
    # These are in words, if the task can describe them.
    answers: Sides[Any]


class _Sums:
    """The sums hold what a set of samples has added: all the samples, or those of one fold."""

    def __init__(self, heads: Sequence[Task]) -> None:
        self._heads = heads
        self.tallies = [head.tally() for head in heads]
        # This counts the answers that each head has given.
        self.answers = [0] * len(heads)
        self.outputs: dict[str, Array] = {}

    def add_answer(self, head: int, expected: Any, actual: Any, label: Any) -> float:
        """Count both models' answers for one head, and return how far they differ."""
        self.answers[head] += 1
        return self.tallies[head].add(expected, actual, label)

    def with_agreements(self, check: Check) -> Check:
        """Return the check with each head's agreement. The lowest of them stands for the model."""
        if not (self.tallies and all(self.answers)):
            return check
        agreements = [tally.agreement() for tally in self.tallies]
        if len(agreements) == 1:
            return replace(check, agreement=agreements[0])
        heads = []
        for agreement, task in zip(agreements, self._heads, strict=True):
            heads.append(replace(agreement, output=task.outputs[0]))
        if heads[0].percent is None:
            # If the first head finds nothing, the samples do not show the model at its job.
            return replace(check, agreement=heads[0], heads=heads)
        measured = [head for head in heads if head.percent is not None]
        return replace(check, agreement=min(measured, key=lambda head: head.percent or 0), heads=heads)

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        return self.tallies[0].accuracy() if self.tallies and self.answers[0] else None


class Comparison:
    """A comparison collects the fidelity of each output and the agreement of each head, as samples are added."""

    def __init__(
        self,
        task: Task | None = None,
        labels: Labels | None = None,
        with_folds: bool = False,
        rankings: Sequence[Ranking] = (),
    ) -> None:
        self.task = task
        self._labels = labels
        self._heads = [task, *task.other_heads] if task else []
        # A task that aligns its outputs knows better which of their rows count.
        self._rankings = () if task and task.align else rankings
        self._sums = _Sums(self._heads)
        self._outputs: dict[str, OutputFidelity] = {}
        self._samples = 0
        # A recording may also hold samples of other parts, whose outputs the task cannot read.
        self._outputs_of_task: set[str] = set()
        heads_of_folds = [] if task and task.ranks_samples else self._heads
        self._folds = [_Sums(heads_of_folds) for _ in range(_FOLDS)] if with_folds else []
        self._turns = cycle(self._folds)
        # These are the samples whose answers changed most, worst first.
        self.changed: list[ChangedSample] = []
        # These files, rows or calls of the data have been read.
        self.names: set[str] = set()

    def add(self, sample: Sample, feed: Feed, expected: Outputs, actual: Outputs) -> None:
        """Add both models' outputs for one sample. Rows that only pad its batch count for the SQNR alone."""
        self._outputs_of_task = self._outputs_of_task or set(expected)
        task = self.task if self._outputs_of_task == set(expected) else None
        fold = next(self._turns, None)
        count = len(sample.names)
        # Values that are not finite need no warning here, since they are counted and fail every gate.
        with np.errstate(all="ignore"):
            if task and task.align:
                aligned_expected, aligned_actual = task.align(expected, actual, feed)
                self._add_outputs(sample, feed, aligned_expected, aligned_actual, fold)
            else:
                self._add_outputs(sample, feed, expected, actual, fold)
            if task:
                count = self._add_answers(0, sample, feed, expected, actual, fold)
                for head in range(1, len(self._heads)):
                    self._add_answers(head, sample, feed, expected, actual, fold)
        if not sample.is_continuation:
            self._samples += count
            self.names.update(sample.names)

    def _add_outputs(self, sample: Sample, feed: Feed, expected: Outputs, actual: Outputs, fold: _Sums | None) -> None:
        """Add each output to its fidelity, and credit the fold with what that added to the sums."""
        matched: dict[str, MatchedRows] = {}
        for ranking in self._rankings:
            matched |= match_rows(ranking, expected, actual, feed)
        for name, output in expected.items():
            fidelity = self._outputs.setdefault(name, OutputFidelity(name))
            was_finite = not fidelity.float_non_finite
            earlier = fidelity.sums()
            if rows := matched.get(name):
                fidelity.add(rows.expected, rows.actual)
                fidelity.add_ranked_rows(rows.rows, rows.lost)
            else:
                fidelity.add(output, actual[name])
            if fold:
                fold.outputs[name] = fold.outputs.get(name, 0) + fidelity.sums() - earlier
            if was_finite and fidelity.float_non_finite:
                warn(
                    f"{sample.names[0]}: the float model's output {name!r} holds NaN or infinity, so nothing can "
                    "be measured against it. Check this sample and its preprocessing."
                )

    def _add_answers(
        self, head: int, sample: Sample, feed: Feed, expected: Outputs, actual: Outputs, fold: _Sums | None
    ) -> int:
        """Count one head's answer to each row of a sample, and return how many there were."""
        task = self._heads[head]
        labels = self._labels if head == 0 else None
        rows = len(sample.names) if sample.padded else None
        float_answers = task.decode(expected, feed)[:rows]
        quantized_answers = task.decode(actual, feed)[:rows]
        pairs = list(zip(float_answers, quantized_answers, strict=True))
        if labels and len(pairs) != len(sample.names):
            raise QuantkitError("Labels are one a file, but these files hold whole batches. Save a sample a file.")
        for row, (float_answer, quantized_answer) in enumerate(pairs):
            name = sample.names[min(row, len(sample.names) - 1)]
            label = labels(name) if labels else None
            change = self._sums.add_answer(head, float_answer, quantized_answer, label)
            if fold and fold.tallies:
                fold.add_answer(head, float_answer, quantized_answer, label)
            if head == 0 and self._is_among_largest(change):
                answers = Sides(float_answer, quantized_answer)
                if task.describe:
                    answers = Sides(task.describe(float_answer), task.describe(quantized_answer))
                self.changed.append(ChangedSample(change, name, sample, row, answers))
                self.changed = sorted(self.changed, key=lambda changed: -changed.change)[:_MOST_CHANGES]
        return len(pairs)

    def _is_among_largest(self, change: float) -> bool:
        if len(self.changed) < _MOST_CHANGES:
            return change > 0
        return change > self.changed[-1].change

    def check(self, kind: Basis = Basis.REAL) -> Check:
        """Return the figures of all the samples so far."""
        outputs = [self._with_own_answers(output.figures()) for output in self._outputs.values()]
        check = Check(kind, samples=self._samples, outputs=outputs)
        if self.task:
            check = replace(check, task=self.task.name, task_evidence=self.task.evidence)
        if not self.is_measurable:
            return check
        worst = min((output.sqnr_db for output in outputs if output.sqnr_db is not None), default=None)
        judged = [output.name for output in outputs if self._is_read_by_task(output.name) or output.answers]
        others = [output.name for output in outputs if output.name not in judged and not is_state(output.name)]
        check = replace(check, sqnr_db=worst, without_agreement=others if judged else [])
        return self._sums.with_agreements(check)

    def _is_read_by_task(self, output: str) -> bool:
        if self.task is None or output not in self._outputs_of_task:
            return False
        return not self.task.outputs or any(output in head.outputs for head in self._heads)

    def _with_own_answers(self, output: OutputFigures) -> OutputFigures:
        """Keep an output's count of changed answers only if no task judges it, and its values can be compared."""
        is_in_other_order = bool(self.task and self.task.align)
        # An output that follows from a ranking but has no rows, such as the number of boxes kept, is no answer.
        follows_ranking = any(output.name in ranking.derived for ranking in self._rankings)
        is_derived = follows_ranking and output.kept_rows_percent is None
        if self._is_read_by_task(output.name) or is_in_other_order or is_derived or output.length_changes:
            return replace(output, answers=None)
        return output

    def folds(self, with_accuracy: bool) -> list[Verdict]:
        """Return the figures of each share of the samples."""
        if not self.is_measurable:
            return []
        verdicts = []
        for fold in self._folds:
            if not fold.outputs:
                continue
            figures = (self._outputs[name].figures_of(sums) for name, sums in fold.outputs.items())
            check = Check(Basis.REAL, outputs=list(map(self._with_own_answers, figures)))
            verdicts.append(Verdict(fold.with_agreements(check), fold.accuracy() if with_accuracy else None))
        return verdicts

    @property
    def is_measurable(self) -> bool:
        """Return whether there are samples, and the float model's outputs on them are finite."""
        return self._samples > 0 and not any(output.float_non_finite for output in self._outputs.values())

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        """Return both models' scores on the labels, if there were any."""
        return self._sums.accuracy() if self.is_measurable else None
