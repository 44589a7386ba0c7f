"""One class for each sample. The standard form is a score for each class."""

from collections.abc import Mapping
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
from quantkit.report.verdict import Agreement, Measure, Score, Sides

# How far from a guess towards certainty the usual top class must be, for scores to pass as logits.
_CONFIDENCE = 0.25


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    name = evidence.first(2, 3, 4)
    if name is None or not 1 < (output := evidence.arrays[name]).shape[1] == output[0].size:
        return None
    if not evidence.has_one_width(name, 1):
        return None
    rows, chance = evidence.rows(name, 1), 1 / output.shape[1]
    probabilities = are_probabilities(rows)
    why = evidence.head("Classification")
    if evidence.metadata.get("task") == "classify":
        why = "its metadata says so"
    elif not why and probabilities:
        why = f"its {rows.shape[1]:,} outputs sum to 1"
    elif not why and np.median(np.exp(log_softmax(rows).max(1))) >= chance + _CONFIDENCE * (1 - chance):
        why = f"one of its {rows.shape[1]:,} scores stands out"
    if not why and not asked:
        return None
    return _task(evidence, why or ASKED, lambda outputs, feed: list(outputs[name]), probabilities)


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    feed, outputs = evidence.runs[0]
    return _task(evidence, POSTPROCESSED, results, are_probabilities(np.ravel(results(outputs, feed)[0])))


def _task(evidence: Evidence, why: str, scores: Decoder, probabilities: bool) -> Task:
    names = dict(enumerate(evidence.class_names))

    def decode(outputs: Outputs, feed: Feed) -> list[Array]:
        return [log_probabilities(np.ravel(row), probabilities) for row in scores(outputs, feed)]

    def describe(logs: Array) -> str:
        return ", ".join(f"{names.get(best, f'class {best}')} {np.exp(logs[best]):.0%}" for best in _ranked(logs)[:3])

    return Task("classify", why, decode, _Tally, LabelKind.CLASS, describe, has_distributions=True)


def _ranked(logs: Array) -> list[int]:
    ranked: list[int] = np.argsort(-logs, kind="stable")[:5].tolist()
    return ranked


class _Tally:
    def __init__(self) -> None:
        self._samples = self._same = self._labelled = self._classes = 0
        self._kl = 0.0
        # For each model, the labels that were its first guess, and those among its first five.
        self._hits = np.zeros((2, 2), int)

    def add(self, expected: Array, actual: Array, label: int | None) -> float:
        guesses, kl = (_ranked(expected), _ranked(actual)), float(divergence(expected, actual))
        same = guesses[0][0] == guesses[1][0]
        self._samples, self._same, self._kl = self._samples + 1, self._same + same, self._kl + kl
        if label is not None:
            self._labelled, self._classes = self._labelled + 1, len(expected)
            self._hits += [[label == best[0], label in best] for best in guesses]
        return kl + (not same)

    def agreement(self) -> Agreement:
        return Agreement(Measure.TOP_1, 100 * self._same / self._samples, self._kl / self._samples)

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        if not self._labelled:
            return None

        def scores(first: int, among_five: int) -> dict[str, Score]:
            top5 = replace(share_score(among_five, self._labelled), is_trivial=self._classes <= 5)
            return {"top1": share_score(first, self._labelled), "top5": top5}

        return Sides(*(scores(*side) for side in self._hits.tolist()))
