"""A Softmax along an inner axis, as in a YOLOv8 head, written out as arithmetic.

ONNX Runtime transposes its input and its output, which takes five times as long: a tenth of a detector's time.
"""

import numpy as np
import onnx_ir as ir

from quantkit.backend.draft import Changes, Draft
from quantkit.graph.editor import Editor, replace
from quantkit.graph.nodes import attribute, input_of, name_of, op, rank_of


def expand_inner_softmaxes(draft: Draft) -> Changes:
    plan, changes = draft.plan, Changes()
    if not (plan.scheme.is_static and plan.scheme.target.expands_inner_softmax):
        return changes
    editor = Editor(draft.model)
    for node in list(draft.model.graph):
        if op(node) == "Softmax" and (rank := rank_of(input_of(node))) and not plan.assignment.refusal(node):
            axis = attribute(node, "axis", -1) % rank
            if 0 < axis < rank - 1:
                changes.placements[_expand(editor, node, axis)] = plan.placements[node]
                changes.places += 1
    return changes


def _expand(editor: Editor, node: ir.Node, axis: int) -> ir.Node:
    source, name = input_of(node), name_of(node)
    axes = editor.constant(np.array([axis]), f"{name}_axes")
    peak = editor.reduced(node, "ReduceMax", source, axis, f"{name}_peak")
    powers = editor.before(node, "Exp", [editor.before(node, "Sub", [source, peak], f"{name}_shifted")], f"{name}_exp")
    shares = editor.node("Div", [powers, editor.before(node, "ReduceSum", [powers, axes], f"{name}_sum")], name)
    replace(node, shares)
    return shares
