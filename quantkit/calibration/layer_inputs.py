"""This module looks up the statistics of a layer's input."""

from quantkit.calibration.statistics import Statistics, TensorStats
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import name_of


def input_stats(layer: Layer, statistics: Statistics) -> TensorStats | None:
    """Return the statistics of a linear layer's input, if they were kept for each of the channels that it reads."""
    stats = statistics.get(name_of(layer.source))
    if stats and layer.is_linear and stats.has_channels(layer.channel_axis, input_channels(layer)):
        return stats
    return None


def input_channels(layer: Layer) -> int:
    """Return how many channels a layer's input has, over all the groups of a convolution."""
    return layer.weight.shape[1] * layer.groups if layer.kernel else layer.weight.columns
