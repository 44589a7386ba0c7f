"""Compare what two runs of a program printed, word by word, with a tolerance for decimal numbers."""

import difflib
import itertools
import math
import os
import re
import statistics
from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array
from quantkit.report.programs import ChangedLine, Cosines, Likeness

# A decimal number may move by this share. That is several times what a good 8-bit model does to a score.
_TOLERANCE = 0.02
# This many decimals in one list are a vector, whose elements share one noise however near to 0 they lie.
_SHORTEST_VECTOR = 16
# An element may move by this share of the vector's median magnitude. Nearly all then agree at the cosine of 0.997 that
# a good 8-bit model gives, nine in ten at 0.99, and three in ten by chance.
_VECTOR_TOLERANCE = 1 / 3
# Longer outputs are aligned this many words at a time, so that the time grows only with their length.
_WINDOW = 2000
# A diff keeps this many lines.
_DIFF_LINES = 20
# It shows `_EXCERPT` characters of each, which start `_LEAD` before the first difference.
_EXCERPT = 54
_LEAD = 16

# Thai, Lao, kana and Chinese characters are written with no spaces, so each counts as a word.
_UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"[^\W{_UNSPACED}]"
# NumPy prints a whole float as `3.`, which is told from the end of a sentence by what follows it.
_FRACTION = r"\.[0-9]+(?:[eE][-+]?[0-9]+)?|[eE][-+][0-9]+|\.(?=[ ,]+-?[0-9]+\.|\s*\])"
# Punctuation is no word, or the commas of a list would agree even where none of its items did.
_TOKEN = re.compile(
    rf"(?P<decimal>(?<![0-9.])-?[0-9]+(?:{_FRACTION})(?!\.?[0-9]))"
    rf"|(?P<word>-?[0-9]+(?:\.[0-9]+){{2,}}|{_LETTER}+|[^\s.,;:!?'\"`()\[\]{{}}])"
    r"|(?P<open>[(\[{])|(?P<close>[)\]}])|(?P<newline>\n)"
)
# Every decimal has this code, and each distinct word has a code of its own from 0 up.
_DECIMAL = -1


@dataclass(frozen=True)
class _Words:
    """These arrays hold one element for each word of a text."""

    codes: Array
    # A word that is no decimal has the value 0.
    values: Array
    tolerances: Array
    offsets: Array

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, part: slice) -> "_Words":
        return _Words(self.codes[part], self.values[part], self.tolerances[part], self.offsets[part])

    def agree_with(self, other: "_Words") -> Array:
        """Tell whether each word agrees with the other's at its place, or a single word with each of the other's."""
        agreeing: Array = (self.codes == other.codes) & (np.abs(self.values - other.values) <= self.tolerances)
        return agreeing


@dataclass(frozen=True)
class _Line:
    """This holds one line of an output, with its words."""

    text: str
    # The offsets of its words count from the start of the output, which lies this far before the line.
    start: int
    words: _Words


@dataclass(frozen=True)
class _Difference:
    """This says how two lines differ, and at which column of each they part."""

    # This is true if all their words agree, so that only spacing, punctuation or a tolerated decimal differs.
    is_slight: bool
    column: int = 0
    other_column: int = 0


def likeness_of(reference: str, other: str) -> Likeness:
    """Measure the share of words on which two outputs agree, which is 100% less the word error rate."""
    identical = reference == other
    if "\0" in reference + other:  # This is binary data, which has no words.
        return Likeness(identical, 0, 100.0 if identical else None, 0, [])
    vocabulary: dict[str, int] = {}
    wanted, wanted_vectors = _words_of(reference, vocabulary)
    if identical:
        return Likeness(True, len(wanted), 100.0 if len(wanted) else None, 0, [])
    got, got_vectors = _words_of(other, vocabulary)
    count = max(len(wanted), len(got))
    percent = max(0.0, 100 * (1 - _word_errors(wanted, got) / count)) if count else None
    changes = _changed_lines(_lines_of(reference, wanted), _lines_of(other, got))
    return Likeness(False, count, percent, len(changes), changes[:_DIFF_LINES], _cosines(wanted_vectors, got_vectors))


def _cosines(wanted: list[Array], got: list[Array]) -> Cosines | None:
    """Compare the vectors of two outputs in order, if both have as many, and of the same lengths."""
    if not wanted or list(map(len, wanted)) != list(map(len, got)):
        return None
    cosines = []
    for vector, other in zip(wanted, got, strict=True):
        cosines.append(float((vector / math.hypot(*vector)) @ (other / math.hypot(*other))))
    return Cosines(len(cosines), statistics.fmean(cosines), min(cosines))


def _words_of(text: str, vocabulary: dict[str, int]) -> tuple[_Words, list[Array]]:
    """Split a text into words and decimals, and list its vectors.

    Whole numbers are words, since they are mostly classes and counts.
    """
    codes: list[int] = []
    values = []
    offsets = []
    # A list of decimals ends at a word, at a bracket, or at the end of a line that lies in no brackets.
    list_ends = [0]
    depth = 0
    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        is_decimal = kind == "decimal" and math.isfinite(float(token[0]))
        if kind in ("decimal", "word"):
            if not is_decimal:
                list_ends.append(len(codes))
            codes.append(_DECIMAL if is_decimal else vocabulary.setdefault(token[0], len(vocabulary)))
            values.append(float(token[0]) if is_decimal else 0.0)
            offsets.append(token.start())
        elif kind == "open":
            depth += 1
        elif kind == "close":
            depth = max(depth - 1, 0)
        if not is_decimal and not (kind == "newline" and depth):
            list_ends.append(len(codes))
    numbers = np.array(values)
    lists = itertools.starmap(slice, itertools.pairwise([*list_ends, len(codes)]))
    vectors = [span for span in lists if _is_vector(numbers[span])]
    words = _Words(np.array(codes, int), numbers, _tolerances(numbers, vectors), np.array(offsets, int))
    return words, [numbers[span] for span in vectors]


