"""Per-channel scaling and shifting, whether written as BatchNorm or as arithmetic with a constant."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.editor import Editor, absorb, remove
from quantkit.graph.nodes import (
    array_of,
    attribute,
    dims,
    inherit_names,
    input_of,
    is_constant,
    name_of,
    op,
    optional_input,
    rank_of,
    size_along,
    sole_reader,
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


def fold_affines(model: ir.Model) -> None:
    """Fold them into the weighted node before, or else into the convolution after."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if op(node) in ("Conv", "ConvTranspose", "Gemm") and _owns_its_weights(node):
            _fold_followers(editor, node)
    for node in list(model.graph.all_nodes()):
        if op(node) == "Conv" and _owns_its_weights(node):
            _fold_leaders(editor, node)


def _owns_its_weights(node: ir.Node) -> bool:
    weight, bias = input_of(node, 1), optional_input(node, 2)
    if not is_constant(weight) or len(weight.uses()) > 1 or not (bias is None or is_constant(bias)):
        return False
    return op(node) != "Gemm" or (attribute(node, "beta", 1.0) == 1 and (bias is None or len(dims(bias)) == 1))


def _bias(node: ir.Node) -> Array | float:
    return 0.0 if (bias := optional_input(node, 2)) is None else array_of(bias).astype(np.float64)


def _write(editor: Editor, node: ir.Node, weight: Array, bias: Array) -> None:
    editor.set_input(node, 1, weight, name_of(input_of(node, 1)))
    editor.set_input(node, 2, bias.astype(weight.dtype), f"{node.name}_bias")


def _fold_followers(editor: Editor, node: ir.Node) -> None:
    shape, groups = dims(input_of(node, 1)), attribute(node, "group", 1)
    rows_first = op(node) == "Conv" or attribute(node, "transB")
    channels = shape[0] if rows_first else shape[1] * groups
    total = None
    while step := as_affine(follower := sole_reader(node.outputs[0]), len(shape), channels):
        assert follower is not None
        total = total.then(step) if total else step
        absorb(node, follower)
    if total is None:
        return
    weight = array_of(input_of(node, 1))
    if rows_first:
        scaled = weight.reshape(channels, -1) * total.scale[:, None]
    else:
        scaled = weight.reshape(groups, shape[0] // groups, shape[1], -1) * total.scale.reshape(groups, 1, -1, 1)
    _write(editor, node, scaled.reshape(shape).astype(weight.dtype), _bias(node) * total.scale + total.shift)


def is_padded(conv: ir.Node) -> bool:
    same = attribute(conv, "auto_pad", "NOTSET").startswith("SAME") and max(dims(input_of(conv, 1))[2:]) > 1
    return bool(same or any(attribute(conv, "pads", ())))


def _fold_leaders(editor: Editor, conv: ir.Node) -> None:
    shape, groups = dims(input_of(conv, 1)), attribute(conv, "group", 1)
    while step := as_affine(leader := input_of(conv).producer(), len(shape), shape[1] * groups):
        # Padding is added after the shift, so a padded convolution cannot take one over.
        if step.shift.any() and is_padded(conv):
            return
        # The constant may be what broadcasts the source to this shape.
        same_shape = rank_of(step.source) == len(shape) and size_along(step.source, 1) == shape[1] * groups
        if not same_shape or sole_reader(input_of(conv)) is not conv or len(input_of(conv).uses()) > 1:
            return
        assert leader is not None
        weight = array_of(input_of(conv, 1))
        grouped = weight.reshape(groups, shape[0] // groups, shape[1], -1)
        bias = _bias(conv) + (grouped * step.shift.reshape(groups, 1, -1, 1)).sum((2, 3)).reshape(-1)
        _write(editor, conv, (grouped * step.scale.reshape(groups, 1, -1, 1)).reshape(shape).astype(weight.dtype), bias)
        conv.replace_input_with(0, step.source)
        inherit_names(conv, leader)
        remove(leader)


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
