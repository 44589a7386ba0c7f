"""These calibration methods choose a tensor's clipping range from its histogram and its exact extremes."""

import numpy as np

from quantkit.core.types import Array, Range
from quantkit.numerics.histogram import Histogram
from quantkit.numerics.responses import Response

# Symmetric int8 has this many magnitudes.
_ENTROPY_LEVELS = 128
# NVIDIA's calibrator divides the magnitudes up to the largest into this many bins.
_NVIDIA_BINS = 2048
# An empty level gets this count, because the divergence needs its logarithm.
_EMPTY_BIN = 1e-4
# These shares of each extreme are tried as bounds. They are densest near 1, where the best bound usually lies.
_FRACTIONS = np.concatenate([np.geomspace(1, 0.25, 36, endpoint=False), np.geomspace(0.25, 1e-3, 28)])


def percentile_range(histogram: Histogram, extremes: Range, percentile: float) -> Range:
    """Return the extremes, clipped to the given percentile of |x|."""
    if percentile >= 100:
        return extremes
    cumulative = np.cumsum(histogram.magnitudes()) + histogram.zeros
    last_bin = np.searchsorted(cumulative, cumulative[-1] * percentile / 100)
    return _clip_range(extremes, float(last_bin + 1) * histogram.width)


def entropy_range(histogram: Histogram, extremes: Range) -> Range:
    """Return the extremes, clipped to the threshold on |x| with the least KL divergence."""
    counts = np.trim_zeros(histogram.magnitudes(), "b")
    if len(counts) <= _ENTROPY_LEVELS:
        return extremes
    divergence = divergences(counts)
    # Searching from the end gives a tie to the widest range.
    kept = len(counts) - int(np.argmin(divergence[::-1]))
    return _clip_range(extremes, kept * histogram.width)


def divergences(counts: Array) -> Array:
    """Return KL(P || Q) for each threshold, from the one that keeps 128 bins to the one that keeps them all.

    P is the kept bins, with the clipped ones added to the last. Q is the kept bins, merged into 128 levels
    and shared out again among each level's occupied bins. Q is constant within a level, so prefix sums give every term.
    """
    counts = counts.astype(np.float64)
    mass_below = _prefix_sums(counts)
    occupied_below = _prefix_sums(counts > 0)
    p_log_p_below = _prefix_sums(_x_log_x(counts))
    total = mass_below[-1]

    # From here on, the first axis of each array runs over the thresholds.
    kept = np.arange(_ENTROPY_LEVELS, len(counts) + 1)
    last_bin = counts[kept - 1]
    clipped = total - mass_below[kept]
    level_edges = kept[:, None] * np.arange(_ENTROPY_LEVELS + 1) // _ENTROPY_LEVELS
    level_mass = np.diff(mass_below[level_edges])
    level_bins = np.diff(occupied_below[level_edges])
    # An empty last bin becomes occupied when the clipped values are added to it.
    level_bins[(last_bin == 0) & (clipped > 0), -1] += 1
    q = np.maximum(level_mass, _EMPTY_BIN) / np.maximum(level_bins, 1)
    level_mass[:, -1] += clipped
    p_log_p = p_log_p_below[kept - 1] + _x_log_x(last_bin + clipped)
    p_log_q = (level_mass * np.log(q)).sum(1)
    # Q is not renormalised: mass that the threshold clips is lost, and has to show as a cost.
    divergence: Array = (p_log_p - p_log_q) / total
    return divergence


def nvidia_entropy_range(histogram: Histogram, extremes: Range) -> Range:
    """Return the extremes, clipped as by the entropy calibrator that NVIDIA publishes in pytorch-quantization."""
    counts = np.trim_zeros(histogram.magnitudes(), "b")
    if len(counts) <= _ENTROPY_LEVELS:
        return extremes
    amax = max(-extremes[0], extremes[1])
    # The result depends on the bins, so the counts move into NVIDIA's. Whole counts leave a sparse tail its gaps.
    old_edges = np.append(np.arange(len(counts)) * histogram.width, amax)
    edges = np.linspace(0, amax, _NVIDIA_BINS + 1)
    mass_below = np.rint(np.interp(edges, old_edges, _prefix_sums(counts)))
    # Values that lie exactly on the last edge belong to the last bin.
    mass_below[-1] = counts.sum()
    counts = np.diff(mass_below)
    # The spike at zero, which a Relu leaves, is cut down to the height of its neighbour.
    counts[0] = counts[1]
    divergence = nvidia_divergences(counts)
    kept = len(counts) - int(np.argmin(divergence[::-1]))
    return _clip_range(extremes, float(edges[kept]))


