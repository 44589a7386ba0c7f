"""Handles models that decide how long their output is, as speech synthesis does by rounding each duration."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, replace
from quantkit.graph.nodes import attribute, is_float, leading_to, op, operator_of
from quantkit.graph.weighted import find_products

_ROUNDINGS = ("Ceil", "Floor", "Round")
# Each takes a count of things to make, in the inputs from this one on. A running sum places each sound.
_TAKES_A_COUNT = {"Range": 0, "ConstantOfShape": 0, "CumSum": 0, "Expand": 1, "Tile": 1, "SplitToSequence": 1}
# What comes out of these is a count of other things, such as the boxes that a detector keeps.
_COUNTS_ANEW = ("Shape", "Size", "NonZero", "TopK", "NonMaxSuppression")


def length_roundings(model: ir.Model) -> list[ir.Node]:
    """Return the nodes that round a result of the model's layers into a count, such as a number of frames."""
    layers = {product.node for product in find_products(model) if product.weight is not None}
    computed = _computed_by_layers(model, layers)
    counts = _used_as_counts(model, layers)
    roundings = filter(_rounds_to_integers, model.graph.all_nodes())
    return [node for node in roundings if node.outputs[0] in counts and node.inputs[0] in computed]


def _computed_by_layers(model: ir.Model, layers: set[ir.Node]) -> set[ir.Value | None]:
    """Return the tensors whose values depend on a layer's result."""
    computed: set[ir.Value | None] = set()
    for node in model.graph.all_nodes():
        if node in layers or (not operator_of(node).reads_shape_only and not computed.isdisjoint(node.inputs)):
            computed.update(node.outputs)
    return computed


def _used_as_counts(model: ir.Model, layers: set[ir.Node]) -> set[ir.Value | None]:
    """Return the tensors that decide how many elements some node makes, with no layer in between."""
    counts: set[ir.Value | None] = set()
    for node in reversed(list(model.graph.all_nodes())):
        if op(node) in _TAKES_A_COUNT:
            first_slot = _TAKES_A_COUNT[op(node)]
            counts.update(node.inputs[first_slot:])
        if node not in layers and op(node) not in _COUNTS_ANEW and not counts.isdisjoint(node.outputs):
            counts.update(node.inputs)
    return counts


def _rounds_to_integers(node: ir.Node) -> bool:
    casts_to_integers = op(node) == "Cast" and attribute(node, "to") in (ir.DataType.INT32, ir.DataType.INT64)
    return op(node) in _ROUNDINGS or (casts_to_integers and is_float(node.inputs[0]))


def deciding_lengths(model: ir.Model) -> set[ir.Node]:
    """Return the nodes that compute an output's length from values.

    The least error in one of them can change a rounded duration, which moves all later output by a whole frame.
    """
    roundings = length_roundings(model)
    nodes = (node for node in model.graph.all_nodes() if not operator_of(node).reads_shape_only)
    return leading_to(set(roundings), nodes) if roundings else set()


def without_noise(model: ir.Model) -> ir.Model:
    """Return a copy of the model in which every normal or uniform random draw is replaced by its mean."""
    model = model.clone()
    editor = Editor(model)
    for node in [node for node in model.graph.all_nodes() if op(node).startswith(("RandomNormal", "RandomUniform"))]:
        if "Normal" in op(node):
            mean = attribute(node, "mean", 0.0)
        else:
            mean = (attribute(node, "low", 0.0) + attribute(node, "high", 1.0)) / 2
        if node.inputs:
            shape = editor.before(node, "Shape", node.inputs, "noise")
        else:
            shape = editor.constant(np.array(attribute(node, "shape")), "noise")
        dtype = ir.DataType(attribute(node, "dtype") or node.outputs[0].dtype or ir.DataType.FLOAT)
        fill = {"value": ir.tensor(np.array([mean], dtype.numpy()))}
        replace(node, editor.node("ConstantOfShape", [shape], "noise", fill))
    return model
