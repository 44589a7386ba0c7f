"""What is kept of a tensor: enough for every range method and rewrite, in a fixed size, and mergeable."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantkit.core.types import Array, Range
from quantkit.numerics.histogram import Histogram, histogram_of
from quantkit.numerics.responses import Response

# Rows of TensorStats.sums. A peak is a channel's largest value in one run, and a trough its smallest.
VALUES, SQUARES, PEAKS, PEAK_SQUARES, TROUGHS, TROUGH_SQUARES = range(6)
# Values beyond this are masks, not signal; their squares would overflow as well.
LARGEST_SIGNAL = 1e15
_MOST_CHANNELS = 1 << 15


@dataclass(frozen=True)
class TensorStats:
    """Statistics of a tensor's finite values. Arrays have an entry a channel, or just one if there are no channels."""

    low: Array
    high: Array
    sums: Array | None
    histogram: Histogram | None
    # How many values each channel has seen, and in how many runs.
    count: int = 0
    runs: int = 0
    # The largest size seen along each axis.
    shape: tuple[int, ...] = ()
    axis: int | None = None
    finite: bool = True
    response: Response = Response()  # noqa: RUF009

    @classmethod
    def of_range(cls, low: float, high: float) -> "TensorStats":
        return cls(np.array([low], np.float32), np.array([high], np.float32), None, None)

    @property
    def extremes(self) -> Range:
        return float(self.low.min()), float(self.high.max())

    @property
    def usable(self) -> bool:
        """Whether a grid can hold the tensor."""
        return self.finite and max(map(abs, self.extremes)) < LARGEST_SIGNAL

    def has_channels(self, axis: int, count: int) -> bool:
        same_axis = self.axis is not None and (self.axis - axis) % max(len(self.shape), 1) == 0
        return self.sums is not None and len(self.low) == count and (same_axis or count == 1)

    @property
    def mean(self) -> Array:
        assert self.sums is not None
        mean: Array = self.sums[VALUES] / self.count
        return mean

    @property
    def variance(self) -> Array:
        assert self.sums is not None
        variance: Array = np.maximum(self.sums[SQUARES] / self.count - self.mean**2, 0)
        return variance

    def merged(self, other: "TensorStats") -> "TensorStats":
        a, b = (
            (self, other) if len(self.low) == len(other.low) else (self._without_channels(), other._without_channels())
        )
        assert a.sums is not None and b.sums is not None
        return replace(
            a,
            low=np.minimum(a.low, b.low),
            high=np.maximum(a.high, b.high),
            sums=a.sums + b.sums,
            histogram=a.histogram.merged(b.histogram) if a.histogram and b.histogram else None,
            count=a.count + b.count,
            runs=a.runs + b.runs,
            shape=tuple(map(max, a.shape, b.shape)),
            finite=a.finite and b.finite,
        )

    def _without_channels(self) -> "TensorStats":
        assert self.sums is not None
        channels = len(self.low)
        return replace(
            self,
            low=self.low.min(keepdims=True),
            high=self.high.max(keepdims=True),
            sums=self.sums.sum(1, keepdims=True),
            count=self.count * channels,
            runs=self.runs * channels,
            axis=None,
        )

    def transformed(self, gain: Array, shift: Array | float = 0.0) -> "TensorStats":
        """The statistics of x * gain + shift, for positive gains. The histogram cannot follow."""
        assert self.sums is not None
        sums = np.empty_like(self.sums)
        for row, count in ((VALUES, self.count), (PEAKS, self.runs), (TROUGHS, self.runs)):
            first, second = self.sums[row] * gain, self.sums[row + 1] * gain**2
            sums[row], sums[row + 1] = first + count * shift, second + 2 * shift * first + count * shift**2
        return replace(self, low=self.low * gain + shift, high=self.high * gain + shift, sums=sums, histogram=None)


def observe(values: Array, axis: int | None, seed: int) -> TensorStats | None:
    """The statistics of one run. None for an empty tensor."""
    if not values.size:
        return None
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    shape = values.shape
    if axis is None or values.ndim < 2 or shape[axis] > _MOST_CHANNELS:
        axis, blocks = None, values.reshape(1, 1, -1)
    else:
        blocks = values.reshape(math.prod(shape[:axis]), shape[axis], -1)
    low, high = (_by_channel(extreme, blocks) for extreme in (np.minimum, np.maximum))
    smallest, largest = float(low.min()), float(high.max())
    if not (math.isfinite(smallest) and math.isfinite(largest)):
        finite = values[np.isfinite(values)]
        rest = observe(finite if finite.size else np.zeros(1, np.float32), None, seed)
        assert rest is not None
        return replace(rest, shape=shape, finite=False)
    sums = np.zeros((6, len(low)))
    if max(-smallest, largest) < LARGEST_SIGNAL:
        sums[VALUES] = np.einsum("bcv->c", blocks)
        # Each is the faster by far on its side.
        long_rows = blocks.shape[2] > 128
        sums[SQUARES] = np.vecdot(blocks, blocks).sum(0) if long_rows else np.einsum("bcv,bcv->c", blocks, blocks)
        sums[PEAKS], sums[TROUGHS] = high, low
        sums[PEAK_SQUARES], sums[TROUGH_SQUARES] = sums[PEAKS] ** 2, sums[TROUGHS] ** 2
    histogram = histogram_of(values, smallest, largest, seed)
    return TensorStats(low, high, sums, histogram, values.size // len(low), 1, shape, axis)


def _by_channel(extreme: np.ufunc, blocks: Array) -> Array:
    if blocks.shape[2] > 1:
        blocks = extreme.reduceat(blocks.reshape(-1), np.arange(0, blocks.size, blocks.shape[2])).reshape(
            len(blocks), -1
        )
    found: Array = extreme.reduce(blocks, 0).reshape(-1)
    return found


Statistics = Mapping[str, TensorStats]


def merge_into(total: dict[str, TensorStats], part: Statistics) -> None:
    for name, stats in part.items():
        total[name] = total[name].merged(stats) if name in total else stats
