"""The statistics of a layer's input."""

from quantkit.calibration.statistics import Statistics, TensorStats
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import name_of


def input_stats(layer: Layer, statistics: Statistics) -> TensorStats | None:
    """The statistics of a linear layer's input, if they are by the channels that it reads."""
    stats = statistics.get(name_of(layer.source))
    return (
        stats if stats and layer.is_linear and stats.has_channels(layer.channel_axis, input_channels(layer)) else None
    )


def input_channels(layer: Layer) -> int:
    return layer.weight.shape[1] * layer.groups if layer.kernel else layer.weight.columns
