"""This pass writes a Softmax along an inner axis, as in a YOLOv8 head, out as arithmetic.

ONNX Runtime transposes its input and its output, which takes five times as long: a tenth of a detector's time.
"""

import numpy as np
import onnx_ir as ir

from quantkit.backend.draft import Changes, Draft
from quantkit.graph.editor import Editor, replace
from quantkit.graph.nodes import attribute, input_of, name_of, op, rank_of


def expand_inner_softmaxes(draft: Draft) -> Changes:
    """Expand each Softmax whose axis is neither the first nor the last, on the targets where that is faster."""
    plan = draft.plan
    changes = Changes()
    if not (plan.scheme.is_static and plan.scheme.target.expands_inner_softmax):
        return changes
    editor = Editor(draft.model)
    for node in list(draft.model.graph):
        if op(node) != "Softmax" or plan.assignment.refusal(node):
            continue
        rank = rank_of(input_of(node))
        if not rank:
            continue
        axis = attribute(node, "axis", -1) % rank
        if 0 < axis < rank - 1:
            division = _expand(editor, node, axis)
            changes.placements[division] = plan.placements[node]
            changes.places += 1
    return changes


def _expand(editor: Editor, node: ir.Node, axis: int) -> ir.Node:
    """Replace a Softmax by exp(x - max(x)) / sum(exp(x - max(x))), and return the Div."""
    source = input_of(node)
    name = name_of(node)
    axes = editor.constant(np.array([axis]), f"{name}_axes")
    peak = editor.reduced(node, "ReduceMax", source, axis, f"{name}_peak")
    shifted = editor.before(node, "Sub", [source, peak], f"{name}_shifted")
    powers = editor.before(node, "Exp", [shifted], f"{name}_exp")
    total = editor.before(node, "ReduceSum", [powers, axes], f"{name}_sum")
    division = editor.node("Div", [powers, total], name)
    replace(node, division)
    return division
