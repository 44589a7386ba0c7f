"""This module measures how closely one output follows float's, pooled over samples in constant memory."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from quantkit.core.types import Array
from quantkit.report.verdict import Answers, OutputFigures, WorstSlice

# JSON has no infinity, so an exact match reads as this.
EXACT_DB = 200.0
# Below this SQNR, the noise has over half the power of the signal.
COLLAPSED_DB = 3.0
# A slice is one index along one axis, such as a channel. Longer axes are not followed, which bounds the memory.
_MOST_SLICES = 2048
# A slice of fewer values could look bad by chance.
_FEWEST_SLICE_VALUES = 64
# Where an output has no SQNR, a value matches float's if it lies within the sum of these tolerances.
_RELATIVE_TOLERANCE = 0.02
_ABSOLUTE_TOLERANCE = 0.01
# A slice whose peak is below both is as good as zero, like the score of a class that never appears.
_NEGLIGIBLE_PEAK = 0.02
_NEGLIGIBLE_SHARE = 1e-3
# A slice has collapsed only if it is lost in this share of the runs, and not on a few odd samples.
_LOST_SHARE = 0.75
# It must also have had a peak of this size, or of this share of the highest peak.
_CLEAR_PEAK = 0.25
# Along an axis this short, each slice is a quantity of its own, such as a box's score or a picture's colour.
_MOST_QUANTITIES = 16
# The runtime's float-minimum masks say nothing by their size.
_LARGEST_SIGNAL = 1e15
# A label that changes moves by about twice the variance, squared. Pixels or durations move by less than this share.
_NEAR_SHARE = 0.1


def decibels(signal: float, noise: float) -> float:
    """Return the SQNR in dB for the summed squares of a signal and of its error, within ±EXACT_DB."""
    if noise <= 0:
        return EXACT_DB
    if not (signal > 0 and math.isfinite(noise)):
        return -EXACT_DB
    return min(max(10 * math.log10(signal / noise), -EXACT_DB), EXACT_DB)


class _WholeNumbers:
    """The sums for an output of whole numbers, of any type, tell labels from quantities such as pixels."""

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
        """Return whether the changed values jumped as labels do, and not by small steps."""
        variance = self._squares / self.count - (self._sum / self.count) ** 2
        return self._squared_error >= _NEAR_SHARE * variance * (self.count - self.same)


def is_whole(values: Any) -> bool:
    """Return whether an output is a tensor with no fraction in it."""
    if not isinstance(values, np.ndarray):
        return False
    if values.dtype.kind != "f":
        return True
    # The first value spares most outputs the test of all the others.
    return all(np.array_equal(part, np.rint(part)) for part in (values.flat[:1], values))


class _AxisSlices:
    """The running sums of each slice along one axis show a loss that the SQNR of the whole output hides."""

    def __init__(self, axis: int, length: int) -> None:
        self.length = length
        self._axis = axis
        self._signal = np.zeros(length)
        self._noise = np.zeros(length)
        self._peak = np.zeros(length)
        # A slice is lost in a run if its noise has over half the power of its signal.
        self._lost_runs = np.zeros(length)
        self._runs = 0

    def add(self, signal_power: Array, noise_power: Array, magnitude: Array) -> None:
        other_axes = tuple(axis for axis in range(magnitude.ndim) if axis != self._axis)
        signal = signal_power.sum(other_axes)
        noise = noise_power.sum(other_axes)
        self._signal += signal
        self._noise += noise
        self._peak = np.maximum(self._peak, magnitude.max(other_axes))
        self._lost_runs += 2 * noise > signal
        self._runs += 1

    def worst(self) -> WorstSlice | None:
        """Return the slice with the lowest SQNR, chosen among the collapsed ones if there are any."""
        highest_peak = self._peak.max()
        is_significant = self._peak > min(_NEGLIGIBLE_PEAK, _NEGLIGIBLE_SHARE * highest_peak)
        candidates = np.flatnonzero(is_significant & (self._signal > 0))
        is_usually_lost = self._lost_runs >= _LOST_SHARE * self._runs
        has_clear_peak = self._peak >= min(_CLEAR_PEAK, _CLEAR_PEAK * highest_peak)
        collapsed = is_usually_lost & (2 * self._noise > self._signal) & has_clear_peak
        if collapsed[candidates].any():
            candidates = candidates[collapsed[candidates]]
        if not candidates.size:
            return None
        index = int(candidates[np.argmax(self._noise[candidates] / self._signal[candidates])])
        is_collapsed = bool(collapsed[index])
        # The output cannot do without one of a few quantities, nor without most of its slices.
        is_essential = is_collapsed and (self.length <= _MOST_QUANTITIES or 2 * len(candidates) > self.length)
        sqnr = decibels(self._signal[index], self._noise[index])
        return WorstSlice(self._axis, index, sqnr, is_collapsed, is_essential)


class OutputFidelity:
    """The running sums of one output give its SQNR, its cosine similarity and its share of matches."""

    def __init__(self, name: str) -> None:
        self._name = name
        # These are the sums of float's values squared, of the errors squared, and of value times error.
        self._signal = 0.0
        self._noise = 0.0
        self._product = 0.0
        self._matching = 0
        self._total = 0
        # This counts the values that are finite in the float model only.
        self._new_non_finite = 0
        # This counts NaN and +inf in the float model's own output, against which nothing can be measured.
        self.float_non_finite = 0
        # An output that is not all floats, or that has lost a mask, is judged by its share of matches.
        self._has_sqnr = True
        self._length_changes = 0
        # This becomes None once a value has been a fraction.
        self._whole: _WholeNumbers | None = _WholeNumbers()
        self._ranked_rows = 0
        self._lost_rows = 0
        # An axis whose length varies, or is 1 or too long, has None.
        self._slices: dict[int, _AxisSlices | None] = {}

    def add(self, expected: Any, actual: Any) -> None:
        """Add one run's output of the float model and of the quantized one."""
        if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
            self._add_containers(expected, actual)
        elif expected.dtype.kind == "f" and expected.shape == actual.shape:
            self._add_floats(expected.astype(np.float32, copy=False), actual.astype(np.float32, copy=False))
        elif expected.dtype.kind == "f" and (undefined := _count_undefined(expected)):
            self.float_non_finite += undefined
        elif expected.shape == actual.shape:
            self._count_matches(int((expected == actual).sum()), expected.size)
            self._add_whole(expected, actual)
        else:
            self._length_changes += 1

    def _add_containers(self, expected: Any, actual: Any) -> None:
        """Add an output that is an ONNX sequence, map or optional."""
        if isinstance(expected, list) and isinstance(actual, list):
            if len(expected) != len(actual):
                self._length_changes += 1
                return
            for expected_item, actual_item in zip(expected, actual, strict=True):
                self.add(expected_item, actual_item)
        elif isinstance(expected, dict) and isinstance(actual, dict):
            self.add(np.array(list(expected.values())), np.array([actual.get(key, 0) for key in expected]))
        else:
            are_both_absent = expected is None and actual is None
            self._count_matches(1 if are_both_absent else 0, 1)

    def add_ranked_rows(self, rows: int, lost: int) -> None:
        """Count the rows that float's TopK or NMS gave, and those that the other model lacks."""
        self._ranked_rows += rows
        self._lost_rows += lost

    def _add_whole(self, expected: Array, actual: Array) -> None:
        if self._whole and is_whole(expected) and is_whole(actual):
            self._whole.add(expected, actual)
        else:
            self._whole = None

    def _count_matches(self, matching: int, total: int) -> None:
        """Count exact matches. From then on the output is judged by their share, and not by an SQNR."""
        self._has_sqnr = False
        self._matching += matching
        self._total += total

    def _add_floats(self, expected: Array, actual: Array) -> None:
        """Add two float tensors of one shape to the sums of signal and noise."""
        if not expected.size:
            return
        magnitude = np.abs(expected)
        if not (magnitude.max() < _LARGEST_SIGNAL and np.abs(actual).max() < _LARGEST_SIGNAL):
            expected, actual = self._without_extremes(expected, actual, magnitude)
            magnitude = np.abs(expected)
        self._add_whole(expected, actual)
        error = actual - expected
        self._matching += int(np.count_nonzero(np.abs(error) <= _RELATIVE_TOLERANCE * magnitude + _ABSOLUTE_TOLERANCE))
        self._total += expected.size
        signal_power = np.square(expected)
        noise_power = np.square(error)
        self._signal += float(signal_power.sum(dtype=np.float64))
        self._noise += float(noise_power.sum(dtype=np.float64))
        self._product += float((expected * error).sum(dtype=np.float64))
        for axis in range(1, expected.ndim):
            slices = self._slices_along(axis, expected.shape[axis])
            if slices is not None:
                slices.add(signal_power, noise_power, magnitude)

    def _without_extremes(self, expected: Array, actual: Array, magnitude: Array) -> tuple[Array, Array]:
        """Count the masks, NaNs and infinities of both tensors, and return the tensors with zeros in their place."""
        is_signal = magnitude < _LARGEST_SIGNAL
        is_extreme = ~(np.abs(actual) < _LARGEST_SIGNAL)
        self.float_non_finite += _count_undefined(expected)
        self._new_non_finite += int((is_signal & is_extreme).sum())
        # Where float has a mask, the quantized model must have one too.
        keeps_mask = is_extreme & (np.sign(actual) == np.sign(expected))
        lost_masks = int((~is_signal & ~keeps_mask).sum())
        if lost_masks:
            # The zeros that replace them will be counted as matches, so those are taken off here.
            self._count_matches(-lost_masks, 0)
        return np.where(is_signal, expected, 0), np.where(is_signal & ~is_extreme, actual, 0)

    def _slices_along(self, axis: int, length: int) -> _AxisSlices | None:
        """Return the sums of an axis's slices, or None if the axis cannot be followed from run to run."""
        if axis not in self._slices:
            self._slices[axis] = _AxisSlices(axis, length) if 1 < length <= _MOST_SLICES else None
        slices = self._slices[axis]
        if slices is not None and slices.length != length:
            self._slices[axis] = None
        return self._slices[axis]

    def sums(self) -> Array:
        """Return the running sums from which `figures_of` works."""
        whole = self._whole or _WholeNumbers()
        counts = (self._matching, self._total, whole.same, whole.count, self._lost_rows, self._ranked_rows)
        return np.array([self._signal, self._noise, *counts])

    def figures_of(self, sums: Array) -> OutputFigures:
        """Return the figures of a share of the samples, from what they added to the sums."""
        signal, noise, matching, total = sums[:4].tolist()
        counts = self._answers_of(sums)
        if self._has_sqnr:
            return replace(counts, sqnr_db=decibels(signal, noise) if signal else None)
        return replace(counts, match_percent=100 * matching / total if total else None)

    def _answers_of(self, sums: Array) -> OutputFigures:
        """Return the figures that count unchanged answers: labels, and rows that a ranking kept."""
        same, count, lost_rows, rows = map(int, sums[4:])
        has_labels = bool(count and self._whole and self._whole.are_labels)
        if not rows:
            return OutputFigures(self._name, answers=Answers(count, same) if has_labels else None)
        # A row that is kept, but with another label, is another answer too.
        same_rows = round((rows - lost_rows) * (same / count if has_labels else 1))
        kept_percent = 100 * (rows - lost_rows) / rows
        return OutputFigures(self._name, kept_rows_percent=kept_percent, answers=Answers(rows, same_rows))

    def figures(self) -> OutputFigures:
        """Return the figures of all the samples. One that could not be measured is None."""
        answers = self._answers_of(self.sums())
        counts = replace(answers, new_non_finite=self._new_non_finite, float_non_finite=self.float_non_finite)
        if self._length_changes:
            return replace(counts, length_changes=self._length_changes)
        is_all_zero = self._has_sqnr and not (self._signal or self._noise or self._new_non_finite)
        if self.float_non_finite or not self._total or is_all_zero:
            return counts
        if not self._has_sqnr:
            return replace(counts, match_percent=100 * self._matching / self._total)
        sqnr = -EXACT_DB if self._new_non_finite else decibels(self._signal, self._noise)
        return replace(counts, sqnr_db=sqnr, cosine=self._cosine(), worst_slice=self._worst_slice())

    def _cosine(self) -> float:
        """Return the cosine similarity of the two outputs, from the sums: the quantized one is float plus error."""
        quantized_power = self._signal + 2 * self._product + self._noise
        squared_norms = self._signal * quantized_power
        if squared_norms > 0:
            return (self._signal + self._product) / math.sqrt(squared_norms)
        return 1.0 if self._noise == 0 else 0.0

    def _worst_slice(self) -> WorstSlice | None:
        """Return the worst slice of any axis: an essential one first, then a collapsed one, then the noisiest."""
        candidates = []
        for slices in self._slices.values():
            if slices is None or self._total < _FEWEST_SLICE_VALUES * slices.length:
                continue
            if worst := slices.worst():
                candidates.append(worst)
        return min(candidates, key=lambda part: (not part.is_essential, not part.collapsed, part.sqnr_db), default=None)


def _count_undefined(values: Array) -> int:
    """Count NaN and +inf. Minus infinity is left out, since it is a legitimate mask."""
    return int((np.isnan(values) | np.isposinf(values)).sum())
