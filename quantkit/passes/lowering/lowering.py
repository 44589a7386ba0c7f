"""This pass writes per-channel arithmetic between integer nodes as 1x1 depthwise convolutions.

BatchNorm and HardSigmoid have no integer kernel, and a constant with one 8-bit scale would lose its small channels.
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
    """Replace each chain of per-channel scales and shifts by one depthwise convolution."""
    plan = draft.plan
    changes = Changes()
    editor = Editor(draft.model)
    axes = channel_axes(draft.model)

    def affine_of(node: ir.Node | None) -> Affine | None:
        # A node that an earlier chain absorbed has no graph.
        if node is None or node.graph is None or node not in plan.quantized_outputs:
            return None
        return channel_scaling(node, axes, plan.scheme.target.conv_ranks)

    if not plan.layers:
        return changes
    for node in list(plan.quantized_outputs):
        chain = affine_of(node)
        if chain is None:
            continue
        # A HardSigmoid is an affine step and then a clip, which ends the chain.
        clips = op(node) == "HardSigmoid"
        activation = plan.fused.get(node)
        while not clips:
            follower = sole_reader(node.outputs[0])
            step = affine_of(follower)
            if follower is None or not step:
                break
            chain = chain.then(step)
            clips = op(follower) == "HardSigmoid"
            activation = plan.fused.get(follower)
            absorb(node, follower)
        conv = scaling_conv(editor, chain.source, chain.scale, chain.shift, name_of(node))
        replace(node, conv)
        axes[conv.outputs[0]] = 1
        if clips:
            activation = _write_unit_clip(editor, conv, activation)
            axes[activation.outputs[0]] = 1
            changes.placements[activation] = FUSED
        changes.placements[conv] = scaling_placement(plan, node, activation)
        changes.places += 1
    return changes


def _write_unit_clip(editor: Editor, conv: ir.Node, activation: ir.Node | None) -> ir.Node:
    """Write a HardSigmoid's clip to [0, 1] behind the convolution, merged with any Relu or Clip that follows."""
    _, upper_bound = clip_bounds(activation) or (0, 1)
    if activation is not None:
        absorb(conv, activation)
    bounds = [editor.constant(np.float32(bound), f"{conv.name}_bound") for bound in (0, min(upper_bound, 1))]
    return editor.after(conv.outputs[0], "Clip", bounds, "clip")


def scaling_placement(plan: Plan, like: ir.Node, fused: ir.Node | None = None) -> Placement:
    """Place a convolution from `scaling_conv`, so that it has the activation format of the node `like`."""
    precision = Precision(Mode.INTEGER, plan.activations(like), plan.assignment.default.stored().weights)
    return Placement(precision, None, (0,), rounds_output=True, fused=fused)


def scaling_conv(editor: Editor, source: ir.Value, scale: Array, shift: Array, name: str) -> ir.Node:
    """Make a depthwise convolution that computes `source * scale + shift`. The caller inserts it."""
    spatial = (rank_of(source) or 4) - 2
    weight = editor.constant(scale.astype(np.float32).reshape(-1, 1, *[1] * spatial), f"{name}_weight")
    bias = editor.constant(shift.astype(np.float32), f"{name}_bias")
    conv = editor.node("Conv", [source, weight, bias], name, {"group": len(scale), "kernel_shape": [1] * spatial})
    conv.outputs[0].type = source.type
    conv.outputs[0].shape = source.shape
    conv.doc_string = HELPER
    return conv
