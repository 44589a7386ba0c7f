"""Removes nodes that exporters leave around masks and indices. A decoder pays for each of them at every step."""

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, bypass
from quantkit.graph.nodes import array_of, dims, input_of, is_constant, op, scalar_of, sole_reader


def drop_idle_nodes(editor: Editor) -> None:
    """Remove each Concat of one tensor, and each And with a constant True."""
    for node in list(editor.model.graph.all_nodes()):
        if op(node) not in ("And", "Concat") or node.outputs[0].is_graph_output():
            continue
        operands = [value for value in node.inputs if op(node) == "Concat" or not _is_true(value)]
        if len(operands) == 1:
            node.replace_input_with(0, operands[0])
            bypass(node)


def _is_true(value: ir.Value | None) -> bool:
    return value is not None and scalar_of(value) == 1 and dims(value) == ()


def merge_unsqueezes(editor: Editor) -> None:
    """Merge the chain of Unsqueeze nodes that stands for an index such as `[None, None, :, None]`."""
    for node in editor.model.graph.all_nodes():
        earlier = input_of(node).producer() if op(node) == "Unsqueeze" else None
        if earlier is None or op(earlier) != "Unsqueeze" or sole_reader(earlier.outputs[0]) is not node:
            continue
        if not is_constant(earlier.inputs[1]) or not is_constant(node.inputs[1]):
            continue
        axes = array_of(input_of(earlier, 1)).ravel()
        later_axes = array_of(input_of(node, 1)).ravel()
        # A negative axis cannot be placed without the rank.
        if (axes < 0).any() or (later_axes < 0).any():
            continue
        # Each later axis moves the ones at or behind it up by one.
        for axis in np.sort(later_axes):
            axes = np.append(np.where(axes >= axis, axes + 1, axes), axis)
        node.replace_input_with(0, earlier.inputs[0])
        editor.set_input(node, 1, np.sort(axes), f"{node.name}_axes")
