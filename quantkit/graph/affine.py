"""Recognises per-channel scaling and shifting, whether written as BatchNorm or as arithmetic with a constant."""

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
    """The function `source * scale + shift`, with one scale and one shift for every channel on axis 1."""

    source: ir.Value
    scale: Array
    shift: Array

    def then(self, later: "Affine") -> "Affine":
        """Return the single affine function that applies this one first and `later` second."""
        return Affine(self.source, self.scale * later.scale, self.shift * later.scale + later.shift)


def as_affine(node: ir.Node | None, rank: int, channels: int) -> Affine | None:
    """Return what the node does to a tensor of this rank and channel count, or None if that is not affine."""
    if node is None:
        return None
    if op(node) == "BatchNormalization":
        affine = _batch_norm_as_affine(node, channels)
    elif op(node) in ("Add", "Sub", "Mul", "Div"):
        affine = _arithmetic_as_affine(node, rank, channels)
    else:
        return None
    if affine is None or not np.isfinite(affine.scale).all() or not np.isfinite(affine.shift).all():
        return None
    return affine


def _batch_norm_as_affine(norm: ir.Node, channels: int) -> Affine | None:
    if attribute(norm, "training_mode") or len(norm.outputs) > 1 or not all(map(is_constant, norm.inputs[1:])):
        return None
    gamma, beta, mean, variance = (array_of(input_of(norm, index)).astype(np.float64) for index in range(1, 5))
    if gamma.shape != (channels,):
        return None
    # The caller rejects a result that is not finite.
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + attribute(norm, "epsilon", 1e-5))
        return Affine(input_of(norm), scale, beta - mean * scale)


def _arithmetic_as_affine(node: ir.Node, rank: int, channels: int) -> Affine | None:
    """Read an Add, Sub, Mul or Div of a tensor and a per-channel constant as a scale and a shift."""
    constant_is_first = is_constant(node.inputs[0])
    if constant_is_first == is_constant(node.inputs[1]):
        return None
    constant_slot = 0 if constant_is_first else 1
    constant = input_of(node, constant_slot)
    source = input_of(node, 1 - constant_slot)
    if not _is_per_channel(dims(constant), rank, channels):
        return None
    operand = np.broadcast_to(array_of(constant).astype(np.float64).reshape(-1), channels)
    ones = np.ones(channels)
    zeros = np.zeros(channels)
    match op(node):
        case "Add":
            return Affine(source, ones, operand)
        case "Sub" if constant_is_first:
            return Affine(source, -ones, operand)
        case "Sub":
            return Affine(source, ones, -operand)
        case "Mul":
            return Affine(source, operand, zeros)
        case "Div" if not constant_is_first:
            with np.errstate(all="ignore"):
                return Affine(source, 1 / operand, zeros)
    return None


def _is_per_channel(shape: tuple[int, ...], rank: int, channels: int) -> bool:
    """Return whether a constant of this shape varies only along axis 1 when it is broadcast to this rank."""
    aligned = (1,) * (rank - len(shape)) + shape
    single_number = (1,) * rank
    one_per_channel = (1, channels) + (1,) * (rank - 2)
    return aligned in (single_number, one_per_channel)


def is_padded(conv: ir.Node) -> bool:
    """Return whether the convolution pads its input. SAME pads nothing for a kernel of size 1."""
    if attribute(conv, "auto_pad", "NOTSET").startswith("SAME") and max(dims(input_of(conv, 1))[2:]) > 1:
        return True
    return any(attribute(conv, "pads", ()))


def channel_scaling(node: ir.Node, axes: dict[ir.Value, int], ranks: tuple[int, ...]) -> Affine | None:
    """Return the affine part of a node on a feature map, which a depthwise convolution could compute instead.

    `axes` holds each tensor's channel axis, and `ranks` the ranks to accept. A HardSigmoid clips its affine part.
    """
    source = next((value for value in node.inputs[:2] if value is not None and not is_constant(value)), None)
    if source is None or axes.get(source) != 1 or rank_of(source) not in ranks:
        return None
    channels = size_along(source, 1)
    if not channels:
        return None
    if op(node) == "HardSigmoid":
        scale = np.full(channels, attribute(node, "alpha", 0.2))
        shift = np.full(channels, attribute(node, "beta", 0.5))
        return Affine(source, scale, shift)
    return as_affine(node, rank_of(source) or 0, channels)


def prelu_slopes(node: ir.Node, axes: dict[ir.Value, int], ranks: tuple[int, ...]) -> Array | None:
    """Return each channel's slope, if the node is a PRelu on a feature map and no slope is above 1."""
    if op(node) != "PRelu" or not is_constant(node.inputs[1]):
        return None
    source = input_of(node)
    rank = rank_of(source) or 0
    channels = size_along(source, 1)
    if axes.get(source) != 1 or rank not in ranks or not channels:
        return None
    slopes = array_of(input_of(node, 1))
    if not (slopes <= 1).all() or not _is_per_channel(slopes.shape, rank, channels):
        return None
    return np.broadcast_to(slopes.reshape(-1), channels)
