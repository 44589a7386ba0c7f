"""This task gives each sample one class. The standard form is a score for each class."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantkit.core.types import Array, Feed, Outputs
from quantkit.evaluate.tasks.statistics import (
    are_probabilities,
    divergence,
    log_probabilities,
    log_softmax,
    share_score,
)
from quantkit.evaluate.tasks.task import ASKED, POSTPROCESSED, Decoder, Evidence, LabelKind, Task
from quantkit.report.page.content import Guesses
from quantkit.report.verdict import Agreement, Measure, Score, Sides

# For scores to pass as logits, the usual top class must be this far from a guess towards certainty.
_CONFIDENCE = 0.25
# The top logit of a trained classifier leads the median one by up to 30 or so. Pixels and prices lead by more.
_LARGEST_LEAD = 50
# So many signed scores are a classifier's even if all the samples are of one class.
_MANY_CLASSES = 100


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    """Return the task if the first output is a row of scores like a classifier's, or if it is asked for."""
    name = _row_of_scores(evidence)
    if name is None:
        return None
    rows = evidence.rows(name, 1)
    probabilities = are_probabilities(rows)
    why = evidence.head("Classification")
    if evidence.metadata.get("task") == "classify":
        why = "its metadata says so"
    elif not why and probabilities:
        why = f"its {rows.shape[1]:,} outputs sum to 1"
    elif not why and _one_stands_out(rows) and not _could_be_measurements(rows):
        why = f"one of its {rows.shape[1]:,} scores stands out"
    if not why and not asked:
        return None
    task = _task(why or ASKED, lambda outputs, feed: list(outputs[name]), probabilities)
    return replace(task, outputs=(name,))


def assume(evidence: Evidence) -> Task | None:
    """Take the first row of scores that could be logits or probabilities for a classifier's."""
    for name in evidence.arrays:
        candidate = evidence.starting_with(name)
        if _row_of_scores(candidate) is None:
            continue
        rows = candidate.rows(name, 1)
        if _has_one_winner(rows) and _are_far_apart(rows):
            continue
        task = recognise(candidate, True)
        if task and task.evidence == ASKED:
            return replace(task, evidence="a gate or labels need a task, and it gives a row of scores")
        return task
    return None


def needs_more_samples(evidence: Evidence) -> bool:
    """Return whether a sample on which another score wins would show the model to be a classifier."""
    name = _row_of_scores(evidence)
    if name is None or recognise(evidence, False):
        return False
    rows = evidence.rows(name, 1)
    return _one_stands_out(rows) and not _are_far_apart(rows)


def _row_of_scores(evidence: Evidence) -> str | None:
    """Return the first output's name, if it holds one row of several values for each sample."""
    name = evidence.first(2, 3, 4)
    if name is None:
        return None
    output = evidence.arrays[name]
    is_one_row = 1 < output.shape[1] == output[0].size
    return name if is_one_row and evidence.has_one_width(name, 1) else None


def _one_stands_out(rows: Array) -> bool:
    """Return whether the usual row, read as logits, is far more sure of its top class than a guess."""
    chance = 1 / rows.shape[1]
    usual_confidence = np.median(np.exp(log_softmax(rows).max(1)))
    return bool(usual_confidence >= chance + _CONFIDENCE * (1 - chance))


def _could_be_measurements(rows: Array) -> bool:
    """Return whether the rows could be a regressor's, whose top value is always the same one or far ahead."""
    has_many_logits = rows.shape[1] >= _MANY_CLASSES and rows.min() < 0
    return _are_far_apart(rows) or (_has_one_winner(rows) and not has_many_logits)


def _has_one_winner(rows: Array) -> bool:
    return len(np.unique(rows.argmax(1))) == 1


def _are_far_apart(rows: Array) -> bool:
    """Return whether the top value leads by more than a logit would. The median ignores masked classes."""
    return bool(np.median(rows.max(1) - np.median(rows, 1)) > _LARGEST_LEAD)


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    feed, outputs = evidence.runs[0]
    return _task(POSTPROCESSED, results, are_probabilities(np.ravel(results(outputs, feed)[0])))


def _task(why: str, scores: Decoder, probabilities: bool) -> Task:
    """Build the task around a decoder that gives the standard form, as logits or as probabilities."""

    def decode(outputs: Outputs, feed: Feed) -> list[Array]:
        return [log_probabilities(np.ravel(row), probabilities) for row in scores(outputs, feed)]

    return Task("classify", why, decode, _Tally, LabelKind.CLASS, has_distributions=True)


def class_name(number: int, names: Sequence[str]) -> str:
    """Return the name of a class, or its number if it has none."""
    return names[number] if 0 <= number < len(names) and names[number] else f"class {number}"


def as_guesses(expected: Array, actual: Array, label: int | None, names: Sequence[str]) -> tuple[Guesses, Guesses]:
    """Return each model's probabilities for the classes that either of them ranks high."""
    classes = sorted({*_top_five(expected), *_top_five(actual)})
    shown = [class_name(number, names) for number in classes]
    true_place = classes.index(label) if label in classes else None
    float_guesses = Guesses(shown, np.exp(expected[classes]).tolist(), true_place)
    return float_guesses, replace(float_guesses, probabilities=np.exp(actual[classes]).tolist())


def _top_five(logs: Array) -> list[int]:
    ranked: list[int] = np.argsort(-logs, kind="stable")[:5].tolist()
    return ranked


class _Tally:
    """The tally counts the samples whose top class stays the same, and each model's top-1 and top-5 hits."""

    def __init__(self) -> None:
        self._samples = 0
        self._same = 0
        self._labelled = 0
        self._classes = 0
        self._kl = 0.0
        self._float_classes: set[int] = set()
        # Each model's row counts the labels that were its first guess, and those among its first five.
        self._hits = np.zeros((2, 2), int)

    def add(self, expected: Array, actual: Array, label: int | None) -> float:
        float_guesses = _top_five(expected)
        quantized_guesses = _top_five(actual)
        kl = float(divergence(expected, actual))
        self._samples += 1
        self._kl += kl
        self._float_classes.add(float_guesses[0])
        if label is not None:
            self._labelled += 1
            self._classes = len(expected)
            self._hits += [[label == guesses[0], label in guesses] for guesses in (float_guesses, quantized_guesses)]
        if float_guesses[0] == quantized_guesses[0]:
            self._same += 1
            return kl
        return kl + 1

    def agreement(self) -> Agreement:
        percent = 100 * self._same / self._samples
        is_constant = self._samples > 1 and len(self._float_classes) == 1
        return Agreement(Measure.TOP_1, percent, self._kl / self._samples, is_constant=is_constant)

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        if not self._labelled:
            return None

        def scores(first: int, among_five: int) -> dict[str, Score]:
            top5 = replace(share_score(among_five, self._labelled), is_trivial=self._classes <= 5)
            return {"top1": share_score(first, self._labelled), "top5": top5}

        return Sides(*(scores(*side) for side in self._hits.tolist()))
