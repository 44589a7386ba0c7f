"""This task finds the span of a context that answers a question.

The standard form is [2, tokens]: each token's score as the start of the span, and as its end.
"""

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

# BERT's authors allow an answer this many tokens.
_LONGEST_ANSWER = 30
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class TrueAnswers:
    """The true answers of one question come with what is needed to compare a span of tokens with them."""

    # This is empty if the context does not answer the question.
    answers: Sequence[str]
    context_tokens: range
    # This returns the context's words from one token to another.
    text_of: Callable[[int, int], str]
    # If the data has any question without an answer, a model may abstain by pointing at the first token.
    may_abstain: bool


@dataclass(frozen=True)
class _Scores:
    # These are the log-probabilities of the start and the end, as [2, tokens].
    logs: Array
    ids: Array


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    """Return the task if two outputs score each token and are named for a start and an end, or if it is asked for."""
    per_token = [
        name for name, output in evidence.arrays.items() if output.ndim == 2 and has_tokens(evidence.feed, output)
    ]
    starts = [name for name in per_token if "start" in name.lower()]
    ends = [name for name in per_token if "end" in name.lower()]
    if len(starts) + len(ends) == 2:
        names = starts + ends
        why = "it scores where a span starts and ends"
    elif asked and len(per_token) == 2:
        names = per_token
        why = ASKED
    else:
        return None

    def scores(outputs: Outputs, feed: Feed) -> list[Array]:
        batch = np.stack([outputs[name] for name in names], 1)
        return [row[:, real] for row, real in zip(batch, real_tokens(feed, outputs[names[0]].shape), strict=True)]

    return _task(evidence, why, scores)


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    return _task(evidence, POSTPROCESSED, results)


def _task(evidence: Evidence, why: str, scores: Decoder) -> Task:
    """Build the task around a decoder that gives the standard form."""

    def decode(outputs: Outputs, feed: Feed) -> list[_Scores]:
        ids = feed.get("input_ids", next(iter(feed.values())))
        rows = zip(scores(outputs, feed), ids, real_tokens(feed, ids.shape), strict=True)
        return [_Scores(log_softmax(np.reshape(logits, (2, -1))), row_ids[real]) for logits, row_ids, real in rows]

    def describe(answer: _Scores) -> str:
        start, end = best_span(answer.logs, range(answer.logs.shape[1]))
        read = evidence.read_tokens
        return read(answer.ids[start : end + 1].tolist()) if read else f"tokens {start} to {end}"

    return Task("answer", why, decode, _Tally, LabelKind.ANSWERS, describe, has_distributions=True)


def best_span(logs: Array, tokens: range) -> tuple[int, int]:
    """Return the first and last token of the likeliest span among `tokens` that is not too long."""
    # Rows are starts and columns are ends.
    span_scores = np.add.outer(logs[0, tokens], logs[1, tokens])
    count = len(span_scores)
    is_short_enough = np.tri(count, k=_LONGEST_ANSWER - 1, dtype=bool)
    ends_before_start = np.tri(count, k=-1, dtype=bool)
    best = int(np.where(is_short_enough & ~ends_before_start, span_scores, -np.inf).argmax())
    start, end = divmod(best, count)
    return tokens[start], tokens[end]


def _chosen_span(logs: Array, label: TrueAnswers | None) -> tuple[int, int] | None:
    """Return the span that a model chooses, or None if it abstains. A label confines the span to the context."""
    if label is None:
        return best_span(logs, range(logs.shape[1]))
    if not label.context_tokens:
        return None
    start, end = best_span(logs, label.context_tokens)
    no_answer_score = logs[:, 0].sum()
    if label.may_abstain and no_answer_score > logs[0, start] + logs[1, end]:
        return None
    return start, end


def _words(text: str) -> list[str]:
    """Return the words as SQuAD's scorer compares them: in lower case, without punctuation and articles."""
    return re.sub(r"\b(?:an?|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def match_and_f1(guess: str, answers: Sequence[str]) -> tuple[float, float]:
    """Return SQuAD's exact match and F1 of a guess, each against the true answer that suits it best."""
    guessed = _words(guess)
    truths = [words for words in map(_words, answers) if words]
    if not truths:
        # Only an empty guess is right for a question that has no answer.
        score = 0.0 if guessed else 1.0
        return score, score
    best_f1 = 0.0
    for truth in truths:
        shared = (Counter(guessed) & Counter(truth)).total()
        best_f1 = max(best_f1, 2 * shared / (len(guessed) + len(truth)))
    return float(guessed in truths), best_f1


class _Tally:
    """The tally counts the spans that stay the same, and scores both models' spans against the true answers."""

    def __init__(self) -> None:
        self._samples = 0
        self._same = 0
        self._kl = 0.0
        # Each labelled sample has an exact match and an F1 for each model.
        self._labelled: list[list[tuple[float, float]]] = []

    def add(self, expected: _Scores, actual: _Scores, label: TrueAnswers | None) -> float:
        float_span = _chosen_span(expected.logs, label)
        quantized_span = _chosen_span(actual.logs, label)
        kl = float(divergence(expected.logs, actual.logs).mean())
        self._samples += 1
        self._kl += kl
        if label is not None:
            guesses = [label.text_of(*span) if span else "" for span in (float_span, quantized_span)]
            self._labelled.append([match_and_f1(guess, label.answers) for guess in guesses])
        if float_span == quantized_span:
            self._same += 1
            return kl
        return kl + 1

    def agreement(self) -> Agreement:
        return Agreement(Measure.SPANS, 100 * self._same / self._samples, self._kl / self._samples)

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        if not self._labelled:
            return None
        by_model = np.transpose(self._labelled, (1, 2, 0))
        return Sides(*(ratio_score("f1", f1) | ratio_score("exact_match", matches) for matches, f1 in by_model))
