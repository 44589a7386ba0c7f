"""How closely one output follows the float model's, pooled over samples in constant memory."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.core.types import Array
from quantkit.report.verdict import Answers, OutputFigures, WorstSlice

# JSON has no infinity, so an exact match reads as this.
EXACT_DB = 200.0
COLLAPSED_DB = 3.0
_MOST_SLICES = 2048
_FEWEST_SLICE_VALUES = 64
# A slice whose peak is below both is as good as zero, like the score of a class that never appears.
_NEGLIGIBLE, _NEGLIGIBLE_SHARE = 0.02, 1e-3
# A slice has collapsed if it is lost in this share of the runs, and had a peak of this size, or this share of the top.
_MOSTLY, _CLEAR = 0.75, 0.25
# Along an axis this short, each slice is a quantity of its own, such as a box's score or a picture's colour.
_MOST_QUANTITIES = 16
# The runtime's float-minimum masks say nothing by their size.
_LARGEST_SIGNAL = 1e15
# A label that changes moves by about twice the variance, squared. Pixels or durations move by less than this share.
_NEAR_SHARE = 0.1


def decibels(signal: float, noise: float) -> float:
    if noise <= 0:
        return EXACT_DB
    if not (signal > 0 and math.isfinite(noise)):
        return -EXACT_DB
    return min(max(10 * math.log10(signal / noise), -EXACT_DB), EXACT_DB)


class _WholeNumbers:
    """An output of whole numbers, whatever its type. It holds labels, unless its changes are small steps."""

    def __init__(self) -> None:
        self.count = 0
        self.same = 0
        self._sum = 0.0
        self._squares = 0.0
        self._squared_error = 0.0

    def add(self, expected: Array, actual: Array) -> None:
        self.count += expected.size
        self.same += int(np.count_nonzero(expected == actual))
        if expected.dtype.kind in "iuf":
            values = expected.astype(np.float64)
            self._sum += float(values.sum())
            self._squares += float(np.square(values).sum())
            self._squared_error += float(np.square(values - actual).sum())

    @property
    def are_labels(self) -> bool:
        variance = self._squares / self.count - (self._sum / self.count) ** 2
        return self._squared_error >= _NEAR_SHARE * variance * (self.count - self.same)


def is_whole(values: Any) -> bool:
    if not isinstance(values, np.ndarray):
        return False
    if values.dtype.kind != "f":
        return True
    # The first value spares most outputs the test of all the others.
    return all(np.array_equal(each, np.rint(each)) for each in (values.flat[:1], values))


class OutputFidelity:
    def __init__(self, name: str) -> None:
        self._name = name
        self._signal = self._noise = self._product = 0.0
        self._new_non_finite = self._matching = self._total = 0
        # NaN and +inf in the float model's own output, against which nothing can be measured.
        self.float_non_finite = 0
        self._comparable = True
        self._length_changes = 0
        # None once a value has been a fraction.
        self._whole: _WholeNumbers | None = _WholeNumbers()
        self._ranked_rows = 0
        self._lost_rows = 0
        # By axis: each slice's signal, noise and peak, the runs in which it is lost, and the runs. An axis whose size
        # varies is dropped.
        self._slices: dict[int, Array | None] = {}

    def add(self, expected: Any, actual: Any) -> None:
        if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):  # a sequence or a map
            if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
                for pair in zip(expected, actual, strict=True):
                    self.add(*pair)
            elif isinstance(expected, dict) and isinstance(actual, dict):
                self.add(np.array(list(expected.values())), np.array([actual.get(key, 0) for key in expected]))
            elif isinstance(expected, list) and isinstance(actual, list):
                self._length_changes += 1
            else:
                self._count(int(expected is None and actual is None), 1)
        elif expected.dtype.kind == "f" and expected.shape == actual.shape:
            self._add_floats(expected.astype(np.float32, copy=False), actual.astype(np.float32, copy=False))
        elif expected.dtype.kind == "f" and (broken := _undefined(expected)):
            self.float_non_finite += broken
        elif expected.shape == actual.shape:
            self._count(int((expected == actual).sum()), expected.size)
            self._add_whole(expected, actual)
        else:
            self._length_changes += 1

    def add_ranked_rows(self, rows: int, lost: int) -> None:
        self._ranked_rows += rows
        self._lost_rows += lost

    def _add_whole(self, expected: Array, actual: Array) -> None:
        if self._whole and is_whole(expected) and is_whole(actual):
            self._whole.add(expected, actual)
        else:
            self._whole = None

    def _count(self, matching: int, total: int) -> None:
        self._comparable = False
        self._matching, self._total = self._matching + matching, self._total + total

    def _add_floats(self, expected: Array, actual: Array) -> None:
        if not expected.size:
            return
        size = np.abs(expected)
        if not (size.max() < _LARGEST_SIGNAL and np.abs(actual).max() < _LARGEST_SIGNAL):
            signal, broken = size < _LARGEST_SIGNAL, ~(np.abs(actual) < _LARGEST_SIGNAL)
            self.float_non_finite += _undefined(expected)
            self._new_non_finite += int((signal & broken).sum())
            # Where float has a mask, so must the other.
            if lost := int((~signal & ~(broken & (np.sign(actual) == np.sign(expected)))).sum()):
                self._count(-lost, 0)
            expected, actual = np.where(signal, expected, 0), np.where(signal & ~broken, actual, 0)
            size = np.abs(expected)
        self._add_whole(expected, actual)
        error = actual - expected
        self._matching += int(np.count_nonzero(np.abs(error) <= 0.02 * size + 0.01))
        self._total += expected.size
        powers = np.square(expected), np.square(error)
        self._signal += float(powers[0].sum(dtype=np.float64))
        self._noise += float(powers[1].sum(dtype=np.float64))
        self._product += float((expected * error).sum(dtype=np.float64))
        for axis in range(1, expected.ndim):
            known = self._slices.get(axis, np.zeros((5, expected.shape[axis])))
            if known is None or known.shape[1] != expected.shape[axis] or not 1 < known.shape[1] <= _MOST_SLICES:
                self._slices[axis] = None
                continue
            others = tuple(other for other in range(expected.ndim) if other != axis)
            own_signal, own_noise = (power.sum(others) for power in powers)
            known[[0, 1, 3, 4]] += [own_signal, own_noise, 2 * own_noise > own_signal, np.ones_like(own_noise)]
            known[2] = np.maximum(known[2], size.max(others))
            self._slices[axis] = known

    def sums(self) -> Array:
        """Return the running sums from which `figures_of` works."""
        whole = self._whole or _WholeNumbers()
        counts = (self._matching, self._total, whole.same, whole.count, self._lost_rows, self._ranked_rows)
        return np.array([self._signal, self._noise, *counts])

    def figures_of(self, sums: Array) -> OutputFigures:
        """Return the figures of a share of the samples, from what they added to the sums."""
        signal, noise, matching, total = sums[:4].tolist()
        counts = self._answers_of(sums)
        if self._comparable:
            return replace(counts, sqnr_db=decibels(signal, noise) if signal else None)
        return replace(counts, match_percent=100 * matching / total if total else None)

    def _answers_of(self, sums: Array) -> OutputFigures:
        same, count, lost_rows, rows = map(int, sums[4:])
        has_labels = bool(count and self._whole and self._whole.are_labels)
        if not rows:
            return OutputFigures(self._name, answers=Answers(count, same) if has_labels else None)
        # A row that is kept, but with another label, is another answer too.
        same_rows = round((rows - lost_rows) * (same / count if has_labels else 1))
        kept_percent = 100 * (rows - lost_rows) / rows
        return OutputFigures(self._name, kept_rows_percent=kept_percent, answers=Answers(rows, same_rows))

    def figures(self) -> OutputFigures:
        answers = self._answers_of(self.sums())
        counts = replace(answers, new_non_finite=self._new_non_finite, float_non_finite=self.float_non_finite)
        if self._length_changes:
            return replace(counts, length_changes=self._length_changes)
        is_silent = self._comparable and not (self._signal or self._noise or self._new_non_finite)
        if self.float_non_finite or not self._total or is_silent:
            return counts
        if not self._comparable:
            return replace(counts, match_percent=100 * self._matching / self._total)
        energy = self._signal * (self._signal + 2 * self._product + self._noise)
        cosine = (self._signal + self._product) / math.sqrt(energy) if energy > 0 else float(self._noise == 0)
        sqnr = -EXACT_DB if self._new_non_finite else decibels(self._signal, self._noise)
        return replace(counts, sqnr_db=sqnr, cosine=cosine, worst_slice=self._worst_slice())

    def _worst_slice(self) -> WorstSlice | None:
        found = []
        for axis, sums in self._slices.items():
            if sums is None or self._total < _FEWEST_SLICE_VALUES * sums.shape[1]:
                continue
            signal, noise, peak, lost, runs = sums
            telling = np.flatnonzero((peak > min(_NEGLIGIBLE, _NEGLIGIBLE_SHARE * peak.max())) & (signal > 0))
            collapsed = (lost >= _MOSTLY * runs) & (2 * noise > signal) & (peak >= min(_CLEAR, _CLEAR * peak.max()))
            if collapsed[telling].any():
                telling = telling[collapsed[telling]]
            if telling.size:
                index = int(telling[np.argmax(noise[telling] / signal[telling])])
                is_collapsed = bool(collapsed[index])
                is_essential = is_collapsed and (len(signal) <= _MOST_QUANTITIES or 2 * len(telling) > len(signal))
                sqnr = decibels(signal[index], noise[index])
                found.append(WorstSlice(axis, index, sqnr, is_collapsed, is_essential))
        return min(found, key=lambda each: (not each.is_essential, not each.collapsed, each.sqnr_db), default=None)


def _undefined(values: Array) -> int:
    return int((np.isnan(values) | np.isposinf(values)).sum())
