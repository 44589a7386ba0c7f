"""Per-channel scaling and shifting, whether written as BatchNorm or as arithmetic with a constant."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.nodes import (
    array_of,
    attribute,
    dims,
    input_of,
    is_constant,
    op,
    rank_of,
    size_along,
)


@dataclass(frozen=True)
class Affine:
    """source * scale + shift, with one number of each for every channel on axis 1."""

    source: ir.Value
    scale: Array
    shift: Array

    def then(self, later: "Affine") -> "Affine":
        return Affine(self.source, self.scale * later.scale, self.shift * later.scale + later.shift)


def as_affine(node: ir.Node | None, rank: int, channels: int) -> Affine | None:
    """What the node does to a tensor of this rank and channel count, if that is affine."""
    if node is None:
        return None
    if op(node) == "BatchNormalization":
        if attribute(node, "training_mode") or len(node.outputs) > 1 or not all(map(is_constant, node.inputs[1:])):
            return None
        gamma, beta, mean, variance = (array_of(input_of(node, index)).astype(np.float64) for index in range(1, 5))
        if gamma.shape != (channels,):
            return None
        with np.errstate(all="ignore"):
            scale = gamma / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
            return _if_finite(Affine(input_of(node), scale, beta - mean * scale))
    if op(node) not in ("Add", "Sub", "Mul", "Div") or is_constant(node.inputs[0]) == is_constant(node.inputs[1]):
        return None
    first = is_constant(node.inputs[0])
    source, constant = input_of(node, int(first)), input_of(node, int(not first))
    shape = (1,) * (rank - len(dims(constant))) + dims(constant)
    if shape not in ((1,) * rank, (1, channels) + (1,) * (rank - 2)) or (first and op(node) == "Div"):
        return None
    number = np.broadcast_to(array_of(constant).astype(np.float64).reshape(-1), channels)
    one, zero = np.ones(channels), np.zeros(channels)
    with np.errstate(all="ignore"):
        forms = {
            "Add": (one, number),
            "Sub": (-one, number) if first else (one, -number),
            "Mul": (number, zero),
            "Div": (1 / number, zero),
        }
    return _if_finite(Affine(source, *forms[op(node)]))


def _if_finite(affine: Affine) -> Affine | None:
    return affine if np.isfinite(affine.scale).all() and np.isfinite(affine.shift).all() else None


def is_padded(conv: ir.Node) -> bool:
    same = attribute(conv, "auto_pad", "NOTSET").startswith("SAME") and max(dims(input_of(conv, 1))[2:]) > 1
    return bool(same or any(attribute(conv, "pads", ())))


def channel_scaling(node: ir.Node, axes: dict[ir.Value, int], ranks: tuple[int, ...]) -> Affine | None:
    """What a depthwise convolution could compute of a node on a feature map. A HardSigmoid then clips."""
    source = next((value for value in node.inputs[:2] if value is not None and not is_constant(value)), None)
    if (
        source is None
        or axes.get(source) != 1
        or rank_of(source) not in ranks
        or not (channels := size_along(source, 1))
    ):
        return None
    if op(node) == "HardSigmoid":
        return Affine(
            source, np.full(channels, attribute(node, "alpha", 0.2)), np.full(channels, attribute(node, "beta", 0.5))
        )
    return as_affine(node, rank_of(source) or 0, channels)


def prelu_slopes(node: ir.Node, axes: dict[ir.Value, int], ranks: tuple[int, ...]) -> Array | None:
    """For a PRelu on a feature map, each channel's slope, if none is above 1."""
    if op(node) != "PRelu" or not is_constant(node.inputs[1]):
        return None
    source, slopes = input_of(node), array_of(input_of(node, 1))
    rank, channels = rank_of(source) or 0, size_along(source, 1)
    shape = (1,) * (rank - slopes.ndim) + slopes.shape
    if axes.get(source) != 1 or rank not in ranks or not channels or not (slopes <= 1).all():
        return None
    return (
        np.broadcast_to(slopes.reshape(-1), channels)
        if shape in ((1,) * rank, (1, channels) + (1,) * (rank - 2))
        else None
    )
