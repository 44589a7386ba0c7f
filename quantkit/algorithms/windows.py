"""The geometry of a convolution: which input positions each tap of its kernel reads."""

import numpy as np

from quantkit.core.types import Array
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import attribute


def tap_positions(layer: Layer, sizes: tuple[int, ...]) -> list[Array]:
    """For each spatial axis, [outputs, taps] of input coordinates. Those outside 0..size are padding."""
    node, count = layer.node, len(sizes)
    strides, dilations = attribute(node, "strides", (1,) * count), attribute(node, "dilations", (1,) * count)
    pads, auto = attribute(node, "pads", (0,) * 2 * count), attribute(node, "auto_pad", "NOTSET")
    positions = []
    for axis, size in enumerate(sizes):
        span = (layer.kernel[axis] - 1) * dilations[axis] + 1
        before, total = pads[axis], pads[axis] + pads[axis + count]
        if auto.startswith("SAME"):
            total = max((-(-size // strides[axis]) - 1) * strides[axis] + span - size, 0)
            before = total // 2 if auto == "SAME_UPPER" else total - total // 2
        starts = np.arange(0, size + total - span + 1, strides[axis]) - before
        positions.append(starts[:, None] + np.arange(layer.kernel[axis]) * dilations[axis])
    return positions


def tap_coverage(layer: Layer, sizes: tuple[int, ...]) -> Array:
    """The share of outputs for which each tap reads the input, and not padding."""
    coverage = np.ones(1)
    for size, positions in zip(sizes, tap_positions(layer, sizes), strict=True):
        coverage = np.outer(coverage, ((positions >= 0) & (positions < size)).mean(0)).reshape(-1)
    return coverage


def patches(layer: Layer, source: Array, chosen: Array) -> Array:
    """What a linear layer reads for the chosen outputs, counted in row-major order, as [groups, outputs, K]."""
    if not layer.kernel:
        return source.reshape(-1, source.shape[-1])[None, chosen]
    sizes = source.shape[2:]
    positions = tap_positions(layer, sizes)
    batch, *coordinates = np.unravel_index(chosen, (len(source), *map(len, positions)))
    index, inside = batch[:, None], np.ones((len(chosen), 1), bool)
    for size, along, coordinate in zip(sizes, positions, coordinates, strict=True):
        taps = along[coordinate][:, None, :]
        index = (index[:, :, None] * size + np.clip(taps, 0, size - 1)).reshape(len(chosen), -1)
        inside = (inside[:, :, None] & (taps >= 0) & (taps < size)).reshape(len(chosen), -1)
    read = channel_rows(source, index)
    read[~inside] = 0
    grouped = read.reshape(len(chosen), index.shape[1], layer.groups, -1).transpose(2, 0, 1, 3)
    return grouped.reshape(layer.groups, len(chosen), -1)


def channel_rows(maps: Array, index: Array) -> Array:
    """The channels at flat positions of a batch of feature maps."""
    flat = maps.reshape(len(maps), maps.shape[1], -1)
    if index.size * 4 < len(flat) * flat.shape[2]:
        rows: Array = flat[index // flat.shape[2], :, index % flat.shape[2]]
        return rows
    return np.ascontiguousarray(flat.transpose(0, 2, 1)).reshape(-1, maps.shape[1]).take(index, 0)
