"""Per-channel arithmetic between integer nodes, written as 1x1 depthwise convolutions.

BatchNorm and HardSigmoid have no integer kernel, and a constant on one 8-bit grid would serve its small channels badly.
A depthwise convolution is fast, has a scale for each channel, and lets equalization pass through.
"""

import numpy as np
import onnx_ir as ir

from quantkit.backend.draft import Changes, Draft
from quantkit.backend.plan.placement import FUSED
from quantkit.backend.plan.plan import Placement, Plan
from quantkit.backend.plan.precision import Precision
from quantkit.core.modes import Mode
from quantkit.core.types import Array
from quantkit.graph.affine import Affine, channel_scaling
from quantkit.graph.editor import Editor, absorb, replace
from quantkit.graph.nodes import HELPER, clip_bounds, name_of, op, rank_of, sole_reader
from quantkit.graph.roles import channel_axes


def lower_channel_arithmetic(draft: Draft) -> Changes:
    plan, changes = draft.plan, Changes()
    editor, axes, ranks = Editor(draft.model), channel_axes(draft.model), plan.scheme.target.conv_ranks

    def scaling(node: ir.Node | None) -> Affine | None:
        if node is None or node.graph is None or node not in plan.quantized_outputs:
            return None
        return channel_scaling(node, axes, ranks)

    for node in list(plan.quantized_outputs):
        if not plan.layers or (total := scaling(node)) is None:
            continue
        clips, activation = op(node) == "HardSigmoid", plan.fused.get(node)
        while not clips and (step := scaling(follower := sole_reader(node.outputs[0]))):
            assert follower is not None
            total, clips, activation = total.then(step), op(follower) == "HardSigmoid", plan.fused.get(follower)
            absorb(node, follower)
        conv = scaling_conv(editor, total.source, total.scale, total.shift, name_of(node))
        replace(node, conv)
        axes[conv.outputs[0]] = 1
        if clips:
            top = min((clip_bounds(activation) or (0, 1))[1], 1)
            if activation is not None:
                absorb(conv, activation)
            bounds = [editor.constant(np.float32(bound), f"{conv.name}_bound") for bound in (0, top)]
            activation = editor.after(conv.outputs[0], "Clip", bounds, "clip")
            axes[activation.outputs[0]], changes.placements[activation] = 1, FUSED
        changes.placements[conv] = scaling_placement(plan, node, activation)
        changes.places += 1
    return changes


def scaling_placement(plan: Plan, like: ir.Node, fused: ir.Node | None = None) -> Placement:
    """For a convolution from `scaling_conv`, which reads and writes in the format of that node."""
    precision = Precision(Mode.INTEGER, plan.activations(like), plan.assignment.default.stored().weights)
    return Placement(precision, None, (0,), rounds_output=True, fused=fused)


def scaling_conv(editor: Editor, source: ir.Value, scale: Array, shift: Array, name: str) -> ir.Node:
    spatial = (rank_of(source) or 4) - 2
    weight = editor.constant(scale.astype(np.float32).reshape(-1, 1, *[1] * spatial), f"{name}_weight")
    bias = editor.constant(shift.astype(np.float32), f"{name}_bias")
    conv = editor.node("Conv", [source, weight, bias], name, {"group": len(scale), "kernel_shape": [1] * spatial})
    conv.outputs[0].type, conv.outputs[0].shape = source.type, source.shape
    conv.doc_string = HELPER
    return conv
