"""Merges chains of Unsqueeze nodes, which an exporter writes for an index such as `[None, None, :, None]`."""

import numpy as np

from quantkit.graph.editor import Editor
from quantkit.graph.nodes import array_of, input_of, is_constant, op, sole_reader


def merge_unsqueezes(editor: Editor) -> None:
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
        for axis in np.sort(later_axes):
            axes = np.append(axes + (axes >= axis), axis)
        node.replace_input_with(0, earlier.inputs[0])
        editor.set_input(node, 1, np.sort(axes), f"{node.name}_axes")
