"""This pass writes a PRelu between integer nodes as x + Relu((slope - 1) * x).

It has no integer kernel, and going to float and back for it costs more than the convolutions around it gain.
"""

from dataclasses import replace as changed

import numpy as np
import onnx_ir as ir

from quantkit.backend.draft import Changes, Draft
from quantkit.backend.plan.placement import FUSED
from quantkit.calibration.statistics import TensorStats
from quantkit.core.types import Array
from quantkit.graph.affine import prelu_slopes
from quantkit.graph.editor import Editor, insert, replace
from quantkit.graph.nodes import input_of, name_of
from quantkit.graph.roles import channel_axes
from quantkit.passes.lowering.lowering import scaling_conv, scaling_placement


def lower_prelus(draft: Draft) -> Changes:
    """Replace each PRelu on integers by a depthwise convolution, a fused Relu and an Add."""
    plan = draft.plan
    changes = Changes()
    editor = Editor(draft.model)
    axes = channel_axes(draft.model)
    # These are all read before the graph changes, since one PRelu may follow another.
    prelus: list[tuple[ir.Node, Array, TensorStats | None]] = []
    for node in plan.quantized_outputs:
        slopes = prelu_slopes(node, axes, plan.scheme.target.conv_ranks)
        if slopes is not None:
            prelus.append((node, slopes, draft.statistics.get(name_of(plan.owners[input_of(node)]))))
    for node, slopes, stats in prelus:
        source = input_of(node)
        conv = scaling_conv(editor, source, slopes - 1, np.zeros(len(slopes)), f"{node.name}_below")
        insert(node, conv)
        relu = editor.after(conv.outputs[0], "Relu", [], "relu")
        add = editor.node("Add", [source, relu.outputs[0]], name_of(node))
        replace(node, add)
        relu_peak = float(np.max((slopes - 1) * _lowest_input(stats, len(slopes)), initial=0))
        changes.statistics[name_of(relu.outputs[0])] = TensorStats.of_range(0, relu_peak)
        changes.placements[conv] = scaling_placement(plan, node, relu)
        changes.placements[relu] = FUSED
        changes.placements[add] = changed(plan.placements[node], quantized_inputs=(0, 1))
        changes.places += 1
    return changes


def _lowest_input(stats: TensorStats | None, channels: int) -> Array | float:
    """Return the minimum of each channel if that is known, or else of the tensor, or else a guess."""
    if stats is None:
        return -1.0
    return stats.low if stats.has_channels(1, channels) else stats.extremes[0]
