"""Folds BatchNorm and per-channel arithmetic into the weights beside them."""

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
    """Fold each per-channel affine node into the layer before it, or else into the convolution after it.

    Return how many nodes were removed.
    """
    editor = Editor(model)
    nodes = list(model.graph.all_nodes())
    for node in nodes:
        if op(node) in ("Conv", "ConvTranspose", "Gemm") and _owns_its_weights(node):
            _fold_followers(editor, node)
    raw = raw_features(model, find_layers(model))
    for node in nodes:
        if op(node) != "Conv" or not _owns_its_weights(node):
            continue
        needs_standardising = input_of(node) in raw and _standardises(node)
        if not needs_standardising:
            _fold_leaders(editor, node)
    return sum(node.graph is None for node in nodes)


def _owns_its_weights(node: ir.Node) -> bool:
    """Return whether the node has an unshared constant weight and a plain bias, so that both can be rewritten."""
    weight = input_of(node, 1)
    bias = optional_input(node, 2)
    if not is_constant(weight) or len(weight.uses()) > 1:
        return False
    if bias is not None and not is_constant(bias):
        return False
    if op(node) == "Gemm":
        return attribute(node, "beta", 1.0) == 1 and (bias is None or len(dims(bias)) == 1)
    return True


def _bias(node: ir.Node) -> Array | float:
    bias = optional_input(node, 2)
    return 0.0 if bias is None else array_of(bias).astype(np.float64)


def _set_parameters(editor: Editor, node: ir.Node, weight: Array, bias: Array) -> None:
    editor.set_input(node, 1, weight, name_of(input_of(node, 1)))
    editor.set_input(node, 2, bias.astype(weight.dtype), f"{node.name}_bias")


def _fold_followers(editor: Editor, node: ir.Node) -> None:
    """Fold the chain of affine nodes behind a layer into its weights and bias."""
    shape = dims(input_of(node, 1))
    groups = attribute(node, "group", 1)
    # A ConvTranspose, and a Gemm without transB, have their output channels on the weight's second axis.
    outputs_come_first = op(node) == "Conv" or attribute(node, "transB")
    channels = shape[0] if outputs_come_first else shape[1] * groups
    total = None
    while follower := sole_reader(node.outputs[0]):
        step = as_affine(follower, len(shape), channels)
        if step is None:
            break
        total = total.then(step) if total else step
        absorb(node, follower)
    if total is None:
        return
    weight = array_of(input_of(node, 1))
    if outputs_come_first:
        scaled = weight.reshape(channels, -1) * total.scale[:, None]
    else:
        scaled = weight.reshape(groups, shape[0] // groups, shape[1], -1) * total.scale.reshape(groups, 1, -1, 1)
    bias = _bias(node) * total.scale + total.shift
    _set_parameters(editor, node, scaled.reshape(shape).astype(weight.dtype), bias)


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
    """Fold the affine nodes in front of a convolution into its weights and bias, the nearest one first."""
    shape = dims(input_of(conv, 1))
    groups = attribute(conv, "group", 1)
    channels = shape[1] * groups
    while True:
        value = input_of(conv)
        leader = value.producer()
        step = as_affine(leader, len(shape), channels)
        if leader is None or step is None:
            return
        # Padding is added after the shift, so a padded convolution cannot take one over.
        if step.shift.any() and is_padded(conv):
            return
        # The tensor must stay if training gave it a scale, or if anything else reads it.
        if trained_qparams(value) or sole_reader(value) is not conv or len(value.uses()) > 1:
            return
        # The constant may be what broadcasts the source to this shape.
        if rank_of(step.source) != len(shape) or size_along(step.source, 1) != channels:
            return
        weight = array_of(input_of(conv, 1))
        grouped = weight.reshape(groups, shape[0] // groups, shape[1], -1)
        shift = step.shift.reshape(groups, 1, -1, 1)
        scale = step.scale.reshape(groups, 1, -1, 1)
        bias = _bias(conv) + (grouped * shift).sum((2, 3)).reshape(-1)
        _set_parameters(editor, conv, (grouped * scale).reshape(shape).astype(weight.dtype), bias)
        conv.replace_input_with(0, step.source)
        inherit_names(conv, leader)
        remove(leader)
