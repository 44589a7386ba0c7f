"""Channel equalization: the layers that write a tensor lift its quiet channels, and those that read it undo that."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.channel_balance import Balance, balance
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
_WORTHWHILE = 0.9
# Undoing a gain with a node of its own takes time. It has to remove this much noise, as a share of the signal's power.
# A node between integer ones costs most, since a convolutional network has many such places.
_PRICE_IN_FLOAT, _PRICE_ON_INTEGERS = 3e-4, 3e-3


def equalize(draft: Draft) -> Changes:
    plan, statistics, editor, changes = draft.plan, draft.statistics, Editor(draft.model), Changes()
    # From the back, so that the rows of a group's readers are already on the scale that matters downstream.
    for group in reversed(find_groups(draft.model, plan, statistics)):
        needed = {
            value: with_needed_ranges(stats, draft.method)
            for value, gains in group.tensors.items()
            if (stats := statistics.get(name_of(value))) and stats.has_channels(group.axes[value], len(gains))
        }
        if (choice := _choose(group, plan, needed)) is not None:
            _apply(editor, group, draft, needed, choice, changes)
            changes.places += 1
    return changes


def _ceilings(group: Group, plan: Plan, needed: dict[ir.Value, TensorStats]) -> Array:
    ceiling = np.full(group.size, np.inf)
    for gains in group.fixed:
        ceiling[gains] = 1
    for value, gains in group.tensors.items():
        top = (clip_bounds(value.producer()) or (0, np.inf))[1]
        if value not in needed and (plan.owners.get(value) is value or top < np.inf):
            ceiling[gains] = 1
        elif top < np.inf:
            # The Clip stays where it is, so a channel may rise only until its peak meets it.
            np.minimum.at(ceiling, gains, top / np.maximum(needed[value].high, 1e-30))
    for value in group.exits:
        if value not in needed:
            ceiling[group.tensors[value]] = 1
    return ceiling


def _choose(group: Group, plan: Plan, needed: dict[ir.Value, TensorStats]) -> Array | None:
    ceiling = _ceilings(group, plan, needed)
    activations = [
        as_activation(stats, group.tensors[value]) for value, stats in needed.items() if plan.owners.get(value) is value
    ]
    if not activations or (ceiling <= 1).all():
        return None
    readers = [
        as_reader(
            layer, needed[layer.source], group.tensors[layer.source], plan.formats[layer.weight.value].per_channel
        )
        for layer in group.readers
    ]
    exits = [(group.tensors[value], needed[value].variance) for value in group.exits if value in needed]

    steps = min(plan.activations(layer.node).type.steps for layer in (*group.writers, *group.readers))

    def best() -> Balance:
        return balance(activations, readers, exits, ceiling, steps)

    result = best()

    def price(nodes: list[ir.Node]) -> float:
        return _PRICE_ON_INTEGERS if any(node in plan.quantized_inputs for node in nodes) else _PRICE_IN_FLOAT

    unpaid = [value for value, nodes in group.exits.items() if result.saved[group.tensors[value]].sum() < price(nodes)]
    if unpaid:
        for value in unpaid:
            ceiling[group.tensors[value]] = 1
        if (ceiling <= 1).all():
            return None
        result = best()
    return result.gains if result.noise_after < _WORTHWHILE * result.noise_before else None


def _apply(
    editor: Editor, group: Group, draft: Draft, needed: dict[ir.Value, TensorStats], gains: Array, changes: Changes
) -> None:
    for layer in group.readers:
        divide_inputs(layer, gains[group.tensors[layer.source]])
    for layer in group.writers:
        multiply_outputs(editor, layer, gains[group.tensors[layer.result]])
    for value, indices in group.tensors.items():
        if (gains[indices] == 1).all():
            continue
        name = name_of(value)
        rename(editor, value, "equalized")
        if value in needed:
            changes.statistics[name_of(value)] = needed[value].transformed(gains[indices])
        if value in group.exits:
            _restore(editor, value, name, 1 / gains[indices], group, draft, changes)


def _restore(
    editor: Editor, value: ir.Value, name: str, factors: Array, group: Group, draft: Draft, changes: Changes
) -> None:
    """Give the nodes that need the true tensor a copy of it, under its old name."""
    nodes, axis, plan, statistics = group.exits[value], group.axes[value], draft.plan, draft.statistics
    producer = value.producer()
    assert producer is not None
    if (
        axis == 1
        and all(node in plan.quantized_inputs for node in nodes)
        and "Conv" in plan.scheme.target.quantized_output_ops
    ):
        undo = scaling_conv(editor, value, factors, np.zeros(len(factors)), f"{producer.name}_restore")
        changes.placements[undo] = scaling_placement(plan, nodes[0])
        if all(op(node) == "Sigmoid" and is_multiplier(node.outputs[0]) for node in nodes):
            changes.statistics[name] = replace(statistics[name], response=Response("sigmoid"))
    else:
        constant = editor.constant(along_axis(factors, axis, len(statistics[name].shape)), f"{name}_gains")
        undo = editor.node("Mul", [value, constant], f"{producer.name}_restore")
        undo.outputs[0].type, undo.outputs[0].shape = value.type, value.shape
    producer.append(undo)
    undo.outputs[0].name = name
    for node, slot in list(value.uses()):
        if node in nodes:
            node.replace_input_with(slot, undo.outputs[0])
