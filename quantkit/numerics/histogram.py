"""A histogram that needs no range in advance, and merges exactly in any order.

Its bins divide [-2**exponent, 2**exponent) evenly. Two histograms merge by adding neighbours in the finer one.
"""

import math
from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array

# The largest magnitude lies in the outer half of its side, so at least 2048 bins are below it.
BINS = 8192
_HALF = BINS // 2
_SUBSAMPLE = 4096
_SMALLEST_EXPONENT = -100


@dataclass(frozen=True)
class Histogram:
    exponent: int
    counts: Array
    # Exact zeros are apart from the bins: every grid holds them without error.
    zeros: int

    @property
    def width(self) -> float:
        return math.ldexp(1 / _HALF, self.exponent)

    def centres(self) -> Array:
        return (np.arange(BINS) - _HALF + 0.5) * self.width

    def magnitudes(self) -> Array:
        """Counts of |x|, from zero outwards."""
        folded: Array = self.counts[_HALF:] + self.counts[:_HALF][::-1]
        return folded

    def coarsened(self, exponent: int) -> Array:
        if exponent == self.exponent:
            return self.counts
        factor = min(1 << (exponent - self.exponent), _HALF)
        counts = np.zeros(BINS, np.int64)
        # On rows this short, einsum takes well under half the time of sum.
        counts[_HALF - _HALF // factor : _HALF + _HALF // factor] = np.einsum("bf->b", self.counts.reshape(-1, factor))
        return counts

    def merged(self, other: "Histogram") -> "Histogram":
        exponent = max(self.exponent, other.exponent)
        return Histogram(exponent, self.coarsened(exponent) + other.coarsened(exponent), self.zeros + other.zeros)


def histogram_of(values: Array, low: float, high: float, seed: int = 0) -> Histogram:
    """Count finite float32 values whose extremes are known.

    In a large tensor the outermost values, about one in 500 on each side, are all counted.
    Of the others every n-th stands for n, where n shares no factor with any dimension.
    """
    flat = values.ravel()
    amax = max(-low, high)
    exponent = max(math.frexp(amax)[1], _SMALLEST_EXPONENT) if amax else _SMALLEST_EXPONENT
    if flat.size <= 4 * _SUBSAMPLE:
        counts, zeros = _count(flat, exponent)
        return Histogram(exponent, counts, zeros)
    stride = flat.size // _SUBSAMPLE
    while math.gcd(stride, flat.size) != 1:
        stride += 1
    body = flat[(seed * 7919) % stride :: stride].copy()
    floor, ceiling = body[::8].min(), body[::8].max()
    counts, zeros = _count(body[(body >= floor) & (body <= ceiling)], exponent)
    counts *= stride
    zeros *= stride
    for tail in ([flat[flat > ceiling]] if high > ceiling else []) + ([flat[flat < floor]] if low < floor else []):
        tail_counts, tail_zeros = _count(tail, exponent)
        counts += tail_counts
        zeros += tail_zeros
    return Histogram(exponent, counts, zeros)


def _count(values: Array, exponent: int) -> tuple[Array, int]:
    bins = np.floor(values * np.float32(math.ldexp(_HALF, -exponent))).astype(np.intp)
    bins += _HALF
    counts = np.bincount(bins, minlength=BINS).astype(np.int64, copy=False)
    zeros = int(np.count_nonzero(values == 0))
    counts[_HALF] -= zeros
    return counts, zeros
