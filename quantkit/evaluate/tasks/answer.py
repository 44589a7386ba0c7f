"""The span of a context that answers a question. The standard form is [2, tokens]: scores of its start and end."""

import re
import string
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array, Feed, Outputs
from quantkit.evaluate.tasks.statistics import divergence, log_softmax, ratio_score
from quantkit.evaluate.tasks.tag import has_tokens, real_tokens
from quantkit.evaluate.tasks.task import ASKED, POSTPROCESSED, Decoder, Evidence, LabelKind, Task
from quantkit.report.verdict import Agreement, Measure, Score, Sides

# In tokens, as BERT's authors decode.
_LONGEST_ANSWER = 30
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class TrueAnswers:
    # None of them, where the context does not answer the question.
    answers: Sequence[str]
    context_tokens: range
    # The context's words from one token to another.
    text_of: Callable[[int, int], str]
    # Whether the data has any question without an answer, which a model says by pointing at the first token.
    may_abstain: bool


@dataclass(frozen=True)
class _Scores:
    logs: Array
    ids: Array


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    rows = [name for name, each in evidence.arrays.items() if each.ndim == 2 and has_tokens(evidence.feed, each)]
    named = [name for word in ("start", "end") for name in rows if word in name.lower()]
    names = named if len(named) == 2 else rows if asked else []
    if len(names) != 2:
        return None

    def scores(outputs: Outputs, feed: Feed) -> list[Array]:
        batch = np.stack([outputs[name] for name in names], 1)
        return [row[:, real] for row, real in zip(batch, real_tokens(feed, outputs[names[0]].shape), strict=True)]

    return _task(evidence, "it scores where a span starts and ends" if names is named else ASKED, scores)


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    return _task(evidence, POSTPROCESSED, results)


def _task(evidence: Evidence, why: str, scores: Decoder) -> Task:
    def decode(outputs: Outputs, feed: Feed) -> list[_Scores]:
        ids = feed.get("input_ids", next(iter(feed.values())))
        rows = zip(scores(outputs, feed), ids, real_tokens(feed, ids.shape), strict=True)
        return [_Scores(log_softmax(np.reshape(each, (2, -1))), row[real]) for each, row, real in rows]

    def describe(answer: _Scores) -> str:
        start, end = best_span(answer.logs, range(answer.logs.shape[1]))
        read = evidence.read_tokens
        return read(answer.ids[start : end + 1].tolist()) if read else f"tokens {start} to {end}"

    return Task("answer", why, decode, _Tally, LabelKind.ANSWERS, describe, has_distributions=True)


def best_span(logs: Array, tokens: range) -> tuple[int, int]:
    sums = np.add.outer(logs[0, tokens], logs[1, tokens])
    allowed = np.tri(len(sums), k=_LONGEST_ANSWER - 1, dtype=bool) & ~np.tri(len(sums), k=-1, dtype=bool)
    start, end = divmod(int(np.where(allowed, sums, -np.inf).argmax()), len(sums))
    return tokens[start], tokens[end]


def _answer(logs: Array, label: TrueAnswers | None) -> tuple[int, int] | None:
    if label is None:
        return best_span(logs, range(logs.shape[1]))
    if not label.context_tokens:
        return None
    start, end = best_span(logs, label.context_tokens)
    return None if label.may_abstain and logs[:, 0].sum() > logs[0, start] + logs[1, end] else (start, end)


def _words(text: str) -> list[str]:
    """As SQuAD's scorer compares them: in lower case, without punctuation and articles."""
    return re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def match_and_f1(guess: str, answers: Sequence[str]) -> tuple[float, float]:
    """Each against the true answer that suits it best."""
    found, truths = _words(guess), [words for each in answers if (words := _words(each))]
    if not truths:
        return float(not found), float(not found)
    shared = (2 * (Counter(found) & Counter(each)).total() / (len(found) + len(each)) for each in truths)
    return float(found in truths), max(shared)


class _Tally:
    def __init__(self) -> None:
        self._samples = self._same = 0
        self._kl = 0.0
        self._labelled: list[list[tuple[float, float]]] = []

    def add(self, expected: _Scores, actual: _Scores, label: TrueAnswers | None) -> float:
        spans = [_answer(each.logs, label) for each in (expected, actual)]
        kl = float(divergence(expected.logs, actual.logs).mean())
        self._samples += 1
        self._same += spans[0] == spans[1]
        self._kl += kl
        if label is not None:
            self._labelled.append([match_and_f1(label.text_of(*each) if each else "", label.answers) for each in spans])
        return kl + (spans[0] != spans[1])

    def agreement(self) -> Agreement:
        return Agreement(Measure.SPANS, 100 * self._same / self._samples, self._kl / self._samples)

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        if not self._labelled:
            return None
        sides = np.transpose(self._labelled, (1, 2, 0))
        return Sides(*(ratio_score("f1", f1) | ratio_score("exact_match", matches) for matches, f1 in sides))
