"""The next token of a text. A generator follows each sample's tokens through its cache, and gives the logits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from quantkit.core.types import Array, Feed, Outputs
from quantkit.evaluate.tasks.statistics import edit_distance, log_softmax
from quantkit.evaluate.tasks.tag import TokenTally
from quantkit.evaluate.tasks.task import Task
from quantkit.report.verdict import Agreement, Sides

# Logits are compared in pieces, so that no more copies of them are held.
_TOKENS_AT_ONCE = 32


@dataclass(frozen=True)
class Prediction:
    logits: Array
    # The tokens that the logits are to predict.
    tokens: Array
    # What the model writes by itself, where it answers an input.
    answer: Array | None


def generation_task(tokens_of: Callable[[Feed], Array], text_of: Callable[[Sequence[int]], str], evidence: str) -> Task:
    def decode(outputs: Outputs, feed: Feed) -> list[Prediction]:
        return [Prediction(outputs["logits"], tokens_of(feed)[-len(outputs["logits"]) :], outputs.get("answer"))]

    def logits_only(expected: Outputs, actual: Outputs, feed: Feed) -> tuple[Outputs, Outputs]:
        # Adding one number to all of a token's logits changes nothing, so that is no error.
        before, after = (
            {"logits": each["logits"] - each["logits"].mean(-1, keepdims=True)} for each in (expected, actual)
        )
        return before, after

    def describe(prediction: Prediction) -> str:
        return text_of((prediction.logits.argmax(1) if prediction.answer is None else prediction.answer).tolist())

    return Task(
        "generate", evidence, decode, partial(_Tally, text_of), None, describe, logits_only, has_distributions=True
    )


class _Tally:
    def __init__(self, text_of: Callable[[Sequence[int]], str]) -> None:
        self._text_of, self._tokens, self._losses = text_of, TokenTally(), np.zeros(2)
        self._words = self._word_errors = 0

    def add(self, expected: Prediction, actual: Prediction, label: None) -> float:
        changes = []
        for start in range(0, len(expected.logits), _TOKENS_AT_ONCE):
            part = slice(start, start + _TOKENS_AT_ONCE)
            before, after = (log_softmax(each.logits[part]) for each in (expected, actual))
            self._losses -= [each[np.arange(len(each)), expected.tokens[part]].sum() for each in (before, after)]
            changes.append(self._tokens.add(before, after, None))
        errors = 0
        if expected.answer is not None and actual.answer is not None:
            wanted, got = (
                re.findall(r"\w+", self._text_of(each.tolist()).casefold()) for each in (expected.answer, actual.answer)
            )
            errors = edit_distance(wanted, got)
            self._words, self._word_errors = self._words + len(wanted), self._word_errors + errors
        return float(np.mean(changes)) + errors

    def agreement(self) -> Agreement:
        found = self._tokens.agreement()
        perplexity = Sides(*np.exp(np.minimum(self._losses / (found.count or 1), 80)).tolist())
        errors = 100 * self._word_errors / self._words if self._words else None
        return replace(found, perplexity=perplexity, word_error_percent=errors)

    def accuracy(self) -> None:
        return None
