"""Equalization and SmoothQuant share these functions, which describe channels and fold scales into a graph."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.channel_balance import Activation, Reader
from quantkit.backend.plan.plan import Plan
from quantkit.calibration.methods import RangeMethod, channel_ranges, choose_range
from quantkit.calibration.statistics import TensorStats
from quantkit.core.modes import Mode
from quantkit.core.types import Array
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer, Site
from quantkit.graph.nodes import array_of, input_of, name_of
from quantkit.graph.trained import trained_qparams, trained_weights

# A rewritten weight stays in memory, and its temporaries are several times its size.
_LARGEST_WEIGHT = 1 << 26


def can_rescale(layer: Layer, plan: Plan) -> bool:
    """Return whether the layer gains from smoothing scales, and its weights may be rewritten to take them."""
    # fp8 is as fine for a quiet channel as for a loud one.
    if plan.mode(layer.node) is not Mode.INTEGER or plan.activations(layer.node).type.is_float:
        return False
    if not layer.is_linear or not layer.owns_weight:
        return False
    # Quantization parameters from training fit only the values that they were trained with.
    if trained_weights(layer.weight.value) or trained_qparams(layer.source):
        return False
    return layer.weight.rows * layer.weight.columns <= _LARGEST_WEIGHT


def with_needed_ranges(stats: TensorStats, method: RangeMethod) -> TensorStats:
    """Return the statistics, with each channel's extremes replaced by the range that the method wants kept."""
    if stats.histogram is None:
        return stats
    low, high = channel_ranges(stats)
    if method.name != "auto":
        tensor_range = choose_range(stats, method)
        low = np.clip(np.minimum(low, stats.low), *tensor_range)
        high = np.clip(np.maximum(high, stats.high), *tensor_range)
    return replace(stats, low=low, high=high, histogram=None)


def as_activation(stats: TensorStats, scale_indices: Array) -> Activation:
    """Describe a quantized tensor for the noise model."""
    # Behind a Relu, the share of values that are not zero is a factor times mean² / mean square. That factor is π/2 if
    # those values are half-normal, and 2 if they are exponential. The 1.8 between them is an estimate.
    mean_square = np.maximum(stats.variance + stats.mean**2, 1e-300)
    share_behind_relu = np.clip(1.8 * stats.mean**2 / mean_square, 0.05, 1)
    nonzero_share = np.where(stats.low == 0, share_behind_relu, 1.0)
    return Activation(scale_indices, stats.low, stats.high, nonzero_share)


def as_reader(layer: Layer, stats: TensorStats, scale_indices: Array, per_channel: bool) -> Reader:
    """Describe a layer for the noise model. `stats` are those of its input."""
    weights = _by_channel(layer)
    taps = weights.shape[-1]
    # Going a tap at a time avoids a copy of all the weights.
    peaks = np.abs(weights[..., 0])
    for tap in range(1, taps):
        np.maximum(peaks, np.abs(weights[..., tap]), out=peaks)
    energy = np.einsum("grct,grct->gc", weights, weights).reshape(-1).astype(np.float64)
    return Reader(scale_indices, peaks, energy, stats.variance, taps, per_channel)


def _by_channel(layer: Layer) -> Array:
    """Return a view of the weights as [groups, rows, channels, taps]."""
    array = array_of(layer.weight.value)
    if layer.kernel:
        return array.reshape(layer.groups, -1, array.shape[1], int(np.prod(layer.kernel)))
    return array.transpose(layer.weight.order)[None, :, :, None]


def divide_inputs(layer: Layer, scales: Array) -> None:
    """Make the layer compute the same from input channels that are multiplied by the scales."""
    inverse_scales = (1 / scales).astype(np.float32).reshape(layer.groups, 1, -1, 1)
    scaled = _by_channel(layer) * inverse_scales
    if layer.kernel:
        layer.weight.write(scaled.reshape(layer.weight.shape))
    else:
        layer.weight.write(scaled[0, :, :, 0].transpose(layer.weight.order))


def multiply_outputs(editor: Editor, layer: Layer, scales: Array) -> None:
    """Multiply the layer's output channels by the scales, through its weights and its bias."""
    layer.weight.write(array_of(layer.weight.value) * layer.weight.broadcast(scales.astype(np.float32)))
    if layer.bias_site():
        layer.write_bias(editor, layer.bias() * scales)


def rename(editor: Editor, value: ir.Value, role: str) -> None:
    """Give a rescaled tensor a new name, so that no table or comparison takes it for the original."""
    value.name = editor.value_names.fresh(f"{value.name}_{role}")


def along_axis(numbers: Array, axis: int, rank: int) -> Array:
    """Shape one number for each channel so that it broadcasts along a tensor's channel axis, which is 1 or the last."""
    spatial_axes = rank - 2 if axis == 1 else 0
    return numbers.astype(np.float32).reshape([-1] + [1] * spatial_axes)


def fold_into_norm(
    editor: Editor, source: ir.Value, norm: tuple[Site, Site | None], scales: Array, shift: Array
) -> ir.Value:
    """Make the norm put out (source + shift) * scales, and return its output. Without a bias it cannot shift."""

    def rewrite(site: Site, offset: Array | float) -> None:
        old = input_of(*site)
        editor.set_input(*site, ((array_of(old) + offset) * scales).astype(np.float32), name_of(old))

    weight_site, bias_site = norm
    rewrite(weight_site, 0.0)
    if bias_site is not None:
        rewrite(bias_site, shift)
    rename(editor, source, "smoothed")
    return source