def nvidia_divergences(counts: Array) -> Array:
    """Return KL(P || Q) for each threshold, as `divergences` does, but by NVIDIA's conventions.

    Q is normalised, so the mass that is clipped costs less. A threshold whose last bin is empty is ruled out.
    """
    mass_below = _prefix_sums(counts)
    occupied_below = _prefix_sums(counts > 0)
    p_log_p_below = _prefix_sums(_x_log_x(counts))
    total = mass_below[-1]

    divergence = np.full(len(counts) + 1 - _ENTROPY_LEVELS, np.inf)
    is_possible = counts[_ENTROPY_LEVELS - 1 :] > 0
    # From here on, the first axis of each array runs over the possible thresholds.
    kept = np.flatnonzero(is_possible) + _ENTROPY_LEVELS
    clipped = total - mass_below[kept]
    # A bin belongs to the level in which its lower edge lies, so the levels' edges are rounded up.
    level_edges = -(-kept[:, None] * np.arange(_ENTROPY_LEVELS + 1) // _ENTROPY_LEVELS)
    level_mass = np.diff(mass_below[level_edges])
    level_bins = np.diff(occupied_below[level_edges])
    # An empty level has no mass in P, so any finite logarithm will do for it.
    q = np.where(level_bins > 0, level_mass / np.maximum(level_bins, 1), 1)
    level_mass[:, -1] += clipped
    p_log_p = p_log_p_below[kept - 1] + _x_log_x(counts[kept - 1] + clipped)
    p_log_q = (level_mass * np.log(q)).sum(1)
    divergence[is_possible] = (p_log_p - p_log_q) / total + np.log(mass_below[kept] / total)
    return divergence


def least_error_range(
    histogram: Histogram,
    extremes: Range,
    levels: int,
    symmetric: bool,
    response: Response | None = None,
    clip_penalty: float = 1.0,
) -> Range:
    """Return the range with the least squared error from rounding and clipping (MSE calibration).

    The range is divided into `levels` steps. The error is measured after `response`, the activation function that
    reads the tensor, and the part that comes from clipping is multiplied by `clip_penalty`.
    """
    response = response or Response()
    live_low, live_high = response.live_range
    low = min(max(extremes[0], live_low), 0.0)
    high = max(min(extremes[1], live_high), 0.0)
    occupied = np.flatnonzero(histogram.counts)
    if low == high or not occupied.size:
        return low, high
    values = np.clip(histogram.centres()[occupied], *extremes)
    mass = histogram.counts[occupied].astype(np.float64)
    outputs = response(values)
    slope = response.slope(values, histogram.width)
    moments_below = [_prefix_sums(mass * outputs**power) for power in range(3)]

    def clipping_error(bounds: Array, above: bool) -> Array:
        """Return, for each bound, the sum of (output - output at the bound)**2 over the values beyond it."""
        split = np.searchsorted(values, bounds)
        if above:
            count, total, squares = (moment[-1] - moment[split] for moment in moments_below)
        else:
            count, total, squares = (moment[split] for moment in moments_below)
        at_bound = response(bounds)
        error: Array = np.maximum(squares - 2 * at_bound * total + at_bound**2 * count, 0)
        return clip_penalty * error

    # Rounding adds noise with a variance of step**2 / 12, which the response's slope passes on.
    error_per_squared_step = float(mass @ slope**2) / 12
    if symmetric:
        amax = max(-low, high) * _FRACTIONS
        rounding_error = error_per_squared_step * (2 * amax / levels) ** 2
        error = rounding_error + clipping_error(-amax, above=False) + clipping_error(amax, above=True)
        return _clip_range((low, high), float(amax[np.argmin(error)]))
    # Every pair of bounds is tried, with a row for each lower one and a column for each upper one.
    lows = low * _FRACTIONS
    highs = high * _FRACTIONS
    steps = (highs - lows[:, None]) / levels
    error = error_per_squared_step * steps**2
    error += clipping_error(lows, above=False)[:, None] + clipping_error(highs, above=True)
    best_low, best_high = np.unravel_index(np.argmin(error), error.shape)
    return float(lows[best_low]), float(highs[best_high])


def _prefix_sums(values: Array) -> Array:
    """Return an array whose element i is the sum of the first i values."""
    return np.concatenate([[0], np.cumsum(values)])


def _clip_range(extremes: Range, amax: float) -> Range:
    """Clip both ends of a range to [-amax, amax]."""
    low, high = (min(max(bound, -amax), amax) for bound in extremes)
    return low, high


def _x_log_x(x: Array) -> Array:
    """Return x log x, which is taken to be zero at zero."""
    product: Array = x * np.log(np.where(x > 0, x, 1))
    return product
