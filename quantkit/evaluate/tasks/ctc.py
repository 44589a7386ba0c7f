"""Text from a class for each step, as OCR and wav2vec2 give it. The standard form is the text."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from unicodedata import normalize

import numpy as np

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.types import Array, Feed, Outputs
from quantkit.evaluate.tasks.box_layouts import image_shape, image_size
from quantkit.evaluate.tasks.statistics import are_probabilities, edit_distance, log_probabilities, resampled_score
from quantkit.evaluate.tasks.tag import has_tokens
from quantkit.evaluate.tasks.task import ASKED, POSTPROCESSED, Decoder, Evidence, LabelKind, Task
from quantkit.report.verdict import Agreement, Measure, Score, Sides

# A trained CTC model is sure of its usual step, and calls many of them blank.
_CERTAINTY, _BLANK_SHARE = 0.8, 0.2
# It gives a symbol for a step or two. A class that lasts longer than this marks a stretch, such as a speaker's turn.
_LONGEST_SPIKE = 4
# Without a vocabulary, an answer is the classes' numbers.
Reading = str | tuple[int, ...]


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    if (name := evidence.first(3)) is None or not evidence.has_one_width(name, -1):
        return None
    rows, shape = evidence.rows(name), evidence.arrays[name].shape
    batch = next((len(array) for array in evidence.feed.values() if array.ndim), 1)
    steps_first, classes = shape[0] != batch == shape[1], rows.shape[1]
    wins, why = np.bincount(rows.argmax(1), minlength=classes), evidence.head("CTC")
    blank = int(evidence.config.get("pad_token_id") or 0) if why else 0 if wins[0] >= wins[-1] else classes - 1
    sure = np.median(np.exp(log_probabilities(rows, are_probabilities(rows)).max(1))) >= _CERTAINTY
    # Logits that only look sure, such as a box's pixels, would have one class win every step.
    plausible = are_probabilities(rows) or are_probabilities(np.exp(np.minimum(rows, 1))) or np.count_nonzero(wins) > 3
    has_blanks = wins[blank] >= _BLANK_SHARE * len(rows)
    if not why and sure and plausible and has_blanks and (evidence.vocabulary or _reads_text(evidence, name, blank)):
        why = f"each step is sure of one of {classes:,} classes, and many are blank"
    if not asked and (not why or has_tokens(evidence.feed, evidence.arrays[name])):
        return None
    symbols = _symbols(evidence.vocabulary, classes, blank)

    def read(scores: Array) -> Reading:
        best = [each for each, _ in groupby(scores.argmax(1).tolist()) if each != blank]
        return "".join(symbols[each] for each in best).strip() if symbols else tuple(best)

    def decode(outputs: Outputs, feed: Feed) -> list[Reading]:
        return list(map(read, outputs[name].swapaxes(0, 1) if steps_first else outputs[name]))

    return Task("ctc", why or ASKED, decode, _Tally, LabelKind.TEXT, _describe, outputs=(name,))


def _reads_text(evidence: Evidence, name: str, blank: int) -> bool:
    """Tell a sequence of symbols from a detector's anchors or a recording's frames, which are mostly background too."""
    shape = evidence.arrays[name].shape
    others = (each.shape for other, each in evidence.arrays.items() if other != name)
    if (*shape[:2], 4) in others:
        return False  # each step has a box
    if image_shape(evidence.feed) and max(shape[:2]) > max(image_size(evidence.feed)):
        return False  # steps run along one side of an image
    winners = evidence.rows(name).argmax(1).tolist()
    spikes = [(symbol, len(list(steps))) for symbol, steps in groupby(winners) if symbol != blank]
    has_symbols = len({symbol for symbol, _ in spikes}) > 1
    return has_symbols and bool(np.median([length for _, length in spikes]) <= _LONGEST_SPIKE)


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    def decode(outputs: Outputs, feed: Feed) -> list[Reading]:
        texts = results(outputs, feed)
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("it must be a string")
        return texts

    return Task("ctc", POSTPROCESSED, decode, _Tally, LabelKind.TEXT, _describe)


def _symbols(vocabulary: Sequence[str] | Mapping[int, str], classes: int, blank: int) -> list[str]:
    """A list may leave out the blank, and PaddleOCR's also the space that comes last."""
    symbols = list(map(str, vocabulary))
    if symbols and not 0 <= classes - len(symbols) <= 2:
        raise QuantkitError(
            f"The vocabulary has {len(symbols):,} symbols, but the model has {classes:,} classes. "
            f"Pass its own with --vocabulary."
        )
    if isinstance(vocabulary, Mapping):
        return [vocabulary.get(number, "") for number in range(classes)]
    if len(symbols) == classes - 2:
        symbols.append(" ")
    if len(symbols) == classes - 1:
        symbols.insert(blank, "")
    return symbols


def _describe(reading: Reading) -> str:
    return reading if isinstance(reading, str) else " ".join(map(str, reading))


class _Tally:
    def __init__(self) -> None:
        self._errors = self._length = 0
        # For each labelled sample: the true text's length, and each model's errors.
        self._labelled: list[tuple[int, int, int]] = []

    def add(self, expected: Reading, actual: Reading, label: str | None) -> float:
        errors = edit_distance(expected, actual)
        self._errors, self._length = self._errors + errors, self._length + len(expected)
        if label is not None:
            if not isinstance(expected, str):
                raise UsageError("True texts can only be compared given the model's symbols. Pass --vocabulary FILE.")
            # An accent may be stored with its letter, or after it.
            truth, before, after = (normalize("NFC", str(each)) for each in (label, expected, actual))
            self._labelled.append((len(truth), edit_distance(truth, before), edit_distance(truth, after)))
        return errors / (len(expected) + 1)

    def agreement(self) -> Agreement:
        return Agreement(Measure.CHARACTERS, _percent(self._errors, self._length), count=self._length)

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        if not self._labelled:
            return None
        lengths, *sides = np.array(self._labelled).T

        def score(errors: Array) -> dict[str, Score]:
            return resampled_score(
                "characters", lambda weights: _percent(float(errors @ weights), float(lengths @ weights)), len(lengths)
            )

        return Sides(*map(score, sides))


def _percent(errors: float, length: float) -> float | None:
    return max(100 * (1 - float(errors / length)), 0.0) if length else None
