"""A PRelu between integer nodes, written as x + Relu((slope - 1) * x).

It has no integer kernel, and going to float and back for it costs more than the convolutions around it gain.
"""

from dataclasses import replace as changed

import numpy as np

from quantkit.backend.draft import Changes, Draft
from quantkit.backend.plan.placement import FUSED
from quantkit.calibration.statistics import TensorStats
from quantkit.graph.affine import prelu_slopes
from quantkit.graph.editor import Editor, insert, replace
from quantkit.graph.nodes import input_of, name_of
from quantkit.graph.roles import channel_axes
from quantkit.passes.lowering.lowering import scaling_conv, scaling_placement


def lower_prelus(draft: Draft) -> Changes:
    plan, changes = draft.plan, Changes()
    editor, axes = Editor(draft.model), channel_axes(draft.model)
    lowered = [(node, prelu_slopes(node, axes, plan.scheme.target.conv_ranks)) for node in plan.quantized_outputs]
    # Read before the graph changes, since a PRelu may follow another.
    ranges = {
        node: draft.statistics.get(name_of(plan.owners[input_of(node)]))
        for node, slopes in lowered
        if slopes is not None
    }
    for node, slopes in lowered:
        if slopes is None:
            continue
        source, stats = input_of(node), ranges[node]
        conv = scaling_conv(editor, source, slopes - 1, np.zeros(len(slopes)), f"{node.name}_below")
        insert(node, conv)
        relu = editor.after(conv.outputs[0], "Relu", [], "relu")
        add = editor.node("Add", [source, relu.outputs[0]], name_of(node))
        replace(node, add)
        lowest = -1.0 if stats is None else stats.low if stats.has_channels(1, len(slopes)) else stats.extremes[0]
        changes.statistics[name_of(relu.outputs[0])] = TensorStats.of_range(
            0, float(np.max((slopes - 1) * lowest, initial=0))
        )
        both = changed(plan.placements[node], quantized_inputs=(0, 1))
        changes.placements |= {conv: scaling_placement(plan, node, relu), relu: FUSED, add: both}
        changes.places += 1
    return changes
