"""This task reads text from a class for each step, as OCR and wav2vec2 give it. The standard form is the text."""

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
_CERTAINTY = 0.8
_BLANK_SHARE = 0.2
# It gives a symbol for a step or two. A class that lasts longer than this marks a segment, such as a speaker's turn.
_LONGEST_SPIKE = 4
# Without a vocabulary, an answer is the classes' numbers.
Reading = str | tuple[int, ...]


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    """Return the task if config.json or the first output's scores show a CTC model, or if it is asked for."""
    name = evidence.first(3)
    if name is None or not evidence.has_one_width(name, -1):
        return None
    rows = evidence.rows(name)
    classes = rows.shape[1]
    wins = np.bincount(rows.argmax(1), minlength=classes)
    why = evidence.head("CTC")
    if why:
        blank = int(evidence.config.get("pad_token_id") or 0)
    else:
        # The blank is the first class or the last, whichever wins more steps.
        blank = 0 if wins[0] >= wins[-1] else classes - 1
        if _has_ctc_scores(rows, wins, blank) and (evidence.vocabulary or _reads_text(evidence, name, blank)):
            why = f"each step is sure of one of {classes:,} classes, and many are blank"
    if not asked and (not why or has_tokens(evidence.feed, evidence.arrays[name])):
        return None
    symbols = _symbols(evidence.vocabulary, classes, blank)
    shape = evidence.arrays[name].shape
    batch_size = next((len(array) for array in evidence.feed.values() if array.ndim), 1)
    has_steps_first = shape[0] != batch_size and shape[1] == batch_size

    def read(scores: Array) -> Reading:
        """Decode greedily: take each step's best class, merge repeats and drop the blanks."""
        numbers = [number for number, _ in groupby(scores.argmax(1).tolist()) if number != blank]
        return "".join(symbols[number] for number in numbers).strip() if symbols else tuple(numbers)

    def decode(outputs: Outputs, feed: Feed) -> list[Reading]:
        batch = outputs[name].swapaxes(0, 1) if has_steps_first else outputs[name]
        return list(map(read, batch))

    return Task("ctc", why or ASKED, decode, _Tally, LabelKind.TEXT, _describe, outputs=(name,))


def _has_ctc_scores(rows: Array, wins: Array, blank: int) -> bool:
    """Return whether the usual step is sure of its class and many are blank. `wins` counts each class's steps."""
    probabilities = are_probabilities(rows)
    is_sure = np.median(np.exp(log_probabilities(rows, probabilities).max(1))) >= _CERTAINTY
    is_normalised = probabilities or are_probabilities(np.exp(np.minimum(rows, 1)))
    # Values that only look like sure logits, such as a box's pixels, have the same few columns win every step.
    is_plausible = is_normalised or np.count_nonzero(wins) > 3
    has_blanks = wins[blank] >= _BLANK_SHARE * len(rows)
    return bool(is_sure and is_plausible and has_blanks)


def _reads_text(evidence: Evidence, name: str, blank: int) -> bool:
    """Tell a sequence of symbols from a detector's anchors or a recording's frames, which are mostly background too."""
    shape = evidence.arrays[name].shape
    other_shapes = (output.shape for other, output in evidence.arrays.items() if other != name)
    if (*shape[:2], 4) in other_shapes:
        # Each step has a box, as a detector's anchors do.
        return False
    if image_shape(evidence.feed) and max(shape[:2]) > max(image_size(evidence.feed)):
        # The steps of OCR run along one side of the image, so there cannot be more of them than pixels.
        return False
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
    """Return each class's symbol. A list may leave out the blank, and PaddleOCR's also the space at the end."""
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
    """The tally sums edit distances: of the quantized model's text from float's, and of both from the true text."""

    def __init__(self) -> None:
        self._errors = 0
        self._length = 0
        # Each labelled sample has the true text's length, and each model's errors.
        self._labelled: list[tuple[int, int, int]] = []

    def add(self, expected: Reading, actual: Reading, label: str | None) -> float:
        errors = edit_distance(expected, actual)
        self._errors += errors
        self._length += len(expected)
        if label is not None:
            if not isinstance(expected, str):
                raise UsageError("True texts can only be compared given the model's symbols. Pass --vocabulary FILE.")
            # An accent may be stored with its letter, or after it.
            truth = normalize("NFC", str(label))
            float_errors = edit_distance(truth, normalize("NFC", expected))
            quantized_errors = edit_distance(truth, normalize("NFC", str(actual)))
            self._labelled.append((len(truth), float_errors, quantized_errors))
        return errors / (len(expected) + 1)

    def agreement(self) -> Agreement:
        return Agreement(Measure.CHARACTERS, _percent_correct(self._errors, self._length), count=self._length)

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        if not self._labelled:
            return None
        lengths, float_errors, quantized_errors = np.array(self._labelled).T

        def score(errors: Array) -> dict[str, Score]:
            def percent(weights: Array) -> float | None:
                return _percent_correct(float(errors @ weights), float(lengths @ weights))

            return resampled_score("characters", percent, len(lengths))

        return Sides(score(float_errors), score(quantized_errors))


def _percent_correct(errors: float, length: float) -> float | None:
    """Return 100 less the character error rate, and at least 0."""
    return max(100 * (1 - float(errors / length)), 0.0) if length else None
