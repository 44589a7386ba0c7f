"""A tensor's statistics have a fixed size, can be merged, and are enough for every range method and rewrite."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantkit.core.types import Array, Range
from quantkit.numerics.histogram import Histogram, histogram_of
from quantkit.numerics.responses import Response

# These are the rows of TensorStats.sums. A peak is a channel's largest value in one run, and a trough its smallest.
SUM_ROWS = 6
VALUES, SQUARES, PEAKS, PEAK_SQUARES, TROUGHS, TROUGH_SQUARES = range(SUM_ROWS)
# Values beyond this are masks, not signal; their squares would overflow as well.
LARGEST_SIGNAL = 1e15
# A wider tensor is summarised as a whole, which bounds the size of its statistics.
_MOST_CHANNELS = 1 << 15


@dataclass(frozen=True)
class TensorStats:
    """These statistics cover a tensor's finite values. Arrays have an entry for each channel, or just one."""

    low: Array
    high: Array
    sums: Array | None
    histogram: Histogram | None
    # Each channel has seen this many values, in this many runs.
    count: int = 0
    runs: int = 0
    # This is the largest size seen along each axis.
    shape: tuple[int, ...] = ()
    axis: int | None = None
    finite: bool = True
    response: Response = Response()  # noqa: RUF009

    @classmethod
    def of_range(cls, low: float, high: float) -> "TensorStats":
        """Return the statistics of a tensor of which only the range is known."""
        return cls(np.array([low], np.float32), np.array([high], np.float32), None, None)

    @property
    def extremes(self) -> Range:
        return float(self.low.min()), float(self.high.max())

    @property
    def usable(self) -> bool:
        """Return whether the tensor can be quantized: it was always finite, and never enormous."""
        return self.finite and max(map(abs, self.extremes)) < LARGEST_SIGNAL

    def has_channels(self, axis: int, count: int) -> bool:
        """Return whether the sums were kept for this many channels along this axis."""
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
        """Return the statistics of both sets of runs. If their channels differ in number, the result has none."""
        first = self
        second = other
        if len(self.low) != len(other.low):
            first = self._without_channels()
            second = other._without_channels()
        assert first.sums is not None and second.sums is not None
        return replace(
            first,
            low=np.minimum(first.low, second.low),
            high=np.maximum(first.high, second.high),
            sums=first.sums + second.sums,
            histogram=first.histogram.merged(second.histogram) if first.histogram and second.histogram else None,
            count=first.count + second.count,
            runs=first.runs + second.runs,
            shape=tuple(map(max, first.shape, second.shape)),
            finite=first.finite and second.finite,
        )

    def _without_channels(self) -> "TensorStats":
        """Pool all the channels into one."""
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
        """Return the statistics of x * gain + shift, for a positive gain. They have no histogram."""
        assert self.sums is not None
        sums = np.empty_like(self.sums)
        for row, count in ((VALUES, self.count), (PEAKS, self.runs), (TROUGHS, self.runs)):
            # Each row of sums is followed by the row of the same values' squares.
            scaled_sum = self.sums[row] * gain
            scaled_squares = self.sums[row + 1] * gain**2
            sums[row] = scaled_sum + count * shift
            sums[row + 1] = scaled_squares + 2 * shift * scaled_sum + count * shift**2
        return replace(self, low=self.low * gain + shift, high=self.high * gain + shift, sums=sums, histogram=None)


def observe(values: Array, axis: int | None, seed: int) -> TensorStats | None:
    """Return the statistics of a tensor in one run, with channels along `axis`. An empty tensor gives None."""
    if not values.size:
        return None
    with np.errstate(over="ignore"):
        values = values.astype(np.float32, copy=False)
    shape = values.shape
    # The blocks are laid out as [before the channels, channels, after the channels].
    if axis is None or values.ndim < 2 or shape[axis] > _MOST_CHANNELS:
        axis = None
        blocks = values.reshape(1, 1, -1)
    else:
        blocks = values.reshape(math.prod(shape[:axis]), shape[axis], -1)
    low = _by_channel(np.minimum, blocks)
    high = _by_channel(np.maximum, blocks)
    smallest = float(low.min())
    largest = float(high.max())
    if not (math.isfinite(smallest) and math.isfinite(largest)):
        finite = values[np.isfinite(values)]
        rest = observe(finite if finite.size else np.zeros(1, np.float32), None, seed)
        assert rest is not None
        return replace(rest, shape=shape, finite=False)
    sums = np.zeros((SUM_ROWS, len(low)))
    if max(-smallest, largest) < LARGEST_SIGNAL:
        sums[VALUES] = np.einsum("bcv->c", blocks)
        # vecdot is far faster on long rows, and einsum on short ones.
        long_rows = blocks.shape[2] > 128
        sums[SQUARES] = np.vecdot(blocks, blocks).sum(0) if long_rows else np.einsum("bcv,bcv->c", blocks, blocks)
        sums[PEAKS] = high
        sums[TROUGHS] = low
        sums[PEAK_SQUARES] = sums[PEAKS] ** 2
        sums[TROUGH_SQUARES] = sums[TROUGHS] ** 2
    histogram = histogram_of(values, smallest, largest, seed)
    return TensorStats(low, high, sums, histogram, count=values.size // len(low), runs=1, shape=shape, axis=axis)


def _by_channel(extreme: np.ufunc, blocks: Array) -> Array:
    """Reduce an array of [outer, channels, inner] to one value for each channel, with np.minimum or np.maximum."""
    outer, _, inner = blocks.shape
    if inner > 1:
        row_starts = np.arange(0, blocks.size, inner)
        blocks = extreme.reduceat(blocks.reshape(-1), row_starts).reshape(outer, -1)
    by_channel: Array = extreme.reduce(blocks, 0).reshape(-1)
    return by_channel


Statistics = Mapping[str, TensorStats]


def merge_into(total: dict[str, TensorStats], part: Statistics) -> None:
    """Merge each tensor's statistics from `part` into `total`, in place."""
    for name, stats in part.items():
        total[name] = total[name].merged(stats) if name in total else stats
