"""A tensor's range, by the method that was asked for."""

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
_TELLING_RUNS, _PEERS = 16, 90
# Between these shares of runs in which its median channel fires, a tensor goes from erratic to steady.
_ERRATIC_FIRING = (0.2, 0.5)
# How many times that percentile a channel of an erratic tensor may reach.
_SURPRISE = 2.5


@dataclass(frozen=True)
class RangeMethod:
    name: Method = "auto"
    percentile: float = DEFAULT_PERCENTILE


def choose_range(stats: TensorStats, method: RangeMethod, levels: int = 255, symmetric: bool = False) -> Range:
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
    """The range that each channel needs on data that calibration has not seen, less what its readers ignore.

    A channel has few values, so its extremes are soon passed. Its peaks, one a run, have an exponential tail,
    and the range ends where a longer one would cost as much in rounding as it saves in clipping.
    """
    assert stats.sums is not None
    sides, step = [], np.maximum(stats.high - stats.low, 1e-30) / 255
    for sign, extreme, row in ((-1, stats.low, TROUGHS), (1, stats.high, PEAKS)):
        typical, furthest = sign * stats.sums[row] / stats.runs, sign * extreme.astype(np.float64)
        power = stats.sums[row + 1] / stats.runs
        spread = np.sqrt(np.maximum(power - typical**2, 0))
        decay = np.maximum(spread * math.sqrt(6) / math.pi, (furthest - typical) / math.log(stats.runs + 2))
        if stats.runs < 4:
            decay = np.maximum(decay, (furthest - sign * stats.mean) / math.log(stats.count + 2))
        cluster = min(_PEAK_CLUSTER, stats.count / stats.runs)
        reach = typical + decay * np.log(np.maximum(12 * 255 * cluster * stats.runs / stats.count * decay / step, 1))
        # However thin the tail looks, the furthest peak did happen.
        reach = np.maximum(reach, furthest - step * math.sqrt(stats.count / (12 * cluster * _CLIP_PENALTY)))
        # A channel that fires in few runs, as one for a single class does, has not shown its size yet.
        firing = np.clip(np.maximum(typical, 0) ** 2 / (power + 1e-60), 1e-9, 1)
        doubt = (1 - firing) ** 2 * np.minimum(1, _TELLING_RUNS / (firing * stats.runs)) * (furthest > 0)
        peer = np.percentile(furthest, _PEERS)
        reach += doubt * np.maximum(peer - reach, 0)
        # Where most channels are like that, any of them can turn out larger than nearly all have been.
        erratic = np.interp(np.median(firing[furthest > 0]) if peer > 0 else 1, _ERRATIC_FIRING, (1, 0))
        reach += erratic * np.maximum(_SURPRISE * peer - reach, 0) * (furthest > 0)
        # What no channel ever passed is a bound of the tensor's own, as a Relu6's is.
        sides.append(sign * np.minimum(reach, furthest.max()))
    live_low, live_high = stats.response.live_range
    return np.clip(sides[0], live_low, live_high), np.clip(sides[1], live_low, live_high)
