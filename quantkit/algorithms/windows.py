"""These functions work out which input positions each tap of a convolution's kernel reads."""

import math

import numpy as np

from quantkit.core.types import Array
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import attribute


def tap_positions(layer: Layer, sizes: tuple[int, ...]) -> list[Array]:
    """Return, for each spatial axis, the input coordinates as [outputs, taps]. Those outside the input are padding."""
    node = layer.node
    axes = len(sizes)
    strides = attribute(node, "strides", (1,) * axes)
    dilations = attribute(node, "dilations", (1,) * axes)
    pads = attribute(node, "pads", (0,) * 2 * axes)
    auto_pad = attribute(node, "auto_pad", "NOTSET")
    positions = []
    for axis, size in enumerate(sizes):
        window = (layer.kernel[axis] - 1) * dilations[axis] + 1
        if auto_pad.startswith("SAME"):
            outputs = math.ceil(size / strides[axis])
            total_padding = max((outputs - 1) * strides[axis] + window - size, 0)
            smaller_half = total_padding // 2
            padding_before = smaller_half if auto_pad == "SAME_UPPER" else total_padding - smaller_half
        else:
            padding_before = pads[axis]
            total_padding = pads[axis] + pads[axis + axes]
        starts = np.arange(0, size + total_padding - window + 1, strides[axis]) - padding_before
        positions.append(starts[:, None] + np.arange(layer.kernel[axis]) * dilations[axis])
    return positions


def tap_coverage(layer: Layer, sizes: tuple[int, ...]) -> Array:
    """Return the share of outputs for which each tap reads the input, and not padding."""
    coverage = np.ones(1)
    for size, positions in zip(sizes, tap_positions(layer, sizes), strict=True):
        is_inside = (positions >= 0) & (positions < size)
        coverage = np.outer(coverage, is_inside.mean(0)).reshape(-1)
    return coverage


def patches(layer: Layer, source: Array, chosen: Array) -> Array:
    """Return what a linear layer reads for some outputs (im2col), as [groups, outputs, columns of the weights].

    `chosen` counts the output positions of the whole batch in row-major order.
    """
    if not layer.kernel:
        return source.reshape(-1, source.shape[-1])[None, chosen]
    count = len(chosen)
    sizes = source.shape[2:]
    positions = tap_positions(layer, sizes)
    output_sizes = [len(along_axis) for along_axis in positions]
    batch, *output_coordinates = np.unravel_index(chosen, (len(source), *output_sizes))
    # Both arrays are [outputs, taps], and gain the taps of one spatial axis at a time.
    flat_index = batch[:, None]
    is_inside = np.ones((count, 1), bool)
    for size, along_axis, coordinate in zip(sizes, positions, output_coordinates, strict=True):
        taps = along_axis[coordinate][:, None, :]
        flat_index = (flat_index[:, :, None] * size + np.clip(taps, 0, size - 1)).reshape(count, -1)
        is_inside = (is_inside[:, :, None] & (taps >= 0) & (taps < size)).reshape(count, -1)
    values = channel_rows(source, flat_index)
    values[~is_inside] = 0
    by_group = values.reshape(count, flat_index.shape[1], layer.groups, -1).transpose(2, 0, 1, 3)
    return by_group.reshape(layer.groups, count, -1)


def channel_rows(maps: Array, index: Array) -> Array:
    """Return all the channels at each indexed position of some feature maps. Positions count through the batch."""
    batch_size, channels = maps.shape[:2]
    flat = maps.reshape(batch_size, channels, -1)
    map_size = flat.shape[2]
    # Strided reads are slow, so for many positions it pays to put the channels last first.
    if index.size * 4 < batch_size * map_size:
        rows: Array = flat[index // map_size, :, index % map_size]
        return rows
    channels_last = np.ascontiguousarray(flat.transpose(0, 2, 1))
    return channels_last.reshape(-1, channels).take(index, 0)
