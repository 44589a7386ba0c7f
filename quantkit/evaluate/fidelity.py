"""How closely one output follows the float model's, pooled over samples in constant memory."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.core.types import Array
from quantkit.report.verdict import OutputFigures, WorstSlice

# JSON has no infinity, so an exact match reads as this.
EXACT_DB = 200.0
COLLAPSED_DB = 3.0
_MOST_SLICES = 2048
_FEWEST_SLICE_VALUES = 64
# A slice whose peak is below both is as good as zero, like the score of a class that never appears.
_NEGLIGIBLE, _NEGLIGIBLE_SHARE = 0.02, 1e-3
# A slice has collapsed if it is lost in this share of the runs, and had a peak of this size, or this share of the top.
_MOSTLY, _CLEAR = 0.75, 0.25
# The runtime's float-minimum masks say nothing by their size.
_LARGEST_SIGNAL = 1e15


def decibels(signal: float, noise: float) -> float:
    if noise <= 0:
        return EXACT_DB
    if not (signal > 0 and math.isfinite(noise)):
        return -EXACT_DB
    return min(max(10 * math.log10(signal / noise), -EXACT_DB), EXACT_DB)


class OutputFidelity:
    def __init__(self, name: str) -> None:
        self._name = name
        self._signal = self._noise = self._product = 0.0
        self._new_non_finite = self._matching = self._total = 0
        # NaN and +inf in the float model's own output, against which nothing can be measured.
        self.float_non_finite = 0
        self._comparable = True
        self._length_changes = 0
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
        else:
            self._length_changes += 1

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
        """The signal, the noise, the values that match and all values so far."""
        return np.array([self._signal, self._noise, self._matching, self._total])

    def figures_of(self, sums: Array) -> OutputFigures:
        """For a share of the samples, from what they added to the sums."""
        signal, noise, matching, total = sums.tolist()
        if self._comparable:
            return OutputFigures(self._name, decibels(signal, noise) if signal else None)
        return OutputFigures(self._name, match_percent=100 * matching / total if total else None)

    def figures(self) -> OutputFigures:
        counts = OutputFigures(self._name, new_non_finite=self._new_non_finite, float_non_finite=self.float_non_finite)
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
                found.append(WorstSlice(axis, index, decibels(signal[index], noise[index]), bool(collapsed[index])))
        return min(found, key=lambda each: (not each.collapsed, each.sqnr_db), default=None)


def _undefined(values: Array) -> int:
    return int((np.isnan(values) | np.isposinf(values)).sum())
