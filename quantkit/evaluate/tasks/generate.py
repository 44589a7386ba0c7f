"""This task predicts a text's next token. A generator feeds each sample through its cache, and gives the logits."""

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
# A ruined model's loss is capped at this many nats a token, so that its perplexity stays finite.
_LARGEST_LOSS = 80


@dataclass(frozen=True)
class Prediction:
    logits: Array
    # The logits are to predict these tokens.
    tokens: Array
    # This is what the model writes by itself, where it answers an input.
    answer: Array | None


def generation_task(tokens_of: Callable[[Feed], Array], text_of: Callable[[Sequence[int]], str], evidence: str) -> Task:
    """Return the task of a generator. `tokens_of` gives a sample's tokens, and `text_of` turns tokens into text."""

    def decode(outputs: Outputs, feed: Feed) -> list[Prediction]:
        logits = outputs["logits"]
        return [Prediction(logits, tokens_of(feed)[-len(logits) :], outputs.get("answer"))]

    def align(expected: Outputs, actual: Outputs, feed: Feed) -> tuple[Outputs, Outputs]:
        return _centred_logits(expected), _centred_logits(actual)

    def describe(prediction: Prediction) -> str:
        tokens = prediction.logits.argmax(1) if prediction.answer is None else prediction.answer
        return text_of(tokens.tolist())

    tally = partial(_Tally, text_of)
    return Task("generate", evidence, decode, tally, describe=describe, align=align, has_distributions=True)


def _centred_logits(outputs: Outputs) -> Outputs:
    """Return the logits alone, less each token's mean, since adding one number to all of them is no error."""
    logits = outputs["logits"]
    return {"logits": logits - logits.mean(-1, keepdims=True)}


class _Tally:
    """The tally sums the agreement on next tokens, each model's perplexity, and the word errors of free answers."""

    def __init__(self, text_of: Callable[[Sequence[int]], str]) -> None:
        self._text_of = text_of
        self._tokens = TokenTally()
        # These are the summed negative log-likelihoods of the float model and of the quantized one.
        self._losses = np.zeros(2)
        self._words = 0
        self._word_errors = 0

    def add(self, expected: Prediction, actual: Prediction, label: None) -> float:
        changes = []
        for start in range(0, len(expected.logits), _TOKENS_AT_ONCE):
            part = slice(start, start + _TOKENS_AT_ONCE)
            float_logs = log_softmax(expected.logits[part])
            quantized_logs = log_softmax(actual.logits[part])
            true_tokens = expected.tokens[part]
            self._losses -= [logs[np.arange(len(logs)), true_tokens].sum() for logs in (float_logs, quantized_logs)]
            changes.append(self._tokens.add(float_logs, quantized_logs, None))
        word_errors = 0
        if expected.answer is not None and actual.answer is not None:
            float_words = self._words_of(expected.answer)
            word_errors = edit_distance(float_words, self._words_of(actual.answer))
            self._words += len(float_words)
            self._word_errors += word_errors
        return float(np.mean(changes)) + word_errors

    def _words_of(self, tokens: Array) -> list[str]:
        return re.findall(r"\w+", self._text_of(tokens.tolist()).casefold())

    def agreement(self) -> Agreement:
        agreement = self._tokens.agreement()
        mean_losses = self._losses / (agreement.count or 1)
        perplexity = Sides(*np.exp(np.minimum(mean_losses, _LARGEST_LOSS)).tolist())
        word_error_percent = 100 * self._word_errors / self._words if self._words else None
        return replace(agreement, perplexity=perplexity, word_error_percent=word_error_percent)

    def accuracy(self) -> None:
        return None
