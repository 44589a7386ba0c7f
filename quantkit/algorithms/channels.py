"""Rescaling channels: what equalizing and smoothing share."""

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
    # fp8 is as fine for a quiet channel as for a loud one.
    integer = plan.mode(layer.node) is Mode.INTEGER and not plan.activations(layer.node).type.is_float
    return (
        integer
        and layer.is_linear
        and layer.owns_weight
        and not (trained_weights(layer.weight.value) or trained_qparams(layer.source))
        and layer.weight.rows * layer.weight.columns <= _LARGEST_WEIGHT
    )


def with_needed_ranges(stats: TensorStats, method: RangeMethod) -> TensorStats:
    """The statistics, with each channel's extremes replaced by the range that the method wants kept."""
    if stats.histogram is None:
        return stats
    low, high = channel_ranges(stats)
    if method.name != "auto":
        kept = choose_range(stats, method)
        low, high = np.clip(np.minimum(low, stats.low), *kept), np.clip(np.maximum(high, stats.high), *kept)
    return replace(stats, low=low, high=high, histogram=None)


def as_activation(stats: TensorStats, gains: Array) -> Activation:
    # Behind a Relu, the first two moments tell roughly what share of the values is not zero.
    active = np.clip(1.8 * stats.mean**2 / np.maximum(stats.variance + stats.mean**2, 1e-300), 0.05, 1)
    return Activation(gains, stats.low, stats.high, np.where(stats.low == 0, active, 1.0))


def as_reader(layer: Layer, stats: TensorStats, gains: Array, per_channel: bool) -> Reader:
    weight = _by_channel(layer)
    peaks = np.abs(weight[..., 0])
    for tap in range(1, weight.shape[-1]):
        np.maximum(peaks, np.abs(weight[..., tap]), out=peaks)
    energy = np.einsum("grct,grct->gc", weight, weight).reshape(-1).astype(np.float64)
    return Reader(gains, peaks, energy, stats.variance, weight.shape[-1], per_channel)


def _by_channel(layer: Layer) -> Array:
    """A view of the weights as [groups, rows, channels, taps]."""
    array = array_of(layer.weight.value)
    if layer.kernel:
        return array.reshape(layer.groups, -1, array.shape[1], int(np.prod(layer.kernel)))
    return array.transpose(layer.weight.order)[None, :, :, None]


def divide_inputs(layer: Layer, gains: Array) -> None:
    """Make the layer compute the same from inputs that are multiplied by the gains."""
    scaled = _by_channel(layer) * (1 / gains).astype(np.float32).reshape(layer.groups, 1, -1, 1)
    layer.weight.write(
        scaled.reshape(layer.weight.shape) if layer.kernel else scaled[0, :, :, 0].transpose(layer.weight.order)
    )


def multiply_outputs(editor: Editor, layer: Layer, gains: Array) -> None:
    layer.weight.write(array_of(layer.weight.value) * layer.weight.broadcast(gains.astype(np.float32)))
    if layer.bias_site():
        layer.write_bias(editor, layer.bias() * gains)


def rename(editor: Editor, value: ir.Value, role: str) -> None:
    """A rescaled tensor gives up its name, so that no table or comparison takes it for the original."""
    value.name = editor.value_names.fresh(f"{value.name}_{role}")


def along_axis(numbers: Array, axis: int, rank: int) -> Array:
    return numbers.astype(np.float32).reshape(-1, *[1] * (rank - 2 if axis == 1 else 0))


def fold_into_norm(
    editor: Editor, source: ir.Value, norm: tuple[Site, Site | None], gains: Array, shift: Array
) -> ir.Value:
    """Make the norm put out (source + shift) * gains."""
    for site, offset in zip(norm, (0.0, shift), strict=True):
        if site is not None:
            old = input_of(*site)
            editor.set_input(*site, ((array_of(old) + offset) * gains).astype(np.float32), name_of(old))
    rename(editor, source, "smoothed")
    return source
