"""In equalization, the layers that write a tensor lift its quiet channels, and those that read it undo that."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.channel_balance import Exit, balance
from quantkit.algorithms.channels import (
    along_axis,
    as_activation,
    as_reader,
    divide_inputs,
    multiply_outputs,
    rename,
    with_needed_ranges,
)
from quantkit.algorithms.equalization.channel_groups import Group, find_groups
from quantkit.backend.draft import Changes, Draft
from quantkit.backend.plan.plan import Plan
from quantkit.calibration.statistics import TensorStats
from quantkit.core.types import Array
from quantkit.graph.editor import Editor
from quantkit.graph.nodes import clip_bounds, name_of, op
from quantkit.graph.roles import is_multiplier
from quantkit.numerics.responses import Response
from quantkit.passes.lowering.lowering import scaling_conv, scaling_placement

# The estimate leaves out range search, so a small gain is no gain.
_WORTHWHILE_NOISE = 0.9
# A node that undoes the scales takes time, so they have to remove this much noise, as a share of the signal's power.
_PRICE_IN_FLOAT = 3e-4
# A node between integer ones costs most, since a convolutional network has many such places.
_PRICE_ON_INTEGERS = 3e-3


def equalize(draft: Draft) -> Changes:
    """Rescale the channels of each group of tensors for which that lowers the predicted noise."""
    editor = Editor(draft.model)
    changes = Changes()
    # Going from the back means that the rows of a group's readers are already on the scale that matters downstream.
    for group in reversed(find_groups(draft.model, draft.plan, draft.statistics)):
        statistics = _channel_statistics(group, draft)
        scales = _choose_scales(group, draft.plan, statistics)
        if scales is not None:
            _apply(editor, group, draft, statistics, scales, changes)
            changes.places += 1
    return changes


def _channel_statistics(group: Group, draft: Draft) -> dict[ir.Value, TensorStats]:
    """Return the statistics of those of the group's tensors that were observed for each channel."""
    statistics = {}
    for value, indices in group.tensors.items():
        stats = draft.statistics.get(name_of(value))
        if stats and stats.has_channels(group.axes[value], len(indices)):
            statistics[value] = with_needed_ranges(stats, draft.method)
    return statistics


def _has_own_quantizer(value: ir.Value, plan: Plan) -> bool:
    return plan.owners.get(value) is value


def _largest_scales(group: Group, plan: Plan, statistics: dict[ir.Value, TensorStats]) -> Array:
    """Return the most that each scale may be. It is 1 where a channel is fixed, or lacks the statistics it needs."""
    ceiling = np.full(group.size, np.inf)
    for indices in group.fixed:
        ceiling[indices] = 1
    for value, indices in group.tensors.items():
        _, clip_high = clip_bounds(value.producer()) or (0, np.inf)
        is_clipped = clip_high < np.inf
        if value not in statistics and (_has_own_quantizer(value, plan) or is_clipped):
            ceiling[indices] = 1
        elif is_clipped:
            # The Clip stays where it is, so a channel may rise only until its peak meets it.
            np.minimum.at(ceiling, indices, clip_high / np.maximum(statistics[value].high, 1e-30))
    for value in group.exits:
        if value not in statistics:
            ceiling[group.tensors[value]] = 1
    return ceiling


def _choose_scales(group: Group, plan: Plan, statistics: dict[ir.Value, TensorStats]) -> Array | None:
    """Return the group's scales, or None if they would remove too little noise."""
    ceiling = _largest_scales(group, plan, statistics)
    activations = []
    for value, stats in statistics.items():
        if _has_own_quantizer(value, plan):
            activations.append(as_activation(stats, group.tensors[value]))
    if not activations or (ceiling <= 1).all():
        return None
    readers = []
    for layer in group.readers:
        per_channel = plan.formats[layer.weight.value].per_channel
        readers.append(as_reader(layer, statistics[layer.source], group.tensors[layer.source], per_channel))
    exits = [Exit(group.tensors[value], statistics[value].variance) for value in group.exits if value in statistics]
    levels = min(plan.activations(layer.node).type.steps for layer in (*group.writers, *group.readers))
    result = balance(activations, readers, exits, ceiling, levels)

    # An exit needs a node to undo its scales. Where they do not pay for it, they stay 1 and the rest is chosen again.
    has_unpaid_exit = False
    for value, nodes in group.exits.items():
        indices = group.tensors[value]
        is_on_integers = any(node in plan.quantized_inputs for node in nodes)
        price = _PRICE_ON_INTEGERS if is_on_integers else _PRICE_IN_FLOAT
        if result.saved[indices].sum() < price:
            ceiling[indices] = 1
            has_unpaid_exit = True
    if has_unpaid_exit:
        if (ceiling <= 1).all():
            return None
        result = balance(activations, readers, exits, ceiling, levels)
    if result.noise_after < _WORTHWHILE_NOISE * result.noise_before:
        return result.scales
    return None


def _apply(
    editor: Editor, group: Group, draft: Draft, statistics: dict[ir.Value, TensorStats], scales: Array, changes: Changes
) -> None:
    """Multiply the group's tensors by the scales in the layers that write them, and undo that for all their readers."""
    for layer in group.readers:
        divide_inputs(layer, scales[group.tensors[layer.source]])
    for layer in group.writers:
        multiply_outputs(editor, layer, scales[group.tensors[layer.result]])
    for value, indices in group.tensors.items():
        channel_scales = scales[indices]
        if (channel_scales == 1).all():
            continue
        old_name = name_of(value)
        rename(editor, value, "equalized")
        if value in statistics:
            changes.statistics[name_of(value)] = statistics[value].transformed(channel_scales)
        if value in group.exits:
            _restore(editor, value, old_name, 1 / channel_scales, group, draft, changes)


def _restore(
    editor: Editor, value: ir.Value, old_name: str, factors: Array, group: Group, draft: Draft, changes: Changes
) -> None:
    """Give the nodes that need the unscaled tensor a copy of it, multiplied by `factors`, under its old name."""
    nodes = group.exits[value]
    axis = group.axes[value]
    plan = draft.plan
    producer = value.producer()
    assert producer is not None
    stays_on_integers = axis == 1 and all(node in plan.quantized_inputs for node in nodes)
    if stays_on_integers and "Conv" in plan.scheme.target.quantized_output_ops:
        # A depthwise convolution scales each channel without leaving integers.
        undo = scaling_conv(editor, value, factors, np.zeros(len(factors)), f"{producer.name}_restore")
        changes.placements[undo] = scaling_placement(plan, nodes[0])
        if all(op(node) == "Sigmoid" and is_multiplier(node.outputs[0]) for node in nodes):
            # Only gates read the copy, so its range can be chosen for what a sigmoid passes on.
            changes.statistics[old_name] = replace(draft.statistics[old_name], response=Response("sigmoid"))
    else:
        rank = len(draft.statistics[old_name].shape)
        constant = editor.constant(along_axis(factors, axis, rank), f"{old_name}_gains")
        undo = editor.node("Mul", [value, constant], f"{producer.name}_restore")
        undo.outputs[0].type = value.type
        undo.outputs[0].shape = value.shape
    producer.append(undo)
    undo.outputs[0].name = old_name
    for node, slot in list(value.uses()):
        if node in nodes:
            node.replace_input_with(slot, undo.outputs[0])
