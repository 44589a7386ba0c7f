"""This task ranks passages for queries. A sample is a query with one passage.

The standard form is a vector for each of the two, or a cross-encoder's one score for the pair. With vectors, each
query ranks the passages of all the samples. A cross-encoder ranks those that its query is listed with.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from quantkit.core.errors import UsageError
from quantkit.core.types import Array, Feed, Outputs
from quantkit.data.annotated import Relevance
from quantkit.evaluate.tasks import embed
from quantkit.evaluate.tasks.statistics import ratio_score
from quantkit.evaluate.tasks.task import POSTPROCESSED, Decoder, Evidence, LabelKind, Task
from quantkit.report.verdict import Agreement, Measure, Score, Sides

# Retrieval benchmarks report nDCG and recall over the first ten passages.
_DEPTH = 10
_DISCOUNTS = 1 / np.log2(np.arange(_DEPTH) + 2)
_WHY = "the table has queries and their passages"


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    """Return the task if the data has queries, and the model scores each pair or embeds its two texts."""
    if not evidence.has_queries:
        if asked:
            raise _no_queries()
        return None
    name = evidence.first(1, 2)
    if name and evidence.arrays[name][0].size <= 2:

        def pair_scores(outputs: Outputs, feed: Feed) -> list[Array]:
            rows = outputs[name].reshape(len(outputs[name]), -1)
            # Of two logits, for irrelevant and relevant, the difference is the score.
            return list(rows if rows.shape[1] == 1 else np.diff(rows))

        return _task(_WHY, pair_scores)
    # An embedding model gets the query and the passage as a batch of two.
    batch_size = len(next(iter(evidence.feed.values())))
    embedding = embed.recognise(evidence, True) if batch_size == 2 else None
    if embedding is None:
        return None
    return _task(_WHY, lambda outputs, feed: [np.stack(embedding.decode(outputs, feed))])


def _no_queries() -> UsageError:
    return UsageError(
        "--task retrieve needs a table with the columns `query` and `passage`, or two that --text-column names."
    )


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    if not evidence.has_queries:
        raise _no_queries()

    def decode(outputs: Outputs, feed: Feed) -> list[Array]:
        rows = [np.ravel(result) for result in results(outputs, feed)]
        return rows if len(rows[0]) == 1 else [np.stack(rows)]

    return _task(POSTPROCESSED, decode)


def _task(why: str, decode: Decoder) -> Task:
    def describe(answer: Array) -> str:
        return f"score {_score(answer):.4f}"

    return Task("retrieve", why, decode, _Tally, LabelKind.RELEVANCE, describe, ranks_samples=True)


def _unit(vectors: Array) -> Array:
    unit: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
    return unit


def _score(answer: Array) -> float:
    """Return a pair's relevance: the cross-encoder's score, or the cosine similarity of the two vectors."""
    if answer.ndim == 1:
        return float(answer[0])
    return float(_unit(answer).prod(0).sum())


class _Ranker:
    """A ranker collects one model's answers, and orders the passages for each query by them."""

    def __init__(self) -> None:
        self._queries: dict[str, Array] = {}
        self._passages: dict[str, Array] = {}
        self._scores: dict[str, dict[str, float]] = defaultdict(dict)

    def add(self, answer: Array, pair: Relevance) -> None:
        if answer.ndim == 1:
            self._scores[pair.query][pair.passage] = _score(answer)
        else:
            query_vector, passage_vector = _unit(answer)
            self._queries[pair.query] = query_vector
            self._passages[pair.passage] = passage_vector

    def best(self) -> dict[str, list[str]]:
        """Return each query's first passages. Ties go by the text, since tables often list the relevant ones first."""
        rankings = {}
        if self._scores:
            for query, scores in self._scores.items():
                rankings[query] = _highest_scoring(scores)
            return rankings
        passages = sorted(self._passages)
        passage_vectors = np.stack([self._passages[passage] for passage in passages])
        for query, query_vector in self._queries.items():
            order = np.argsort(-(passage_vectors @ query_vector), kind="stable")
            rankings[query] = [passages[place] for place in order[:_DEPTH]]
        return rankings


def _highest_scoring(scores: Mapping[str, float]) -> list[str]:
    by_text = sorted(scores)
    return sorted(by_text, key=lambda passage: -scores[passage])[:_DEPTH]


def _discounted_gain(grades: list[float]) -> float:
    return float(grades @ _DISCOUNTS[: len(grades)])


class _Tally:
    """The tally compares each query's best passage in the two models, and scores their rankings by the grades."""

    def __init__(self) -> None:
        self._rankers = _Ranker(), _Ranker()
        self._grades: dict[str, dict[str, float]] = defaultdict(dict)

    def add(self, expected: Array, actual: Array, label: Relevance | None) -> float:
        assert label is not None, "the pairs are their own labels"
        self._grades[label.query][label.passage] = label.grade
        for ranker, answer in zip(self._rankers, (expected, actual), strict=True):
            ranker.add(answer, label)
        return abs(_score(expected) - _score(actual))

    def _rankings(self) -> list[dict[str, list[str]]]:
        """Return each model's rankings, for the queries that have several passages to put in order."""
        rankings = []
        for ranker in self._rankers:
            rankings.append({query: best for query, best in ranker.best().items() if len(best) > 1})
        return rankings

    def agreement(self) -> Agreement:
        before, after = self._rankings()
        same = [best[0] == after[query][0] for query, best in before.items()]
        return Agreement(Measure.RANKINGS, 100 * float(np.mean(same)) if same else None, count=len(same))

    def accuracy(self) -> Sides[Mapping[str, Score]]:
        return Sides(*map(self._scores, self._rankings()))

    def _scores(self, rankings: Mapping[str, list[str]]) -> Mapping[str, Score]:
        """Return one model's nDCG and recall, over the queries that have a relevant passage."""
        rows = []
        for query, best in rankings.items():
            grades = self._grades[query]
            ideal = sorted(filter(None, grades.values()), reverse=True)
            if not ideal:
                continue
            found = [grades.get(passage, 0.0) for passage in best]
            ndcg = _discounted_gain(found) / _discounted_gain(ideal[:_DEPTH])
            recall = np.count_nonzero(found) / len(ideal)
            rows.append((ndcg, recall))
        ndcgs, recalls = np.reshape(rows, (-1, 2)).T
        return ratio_score("ndcg10", ndcgs) | ratio_score("recall10", recalls)
