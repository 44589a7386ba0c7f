"""A Softmax along an inner axis, as in a YOLOv8 head, written out as arithmetic.

ONNX Runtime transposes its input and its output, which takes five times as long: a tenth of a detector's time.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, replace
from quantkit.graph.nodes import attribute, input_of, name_of, op, opset_of, rank_of


def expand_inner_softmaxes(editor: Editor) -> None:
    for node in list(editor.model.graph):
        axis = attribute(node, "axis", -1)
        if op(node) == "Softmax" and 0 < axis < (rank_of(input_of(node)) or 0) - 1:
            _expand(editor, node, axis)


def _expand(editor: Editor, node: ir.Node, axis: int) -> None:
    source, name = input_of(node), name_of(node)
    axes = editor.constant(np.array([axis]), f"{name}_axes")
    if opset_of(editor.model) < 18:
        peak = editor.before(node, "ReduceMax", [source], f"{name}_peak", axes=[axis])
    else:
        peak = editor.before(node, "ReduceMax", [source, axes], f"{name}_peak")
    powers = editor.before(node, "Exp", [editor.before(node, "Sub", [source, peak], f"{name}_shifted")], f"{name}_exp")
    replace(node, editor.node("Div", [powers, editor.before(node, "ReduceSum", [powers, axes], f"{name}_sum")], name))
