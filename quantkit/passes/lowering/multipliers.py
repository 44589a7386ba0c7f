"""This pass writes a depthwise convolution with a channel multiplier as a plain one on copies of its input.

With several filters for each channel, QLinearConv runs each channel as a matrix product of its own, at a tenth of
float's speed. A Concat of copies gives each filter a channel to itself. That puts the outputs in another order, which
the weights of the next convolutions absorb.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.backend.draft import Changes, Draft
from quantkit.backend.plan.plan import Placement
from quantkit.backend.plan.precision import Precision
from quantkit.calibration.statistics import TensorStats
from quantkit.core.modes import Mode
from quantkit.core.types import Array
from quantkit.graph.editor import Editor, insert
from quantkit.graph.layers import Layer
from quantkit.graph.multipliers import ChannelOrderUsers, channel_order_users
from quantkit.graph.nodes import array_of, name_of


def lower_multipliers(draft: Draft) -> Changes:
    """Replace each integer convolution with a channel multiplier by a Concat and a plain depthwise convolution."""
    changes = Changes()
    if not draft.plan.scheme.target.loops_over_groups:
        return changes
    editor = Editor(draft.model)
    for layer in draft.plan.integer_layers():
        users = channel_order_users(layer)
        if users is None:
            continue
        _reorder_outputs(editor, layer, users, draft, changes)
        _read_copies(editor, layer, draft, changes)
        changes.places += 1
    return changes


def _reorder_outputs(editor: Editor, layer: Layer, users: ChannelOrderUsers, draft: Draft, changes: Changes) -> None:
    """Put every channel's first filter first, then every channel's second, and so on."""
    channels = layer.weight.rows
    order = np.arange(channels).reshape(layer.groups, -1).T.reshape(-1)
    layer.weight.write(array_of(layer.weight.value)[order])
    if layer.bias_site():
        layer.write_bias(editor, layer.bias()[order])
    for weight in users.weights:
        weight.write(np.take(array_of(weight.value), order, axis=1))
    for tensor in users.tensors:
        stats = draft.statistics.get(name_of(tensor))
        # It gets a new name, so that no table or comparison takes it for the original.
        tensor.name = editor.value_names.fresh(f"{tensor.name}_reordered")
        if stats:
            changes.statistics[name_of(tensor)] = _picked_channels(stats, channels, order)


def _read_copies(editor: Editor, layer: Layer, draft: Draft, changes: Changes) -> None:
    """Give the layer a copy of its input for each filter of a channel, and a group for each filter."""
    conv = layer.node
    source = layer.source
    channels = layer.groups
    multiplier = layer.weight.rows // channels
    concat = editor.node("Concat", [source] * multiplier, f"{conv.name}_copies", {"axis": 1})
    copies = insert(conv, concat)
    copies.type = source.type
    if source.shape is not None:
        copies.shape = ir.Shape([source.shape[0], layer.weight.rows, *source.shape[2:]])
    conv.replace_input_with(0, copies)
    conv.attributes.add(ir.AttrInt64("group", layer.weight.rows))
    precision = Precision(Mode.INTEGER, draft.plan.activations(conv))
    changes.placements[concat] = Placement(precision, quantized_inputs=tuple(range(multiplier)), rounds_output=True)
    stats = draft.statistics[name_of(source)]
    changes.statistics[name_of(copies)] = _picked_channels(stats, channels, np.tile(np.arange(channels), multiplier))


def _picked_channels(stats: TensorStats, channels: int, picked: Array) -> TensorStats:
    """Return the statistics of a tensor that is made of these of the channels, each equally often."""
    if stats.sums is None or not stats.has_channels(1, channels):
        return stats
    shape = (stats.shape[0], len(picked), *stats.shape[2:])
    return replace(stats, low=stats.low[picked], high=stats.high[picked], sums=stats.sums[:, picked], shape=shape)
