"""This task gives each token a class. The standard form is [tokens, classes] of scores, with no padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from quantkit.core.types import Array, Feed, Outputs
from quantkit.evaluate.tasks.statistics import are_probabilities, divergence, log_probabilities, ratio_score
from quantkit.evaluate.tasks.task import ASKED, POSTPROCESSED, Decoder, Evidence, LabelKind, Task
from quantkit.report.verdict import Agreement, Measure, Score, Sides


def real_tokens(feed: Feed, shape: tuple[int, ...]) -> Array:
    """Return which of a batch's tokens are not padding."""
    masks = (array for name, array in feed.items() if "mask" in name.lower() and array.shape == shape[:2])
    real: Array = next(masks, np.ones(shape[:2])) != 0
    return real


def has_tokens(feed: Feed, output: Array) -> bool:
    """Return whether an output's first two axes are those of an integer input, such as the token ids."""
    return any(array.dtype.kind in "iu" and array.shape == output.shape[:2] for array in feed.values())


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    """Return the task if the first output scores the classes of each input token, or if it is asked for."""
    name = evidence.first(3)
    if name is None or not evidence.has_one_width(name, -1):
        return None
    probabilities = are_probabilities(evidence.rows(name))
    why = evidence.head("TokenClassification", "MaskedLM") if "hidden" not in name else None
    if not why and (probabilities or name == "logits"):
        why = "it scores each token's classes"
    if not (asked or (why and has_tokens(evidence.feed, evidence.arrays[name]))):
        return None

    def scores(outputs: Outputs, feed: Feed) -> list[Array]:
        return [row[real] for row, real in zip(outputs[name], real_tokens(feed, outputs[name].shape), strict=True)]

    return replace(_task(evidence, why or ASKED, scores, probabilities), outputs=(name,))


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    feed, outputs = evidence.runs[0]
    return _task(evidence, POSTPROCESSED, results, are_probabilities(np.asarray(results(outputs, feed)[0])))


def _task(evidence: Evidence, why: str, scores: Decoder, probabilities: bool) -> Task:
    """Build the task around a decoder that gives the standard form, as logits or as probabilities."""
    names = dict(enumerate(evidence.class_names))

    def decode(outputs: Outputs, feed: Feed) -> list[Array]:
        return [log_probabilities(np.asarray(row), probabilities) for row in scores(outputs, feed)]

    def describe(logs: Array) -> str:
        return " ".join(names.get(best, str(best)) for best in logs.argmax(-1).ravel().tolist())

    return Task("tag", why, decode, partial(_EntityTally, names), LabelKind.TAGS, describe, has_distributions=True)


class TokenTally:
    """The tally counts the tokens whose top class stays the same, and sums their KL divergence."""

    def __init__(self) -> None:
        self._tokens = 0
        self._same = 0
        self._kl = 0.0

    def add(self, expected: Array, actual: Array, label: Any) -> float:
        same = expected.argmax(-1) == actual.argmax(-1)
        kl = float(divergence(expected, actual).sum())
        self._tokens += same.size
        self._same += int(same.sum())
        self._kl += kl
        return float((~same).sum() + kl) / max(same.size, 1)

    def agreement(self) -> Agreement:
        if not self._tokens:
            return Agreement(Measure.TOKENS, None)
        return Agreement(Measure.TOKENS, 100 * self._same / self._tokens, self._kl / self._tokens, self._tokens)

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        return None


@dataclass(frozen=True)
class WordTags:
    """These are a sentence's true tags. A model's tag for a word is that of the word's first token."""

    tags: Sequence[str]
    # Only the words that fit into the model's input have one.
    first_tokens: Sequence[int]


def entities(tags: Sequence[str]) -> set[tuple[int, int, str]]:
    """Return each entity's first word, last word and type, as CoNLL's scorer reads IOB1, IOB2, IOBES and BILOU."""
    found: list[tuple[int, int, str]] = []
    # This is the type of the entity that the next word could continue.
    open_type = None
    for place, tag in enumerate(tags):
        if tag == "O":
            open_type = None
            continue
        has_prefix = tag[1:2] == "-"
        prefix = tag[0] if has_prefix else "I"
        entity_type = tag[2:] if has_prefix else tag
        first_word = place
        if entity_type == open_type and prefix in "IEL":
            first_word, _, _ = found.pop()
        found.append((first_word, place, entity_type))
        open_type = entity_type if prefix in "BI" else None
    return set(found)


class _EntityTally(TokenTally):
    """This tally also scores both models' entities against the true ones, by F1."""

    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self._names = names
        # Each sentence has each model's F1 as a fraction: twice the right entities, over the true and the found ones.
        self._counts: list[list[tuple[int, int]]] = []

    def add(self, expected: Array, actual: Array, label: WordTags | None) -> float:
        if label is not None:
            truth = entities(label.tags)
            counts = []
            for logs in (expected, actual):
                guesses = logs[list(label.first_tokens)].argmax(-1).tolist()
                found = entities([self._names.get(guess, "O") for guess in guesses])
                counts.append((2 * len(truth & found), len(truth) + len(found)))
            self._counts.append(counts)
        return super().add(expected, actual, None)

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        if not self._counts:
            return None
        return Sides(*(ratio_score("entity_f1", *side) for side in np.transpose(self._counts, (1, 2, 0))))
