"""BatchNorm and per-channel arithmetic, folded into the weights beside them."""

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.affine import as_affine, is_padded
from quantkit.graph.editor import Editor, absorb, remove
from quantkit.graph.layers import find_layers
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
from quantkit.graph.raw_features import raw_features
from quantkit.graph.trained import trained_qparams

# Folding leaves the raw features on one scale. The usual normalisations of pixels have scales within a tenth of each
# other, and shift by about two standard deviations.
_MOST_UNEVEN = 2.0
_LARGEST_SHIFT = 4.0


def fold_affines(model: ir.Model) -> int:
    """Fold them into the weighted node before, or else into the convolution after."""
    editor, nodes = Editor(model), list(model.graph.all_nodes())
    for node in nodes:
        if op(node) in ("Conv", "ConvTranspose", "Gemm") and _owns_its_weights(node):
            _fold_followers(editor, node)
    raw = raw_features(model, find_layers(model))
    for node in nodes:
        if op(node) == "Conv" and _owns_its_weights(node) and not (input_of(node) in raw and _standardises(node)):
            _fold_leaders(editor, node)
    return sum(node.graph is None for node in nodes)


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


def _standardises(conv: ir.Node) -> bool:
    """Return whether the arithmetic in front of it evens out features that could not share a scale without it."""
    shape = dims(input_of(conv, 1))
    channels = shape[1] * attribute(conv, "group", 1)
    total = None
    source = input_of(conv)
    while step := as_affine(source.producer(), len(shape), channels):
        total = step.then(total) if total else step
        source = step.source
    if total is None:
        return False
    sizes = np.abs(total.scale)
    return bool(sizes.max() > _MOST_UNEVEN * sizes.min() or np.abs(total.shift).max() > _LARGEST_SHIFT)


def _fold_leaders(editor: Editor, conv: ir.Node) -> None:
    shape, groups = dims(input_of(conv, 1)), attribute(conv, "group", 1)
    while step := as_affine(leader := input_of(conv).producer(), len(shape), shape[1] * groups):
        # Padding is added after the shift, so a padded convolution cannot take one over.
        if (step.shift.any() and is_padded(conv)) or trained_qparams(input_of(conv)):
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