def _is_vector(values: Array) -> bool:
    """Tell an embedding from a list of scores or of coordinates, which has no negative numbers."""
    return len(values) >= _SHORTEST_VECTOR and bool(values.min() < 0 < values.max())


def _tolerances(values: Array, vectors: list[slice]) -> Array:
    """Return how far each number may move and still agree."""
    magnitudes = np.abs(values)
    # A score near 0 may move as far as one near 1, unless all that the program prints is smaller than that.
    least_scale = min(1.0, magnitudes.max(initial=0))
    tolerances: Array = _TOLERANCE * np.maximum(magnitudes, least_scale)
    for span in vectors:
        tolerances[span] = np.maximum(_TOLERANCE * magnitudes[span], _VECTOR_TOLERANCE * np.median(magnitudes[span]))
    return tolerances


def _word_errors(wanted: _Words, got: _Words) -> int:
    """Count the words that were changed, added or lost. Past `_WINDOW` words, the count may be above the least."""
    errors = 0
    while len(wanted) > _WINDOW:
        window = wanted[:_WINDOW]
        used = _WINDOW
        if len(got) < _WINDOW or not window.agree_with(got[:_WINDOW]).all():
            distances = _edit_distances(window, got[: 2 * _WINDOW])
            # Of the best places to go on from, take the one that keeps the two outputs most in step.
            best = np.flatnonzero(distances == distances.min())
            used = int(best[np.abs(best - _WINDOW).argmin()])
            errors += int(distances[used])
        wanted = wanted[_WINDOW:]
        got = got[used:]
    return errors + int(_edit_distances(wanted, got)[-1])


def _edit_distances(wanted: _Words, got: _Words) -> Array:
    """Return the Levenshtein distance from `wanted` to each prefix of `got`."""
    columns = np.arange(len(got) + 1)
    row: Array = columns
    for index in range(len(wanted)):
        by_substitution = row[:-1] + ~wanted[index : index + 1].agree_with(got)
        row = np.concatenate([[index + 1], np.minimum(row[1:] + 1, by_substitution)])
        # An insertion costs 1 for each column that it moves right, so a running minimum finds the best of them.
        row = np.minimum.accumulate(row - columns) + columns
    return row


def _lines_of(text: str, words: _Words) -> list[_Line]:
    lines = []
    start = 0
    for line in text.removesuffix("\n").split("\n") if text else ():
        first, last = np.searchsorted(words.offsets, [start, start + len(line)])
        lines.append(_Line(line, start, words[first:last]))
        start += len(line) + 1
    return lines


def _changed_lines(wanted: list[_Line], got: list[_Line]) -> list[ChangedLine]:
    """Return the lines that differ, with those whose words all agree last. Lines are aligned without their decimals."""
    wanted_codes = [line.words.codes.tobytes() for line in wanted]
    got_codes = [line.words.codes.tobytes() for line in got]
    serious: list[ChangedLine] = []
    slight: list[ChangedLine] = []
    for _, start, end, other_start, other_end in difflib.SequenceMatcher(None, wanted_codes, got_codes).get_opcodes():
        pairs = itertools.zip_longest(wanted[start:end], got[other_start:other_end])
        for index, (line, other) in enumerate(pairs, start):
            difference = _first_difference(line, other)
            if difference is None:
                continue
            number = min(index, end) + 1
            changes = slight if difference.is_slight else serious
            excerpt = _excerpt(line, difference.column)
            changes.append(ChangedLine(number, excerpt, _excerpt(other, difference.other_column)))
    return serious + slight


def _first_difference(line: _Line | None, other: _Line | None) -> _Difference | None:
    """Return where two lines part, or None if they are the same. Either may be missing from its output."""
    if line is None or other is None:
        return _Difference(is_slight=False)
    if line.text == other.text:
        return None
    shared = min(len(line.words), len(other.words))
    differing = np.flatnonzero(~line.words[:shared].agree_with(other.words[:shared]))
    if not len(differing) and len(line.words) == len(other.words):
        column = len(os.path.commonprefix([line.text, other.text]))  # noqa: RUF071
        return _Difference(is_slight=True, column=column, other_column=column)
    if not shared:
        return _Difference(is_slight=False)
    word = differing[0] if len(differing) else shared - 1
    column = int(line.words.offsets[word]) - line.start
    other_column = int(other.words.offsets[word]) - other.start
    return _Difference(is_slight=False, column=column, other_column=other_column)


def _excerpt(line: _Line | None, column: int) -> str | None:
    """Cut a long line to the part around a column."""
    if line is None:
        return None
    start = max(0, min(column - _LEAD, len(line.text) - _EXCERPT))
    end = start + _EXCERPT
    return f"{'...' if start else ''}{line.text[start:end]}{'...' if end < len(line.text) else ''}"
