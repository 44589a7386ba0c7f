"""This module turns a tensor's statistics into a range, by the method that was asked for."""

import math
from dataclasses import dataclass

import numpy as np

from quantkit.calibration.statistics import PEAKS, TROUGHS, TensorStats
from quantkit.core.types import Array, Range
from quantkit.numerics.ranges import entropy_range, least_error_range, percentile_range
from quantkit.options.catalog import DEFAULT_PERCENTILE, Method

# Clipping errors share a sign and cluster where the signal is, so they do more harm than their size says.
_CLIP_PENALTY = 8.0
# A peak is rarely alone: about this many neighbours are clipped with it.
_PEAK_CLUSTER = 4
# A channel that has fired in fewer runs than this is taken to be as large as this percentile of its peers.
_SIGNIFICANT_RUNS = 16
_PEER_PERCENTILE = 90
# Between these shares of runs in which its median channel fires, a tensor goes from erratic to steady.
_ERRATIC_FIRING = (0.2, 0.5)
# A channel of an erratic tensor may reach this many times that percentile.
_ERRATIC_HEADROOM = 2.5
# The channels' ranges are meant for 8 bits.
_STEPS = 255


@dataclass(frozen=True)
class RangeMethod:
    name: Method = "auto"
    percentile: float = DEFAULT_PERCENTILE


def choose_range(stats: TensorStats, method: RangeMethod, levels: int = 255, symmetric: bool = False) -> Range:
    """Return the range to quantize a tensor in. The default method weighs errors by how its readers respond."""
    histogram, extremes = stats.histogram, stats.extremes
    if histogram is None or method.name == "minmax":
        return extremes
    if method.name == "percentile":
        return percentile_range(histogram, extremes, method.percentile)
    if method.name == "entropy":
        return entropy_range(histogram, extremes)
    if method.name == "mse":
        return least_error_range(histogram, extremes, levels, symmetric)
    return least_error_range(histogram, extremes, levels, symmetric, stats.response, _CLIP_PENALTY)


def channel_ranges(stats: TensorStats) -> tuple[Array, Array]:
    """Return the range that each channel needs on data that calibration has not seen, less what its readers ignore."""
    step = np.maximum(stats.high - stats.low, 1e-30) / _STEPS
    low = -_channel_reach(stats, -1, step)
    high = _channel_reach(stats, 1, step)
    live_low, live_high = stats.response.live_range
    return np.clip(low, live_low, live_high), np.clip(high, live_low, live_high)


def _channel_reach(stats: TensorStats, sign: int, step: Array) -> Array:
    """Return how far each channel's range should go upwards, or downwards if `sign` is -1.

    A channel has few values, so its extremes are soon passed. Its peaks, one a run, have an exponential tail,
    and the range ends where a longer one would cost as much in rounding as it saves in clipping.
    """
    assert stats.sums is not None
    row = PEAKS if sign > 0 else TROUGHS
    extreme = stats.high if sign > 0 else stats.low
    largest_peak = sign * extreme.astype(np.float64)
    mean_peak = sign * stats.sums[row] / stats.runs
    mean_square_peak = stats.sums[row + 1] / stats.runs
    peak_deviation = np.sqrt(np.maximum(mean_square_peak - mean_peak**2, 0))

    # Such peaks follow a Gumbel distribution. Both their deviation and the largest of them estimate its scale.
    scale_from_deviation = peak_deviation * math.sqrt(6) / math.pi
    scale_from_largest = (largest_peak - mean_peak) / math.log(stats.runs + 2)
    tail_scale = np.maximum(scale_from_deviation, scale_from_largest)
    if stats.runs < 4:
        # So few peaks say little, so the values as a whole give a third estimate.
        scale_from_values = (largest_peak - sign * stats.mean) / math.log(stats.count + 2)
        tail_scale = np.maximum(tail_scale, scale_from_values)

    # Rounding costs step ** 2 / 12 for each value, and clipping falls off exponentially with the reach.
    cluster = min(_PEAK_CLUSTER, stats.count / stats.runs)
    clipping_to_rounding = 12 * _STEPS * cluster * stats.runs / stats.count * tail_scale / step
    reach = mean_peak + tail_scale * np.log(np.maximum(clipping_to_rounding, 1))
    # However thin the tail looks, the largest peak did happen.
    tolerable_clipping = step * math.sqrt(stats.count / (12 * cluster * _CLIP_PENALTY))
    reach = np.maximum(reach, largest_peak - tolerable_clipping)

    # A channel that fires in few runs, as one for a single class does, has not shown its size yet.
    has_fired = largest_peak > 0
    firing_rate = np.clip(np.maximum(mean_peak, 0) ** 2 / (mean_square_peak + 1e-60), 1e-9, 1)
    doubt = (1 - firing_rate) ** 2 * np.minimum(1, _SIGNIFICANT_RUNS / (firing_rate * stats.runs)) * has_fired
    peer_peak = np.percentile(largest_peak, _PEER_PERCENTILE)
    reach += doubt * np.maximum(peer_peak - reach, 0)

    # Where most channels are like that, any of them can turn out larger than nearly all have been.
    median_firing_rate = np.median(firing_rate[has_fired]) if peer_peak > 0 else 1
    erratic_weight = np.interp(median_firing_rate, _ERRATIC_FIRING, (1, 0))
    reach += erratic_weight * np.maximum(_ERRATIC_HEADROOM * peer_peak - reach, 0) * has_fired

    # What no channel ever passed is a bound of the tensor's own, as a Relu6's is.
    bounded: Array = np.minimum(reach, largest_peak.max())
    return bounded
