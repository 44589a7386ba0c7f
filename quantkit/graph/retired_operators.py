"""Rewrites the operators that the runtime has in the standard domain, and that ONNX lacks, with standard ones.

Most are experiments that ONNX dropped in opset 10, and that the runtime runs only in older models.
"""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, replace
from quantkit.graph.nodes import attribute, input_of, name_of, op, opset_of

_END_OF_AXIS = np.iinfo(np.int64).max
_RMS_NORM_OPSET = 23


def replace_retired_operators(model: ir.Model) -> None:
    """Replace each such node in a model whose opset has been raised to 13 or more."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        rewrite = _REPLACEMENTS.get(op(node))
        needs_later_outputs = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
        if rewrite is None or needs_later_outputs:
            continue
        if successor := rewrite(editor, node):
            replace(node, successor)


def _constant(editor: Editor, node: ir.Node, numbers: object) -> ir.Value:
    """Add a constant with the element type of the node's input."""
    dtype = input_of(node).dtype or ir.DataType.FLOAT
    return editor.constant(np.asarray(numbers, dtype.numpy()), f"{node.name}_constant")


def _scaled(editor: Editor, node: ir.Node, factor: float) -> ir.Value:
    """Add a Mul of the node's input by a factor, and return the product."""
    return editor.before(node, "Mul", [input_of(node), _constant(editor, node, factor)], f"{node.name}_scaled")


def _image_scaler(editor: Editor, node: ir.Node) -> ir.Node:
    """Write scale * x + bias, with one bias for each channel."""
    scaled = _scaled(editor, node, attribute(node, "scale", 1.0))
    bias = np.reshape(attribute(node, "bias", [0.0]), (-1, 1, 1))
    return editor.node("Add", [scaled, _constant(editor, node, bias)], name_of(node))


def _affine(editor: Editor, node: ir.Node) -> ir.Node:
    """Write alpha * x + beta."""
    scaled = _scaled(editor, node, attribute(node, "alpha", 1.0))
    return editor.node("Add", [scaled, _constant(editor, node, attribute(node, "beta", 0.0))], name_of(node))


def _scale(editor: Editor, node: ir.Node) -> ir.Node:
    return editor.node("Mul", [input_of(node), _constant(editor, node, attribute(node, "scale", 1.0))], name_of(node))


def _scaled_curve(editor: Editor, node: ir.Node) -> ir.Node:
    """Write alpha * curve(beta * x)."""
    curve = "Tanh" if op(node) == "ScaledTanh" else "Softplus"
    scaled = _scaled(editor, node, attribute(node, "beta", 1.0))
    curved = editor.before(node, curve, [scaled], f"{node.name}_{curve.lower()}")
    return editor.node("Mul", [curved, _constant(editor, node, attribute(node, "alpha", 1.0))], name_of(node))


def _crop(editor: Editor, node: ir.Node) -> ir.Node:
    """Write a Crop as a Slice of height and width. Its attribute `scale`, if given, is the size to keep."""
    left, top, right, bottom = attribute(node, "border")
    if size := attribute(node, "scale"):
        ends = [top + size[0], left + size[1]]
    else:
        ends = [-bottom or _END_OF_AXIS, -right or _END_OF_AXIS]
    starts = [top, left]
    axes = [2, 3]
    bounds = [editor.constant(np.array(numbers, np.int64), f"{node.name}_bounds") for numbers in (starts, ends, axes)]
    return editor.node("Slice", [input_of(node), *bounds], name_of(node))


def _dynamic_slice(editor: Editor, node: ir.Node) -> ir.Node:
    return editor.node("Slice", node.inputs, name_of(node))


def _rms_norm(editor: Editor, node: ir.Node) -> ir.Node | None:
    """Write the standard RMS norm. In an opset that lacks it, return None to keep the runtime's own."""
    if opset_of(editor.model) < _RMS_NORM_OPSET:
        return None
    return editor.node("RMSNormalization", node.inputs, name_of(node), dict(node.attributes))


_REPLACEMENTS: dict[str, Callable[[Editor, ir.Node], ir.Node | None]] = {
    "Affine": _affine,
    "Crop": _crop,
    "DynamicSlice": _dynamic_slice,
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": _scaled_curve,
    "Scale": _scale,
    "ScaledTanh": _scaled_curve,
    "SimplifiedLayerNormalization": _rms_norm,
}
