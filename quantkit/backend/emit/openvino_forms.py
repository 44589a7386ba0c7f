"""This module rewrites the forms that OpenVINO cannot compile into others with the same results."""

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.openvino_rules import empty_constant_behind, quantizes_float64_input
from quantkit.graph.editor import Editor, hand_on, insert, prune
from quantkit.graph.nodes import array_of, input_of, op, subgraphs_of


def write_for_openvino(model: ir.Model) -> None:
    """Rewrite a quantized model in place, so that it breaks none of OpenVINO's rules that it need not."""
    editor = Editor(model)
    for node in list(model.graph.all_nodes()):
        if op(node) == "If":
            for branch in subgraphs_of(node):
                _compute_empty_outputs(editor, branch)
        elif quantizes_float64_input(node):
            # OpenVINO looks through an Identity or a Sum of one input, and not through this copy.
            source = input_of(node)
            node.replace_input_with(0, editor.before(node, "Max", [source, source], f"{source.name}_copy"))
    prune(model)


def _compute_empty_outputs(editor: Editor, branch: ir.Graph) -> None:
    """Replace each empty constant that a branch returns by a ConstantOfShape, whose rank OpenVINO keeps.

    A merged decoder returns such constants in place of the encoder's keys and values, once those are in its cache.
    """
    for output in list(branch.outputs):
        constant = empty_constant_behind(output)
        if constant is None:
            continue
        empty = array_of(constant)
        shape = editor.constant(np.array(empty.shape, np.int64), f"{output.name}_shape")
        filler = {"value": ir.Tensor(np.zeros(1, empty.dtype))}
        computed = editor.node("ConstantOfShape", [shape], f"{output.name}_empty", filler)
        hand_on(output, insert(output.producer() or branch, computed))
