"""This histogram needs no range in advance, and merges exactly in any order.

Its bins divide [-2**exponent, 2**exponent) evenly. Two histograms merge by adding neighbours in the finer one.
"""

import math
from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array

# The largest magnitude lies in the outer half of its side, so at least 2048 bins are below it.
BINS = 8192
_HALF = BINS // 2
# About this many values of a large tensor are counted, beside its tails, because counting all of them is slow.
_SUBSAMPLE = 4096
# The factor that turns a value into a bin number must stay finite in float32.
_SMALLEST_EXPONENT = -100
# Multiplying by a large prime makes successive seeds start their subsamples at unrelated offsets.
_OFFSET_PRIME = 7919


@dataclass(frozen=True)
class Histogram:
    """`counts` has `BINS` equal bins over [-2**exponent, 2**exponent)."""

    exponent: int
    counts: Array
    # Exact zeros are counted apart from the bins, because any quantization parameters represent them exactly.
    zeros: int

    @property
    def width(self) -> float:
        """Return the width of one bin."""
        return math.ldexp(1 / _HALF, self.exponent)

    def centres(self) -> Array:
        return (np.arange(BINS) - _HALF + 0.5) * self.width

    def magnitudes(self) -> Array:
        """Return the counts of |x|, from zero outwards."""
        folded: Array = self.counts[_HALF:] + self.counts[:_HALF][::-1]
        return folded

    def coarsened(self, exponent: int) -> Array:
        """Return the counts in the wider bins of a histogram with this exponent, which is no less than its own."""
        if exponent == self.exponent:
            return self.counts
        factor = min(1 << (exponent - self.exponent), _HALF)
        counts = np.zeros(BINS, np.int64)
        half_span = _HALF // factor
        # On rows this short, einsum takes well under half the time of sum.
        counts[_HALF - half_span : _HALF + half_span] = np.einsum("bf->b", self.counts.reshape(-1, factor))
        return counts

    def merged(self, other: "Histogram") -> "Histogram":
        """Return the histogram of both sets of values, in the coarser one's bins."""
        exponent = max(self.exponent, other.exponent)
        return Histogram(exponent, self.coarsened(exponent) + other.coarsened(exponent), self.zeros + other.zeros)


def histogram_of(values: Array, low: float, high: float, seed: int = 0) -> Histogram:
    """Build the histogram of finite float32 values, whose minimum and maximum are `low` and `high`.

    A large tensor is subsampled: every n-th value is counted n times. Its tails, about one value in 500 on each side,
    decide the clipping range, so they are counted exactly.
    """
    flat = values.ravel()
    amax = max(-low, high)
    exponent = max(math.frexp(amax)[1], _SMALLEST_EXPONENT) if amax else _SMALLEST_EXPONENT
    if flat.size <= 4 * _SUBSAMPLE:
        counts, zeros = _count(flat, exponent)
        return Histogram(exponent, counts, zeros)

    # A stride that shares a factor with a dimension would miss some channels or positions altogether.
    stride = flat.size // _SUBSAMPLE
    while math.gcd(stride, flat.size) != 1:
        stride += 1
    offset = (seed * _OFFSET_PRIME) % stride
    subsample = flat[offset::stride].copy()
    # An eighth of the subsample is about 500 values, so about one value in 500 lies beyond each of its extremes.
    floor = subsample[::8].min()
    ceiling = subsample[::8].max()
    counts, zeros = _count(subsample[(subsample >= floor) & (subsample <= ceiling)], exponent)
    counts *= stride
    zeros *= stride

    tails = []
    if high > ceiling:
        tails.append(flat[flat > ceiling])
    if low < floor:
        tails.append(flat[flat < floor])
    for tail in tails:
        tail_counts, tail_zeros = _count(tail, exponent)
        counts += tail_counts
        zeros += tail_zeros
    return Histogram(exponent, counts, zeros)


def _count(values: Array, exponent: int) -> tuple[Array, int]:
    """Return how many non-zero values fall in each bin, and how many values are exactly zero."""
    bins = np.floor(values * np.float32(math.ldexp(_HALF, -exponent))).astype(np.intp)
    bins += _HALF
    counts = np.bincount(bins, minlength=BINS).astype(np.int64, copy=False)
    zeros = int(np.count_nonzero(values == 0))
    counts[_HALF] -= zeros
    return counts, zeros
