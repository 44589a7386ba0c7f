"""Models that decide how long their output is, as speech synthesis does by rounding each sound's duration."""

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
    """The nodes that round what layers have computed into a count."""
    layers = {each.node for each in find_products(model) if each.weight is not None}
    computed: set[ir.Value | None] = set()
    for node in model.graph.all_nodes():
        if node in layers or (not operator_of(node).reads_shape_only and not computed.isdisjoint(node.inputs)):
            computed.update(node.outputs)
    counts: set[ir.Value | None] = set()
    for node in reversed(list(model.graph.all_nodes())):
        counts.update(node.inputs[_TAKES_A_COUNT[op(node)] :] if op(node) in _TAKES_A_COUNT else ())
        if node not in layers and op(node) not in _COUNTS_ANEW and not counts.isdisjoint(node.outputs):
            counts.update(node.inputs)
    return [
        node
        for node in model.graph.all_nodes()
        if _rounds(node) and node.outputs[0] in counts and node.inputs[0] in computed
    ]


def _rounds(node: ir.Node) -> bool:
    to_count = op(node) == "Cast" and attribute(node, "to") in (ir.DataType.INT32, ir.DataType.INT64)
    return op(node) in _ROUNDINGS or (to_count and is_float(node.inputs[0]))


def deciding_lengths(model: ir.Model) -> set[ir.Node]:
    """All that such a rounding depends on. The least error there moves everything after it by a whole frame."""
    roundings = length_roundings(model)
    nodes = (node for node in model.graph.all_nodes() if not operator_of(node).reads_shape_only)
    return leading_to(set(roundings), nodes) if roundings else set()


def without_noise(model: ir.Model) -> ir.Model:
    """A copy in which every normal or uniform draw is its mean."""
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
