"""The range methods: from a histogram and its exact extremes to the range that a grid should cover."""

import numpy as np

from quantkit.core.types import Array, Range
from quantkit.numerics.histogram import Histogram
from quantkit.numerics.responses import Response

_ENTROPY_LEVELS = 128
# Stands in for an empty bin, whose logarithm the divergence needs.
_EMPTY_BIN = 1e-4
# From the whole side down to a thousandth of it, finest near the top.
_FRACTIONS = np.concatenate([np.geomspace(1, 0.25, 36, endpoint=False), np.geomspace(0.25, 1e-3, 28)])


def percentile_range(histogram: Histogram, extremes: Range, percentile: float) -> Range:
    """The extremes, cut where |x| passes the percentile."""
    cumulative = np.cumsum(histogram.magnitudes()) + histogram.zeros
    last_bin = np.searchsorted(cumulative, cumulative[-1] * percentile / 100)
    return _cut(extremes, float(last_bin + 1) * histogram.width) if percentile < 100 else extremes


def entropy_range(histogram: Histogram, extremes: Range) -> Range:
    """The extremes, cut at the threshold on |x| whose 128-level version loses the least information."""
    counts = np.trim_zeros(histogram.magnitudes(), "b")
    if len(counts) <= _ENTROPY_LEVELS:
        return extremes
    divergence = divergences(counts)
    kept = len(counts) - int(np.argmin(divergence[::-1]))
    return _cut(extremes, kept * histogram.width)


def divergences(counts: Array) -> Array:
    """KL(P || Q) for keeping 128, 129, ... all of the bins.

    P is the kept bins, with the clipped ones added to the last. Q is the kept bins, merged into 128 levels
    and spread again over each level's occupied bins. Q is constant within a level, so prefix sums give every term.
    """
    counts = counts.astype(np.float64)
    kept = np.arange(_ENTROPY_LEVELS, len(counts) + 1)
    edges = kept[:, None] * np.arange(_ENTROPY_LEVELS + 1) // _ENTROPY_LEVELS
    mass, occupied, self_information = (
        np.concatenate([[0], np.cumsum(part)]) for part in (counts, counts > 0, _x_log_x(counts))
    )
    total, last = mass[-1], counts[kept - 1]
    clipped = total - mass[kept]
    level_mass, level_bins = np.diff(mass[edges]), np.diff(occupied[edges])
    level_bins[:, -1] += (last == 0) & (clipped > 0)
    q = np.maximum(level_mass, _EMPTY_BIN) / np.maximum(level_bins, 1)
    level_mass[:, -1] += clipped
    p_log_p = self_information[kept - 1] + _x_log_x(last + clipped)
    p_log_q = (level_mass * np.log(q)).sum(1)
    # Q is not renormalised: mass that the threshold clips is lost, and has to show as a cost.
    divergence: Array = (p_log_p - p_log_q) / total
    return divergence


def least_error_range(
    histogram: Histogram,
    extremes: Range,
    levels: int,
    symmetric: bool,
    response: Response | None = None,
    clip_penalty: float = 1.0,
) -> Range:
    """The range with the least squared error from rounding and clipping, as seen through the consumer's response."""
    response = response or Response()
    live_low, live_high = response.live_range
    low = min(max(extremes[0], live_low), 0.0)
    high = max(min(extremes[1], live_high), 0.0)
    occupied = np.flatnonzero(histogram.counts)
    if low == high or not occupied.size:
        return low, high
    values, mass = np.clip(histogram.centres()[occupied], *extremes), histogram.counts[occupied].astype(np.float64)
    seen = response(values)
    slope = response.slope(values, histogram.width)
    sums = [np.concatenate([[0], np.cumsum(mass * seen**power)]) for power in range(3)]

    def clipping(bounds: Array, above: bool) -> Array:
        split, at = np.searchsorted(values, bounds), response(bounds)
        count, first, second = (part[-1] - part[split] if above else part[split] for part in sums)
        error: Array = np.maximum(second - 2 * at * first + at**2 * count, 0)
        return clip_penalty * error

    rounding = float(mass @ slope**2) / 12
    if symmetric:
        amax = max(-low, high) * _FRACTIONS
        error = rounding * (2 * amax / levels) ** 2 + clipping(-amax, above=False) + clipping(amax, above=True)
        return _cut((low, high), float(amax[np.argmin(error)]))
    lows, highs = low * _FRACTIONS, high * _FRACTIONS
    error = rounding * ((highs - lows[:, None]) / levels) ** 2
    error += clipping(lows, above=False)[:, None] + clipping(highs, above=True)
    best_low, best_high = np.unravel_index(np.argmin(error), error.shape)
    return float(lows[best_low]), float(highs[best_high])


def _cut(extremes: Range, amax: float) -> Range:
    low, high = (min(max(bound, -amax), amax) for bound in extremes)
    return low, high


def _x_log_x(x: Array) -> Array:
    product: Array = x * np.log(np.where(x > 0, x, 1))
    return product
