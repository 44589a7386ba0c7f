"""Passages ranked for queries. A sample is a query with one passage.

The standard form is a vector for each of the two, or a cross-encoder's one score for the pair. With vectors, each
query ranks the passages of all the samples. A cross-encoder ranks those that its query is listed with.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from quantkit.core.errors import UsageError
from quantkit.core.types import Array, Feed, Outputs
from quantkit.data.annotated import Relevance
from quantkit.evaluate.tasks import embed
from quantkit.evaluate.tasks.statistics import ratio_score
from quantkit.evaluate.tasks.task import POSTPROCESSED, Decoder, Evidence, LabelKind, Task
from quantkit.report.verdict import Agreement, Measure, Score, Sides

_DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(_DEPTH) + 2)
_WHY = "the table has queries and their passages"


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    if not evidence.has_queries:
        if asked:
            raise _no_queries()
        return None
    if (name := evidence.first(1, 2)) and evidence.arrays[name][0].size <= 2:

        def scores(outputs: Outputs, feed: Feed) -> list[Array]:
            rows = outputs[name].reshape(len(outputs[name]), -1)
            return list(rows if rows.shape[1] == 1 else np.diff(rows))

        return _task(_WHY, scores)
    vectors = embed.recognise(evidence, True) if len(next(iter(evidence.feed.values()))) == 2 else None
    return _task(_WHY, lambda outputs, feed: [np.stack(vectors.decode(outputs, feed))]) if vectors else None


def _no_queries() -> UsageError:
    return UsageError(
        "--task retrieve needs a table with the columns `query` and `passage`, or two that --text-column names."
    )


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    if not evidence.has_queries:
        raise _no_queries()

    def decode(outputs: Outputs, feed: Feed) -> list[Array]:
        rows = [np.ravel(each) for each in results(outputs, feed)]
        return rows if len(rows[0]) == 1 else [np.stack(rows)]

    return _task(POSTPROCESSED, decode)


def _task(why: str, decode: Decoder) -> Task:
    task = Task("retrieve", why, decode, _Tally, LabelKind.RELEVANCE, lambda answer: f"score {_score(answer):.4f}")
    return replace(task, ranks_samples=True)


def _unit(vectors: Array) -> Array:
    unit: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
    return unit


def _score(answer: Array) -> float:
    return float(answer[0] if answer.ndim == 1 else _unit(answer).prod(0).sum())


class _Ranker:
    """One model's answers."""

    def __init__(self) -> None:
        self._queries: dict[str, Array] = {}
        self._passages: dict[str, Array] = {}
        self._scores: dict[str, dict[str, float]] = defaultdict(dict)

    def add(self, answer: Array, pair: Relevance) -> None:
        if answer.ndim == 1:
            self._scores[pair.query][pair.passage] = _score(answer)
        else:
            self._queries[pair.query], self._passages[pair.passage] = _unit(answer)

    def best(self) -> dict[str, list[str]]:
        """Each query's first passages. Ties go by the text, since a table often lists the relevant ones first."""
        if self._scores:
            return {
                query: sorted(sorted(own), key=lambda each: -own[each])[:_DEPTH] for query, own in self._scores.items()
            }
        passages = sorted(self._passages)
        vectors = np.stack([self._passages[each] for each in passages])
        return {
            query: [passages[place] for place in np.argsort(-(vectors @ vector), kind="stable")[:_DEPTH]]
            for query, vector in self._queries.items()
        }


def _gain(grades: list[float]) -> float:
    return float(grades @ _DISCOUNTS[: len(grades)])


class _Tally:
    def __init__(self) -> None:
        self._sides = _Ranker(), _Ranker()
        self._grades: dict[str, dict[str, float]] = defaultdict(dict)

    def add(self, expected: Array, actual: Array, label: Relevance | None) -> float:
        assert label is not None, "the pairs are their own labels"
        self._grades[label.query][label.passage] = label.grade
        for side, answer in zip(self._sides, (expected, actual), strict=True):
            side.add(answer, label)
        return abs(_score(expected) - _score(actual))

    def _rankings(self) -> list[dict[str, list[str]]]:
        """Of the queries that have several passages to put in order."""
        return [{query: best for query, best in side.best().items() if len(best) > 1} for side in self._sides]

    def agreement(self) -> Agreement:
        before, after = self._rankings()
        same = [best[0] == after[query][0] for query, best in before.items()]
        return Agreement(Measure.RANKINGS, 100 * float(np.mean(same)) if same else None, count=len(same))

    def accuracy(self) -> Sides[Mapping[str, Score]]:
        return Sides(*map(self._scores, self._rankings()))

    def _scores(self, rankings: Mapping[str, list[str]]) -> Mapping[str, Score]:
        rows = []
        for query, best in rankings.items():
            grades = self._grades[query]
            if ideal := sorted(filter(None, grades.values()), reverse=True):
                found = [grades.get(each, 0.0) for each in best]
                rows.append((_gain(found) / _gain(ideal[:_DEPTH]), np.count_nonzero(found) / len(ideal)))
        gains, recalls = np.reshape(rows, (-1, 2)).T
        return ratio_score("ndcg10", gains) | ratio_score("recall10", recalls)
