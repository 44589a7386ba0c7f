"""Smoothing: an activation that float nodes compute is evened out across channels before it meets its grid.

The gains go into the norm that makes the tensor where that is possible, and into a Mul of their own where it pays.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.channel_balance import balance
from quantkit.algorithms.channels import (
    along_axis,
    as_activation,
    as_reader,
    can_rescale,
    divide_inputs,
    fold_into_norm,
    with_needed_ranges,
)
from quantkit.backend.draft import Changes, Draft
from quantkit.calibration.layer_inputs import input_stats
from quantkit.calibration.statistics import Statistics, TensorStats
from quantkit.core.types import Array
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer, norm_sites
from quantkit.graph.nodes import (
    is_constant,
    name_of,
    readers,
)

_WORTHWHILE = 0.9
# The noise that a Mul of its own has to remove, as a share of the signal's power.
_PRICE_OF_A_NODE = 3e-5


def smooth(draft: Draft) -> Changes:
    plan, statistics, editor, changes = draft.plan, draft.statistics, Editor(draft.model), Changes()
    by_source: dict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in plan.integer_layers():
        by_source[layer.source].append(layer)
    for source, layers in by_source.items():
        able = all(can_rescale(layer, plan) and input_stats(layer, statistics) for layer in layers)
        quantized_reads = sum(slot in plan.quantized_inputs.get(node, ()) for node, slot in source.uses())
        if able and source not in plan.writers and not is_constant(source) and quantized_reads == len(layers):
            changes.statistics |= _smooth_tensor(editor, source, layers, draft)
    changes.places = len(changes.statistics)
    return changes


def _smooth_tensor(editor: Editor, source: ir.Value, layers: list[Layer], draft: Draft) -> Statistics:
    """The statistics of the smoothed tensor, if it was worth smoothing."""
    plan, stats = draft.plan, with_needed_ranges(draft.statistics[name_of(source)], draft.method)
    steps = min(plan.activations(layer.node).type.steps for layer in layers)
    channels = np.arange(len(stats.low))
    only_layers = len(readers(source)) == len(layers) and not source.is_graph_output()
    norm = norm_sites(source, len(channels)) if only_layers and not layers[0].kernel else None
    weights = [as_reader(layer, stats, channels, plan.formats[layer.weight.value].per_channel) for layer in layers]
    shifts = [np.zeros(len(channels))]
    # Centring each channel is free where biases on both sides can take it.
    if (
        norm
        and norm[1]
        and all(
            layer.bias_site() and (layer.has_bias_input or layer.node not in plan.quantized_outputs) for layer in layers
        )
    ):
        shifts.append(-(stats.low + stats.high) / 2)
    ceiling = np.full(len(channels), np.inf)
    trials = [
        balance([as_activation(stats.transformed(np.ones(1), shift), channels)], weights, [], ceiling, steps)
        for shift in shifts
    ]
    best, shift = min(zip(trials, shifts, strict=True), key=lambda trial: trial[0].noise_after)
    before = trials[0].noise_before
    if best.noise_after > _WORTHWHILE * before or (not norm and before - best.noise_after < _PRICE_OF_A_NODE):
        return {}
    for layer in layers:
        if shift.any():
            layer.write_bias(editor, layer.bias() - layer.weight.matrix() @ shift.astype(np.float32))
        divide_inputs(layer, best.gains)
    smoothed = (
        fold_into_norm(editor, source, norm, best.gains, shift)
        if norm
        else _multiply(editor, source, layers, best.gains, stats)
    )
    return {name_of(smoothed): stats.transformed(best.gains, shift * best.gains)}


def _multiply(editor: Editor, source: ir.Value, layers: list[Layer], gains: Array, stats: TensorStats) -> ir.Value:
    factors = editor.constant(along_axis(gains, layers[0].channel_axis, len(stats.shape)), f"{source.name}_gains")
    node = editor.node("Mul", [source, factors], f"{source.name}_smoothed")
    if (producer := source.producer()) is not None:
        producer.append(node)
    else:
        assert source.graph is not None
        source.graph[0].prepend(node)
    node.outputs[0].type, node.outputs[0].shape = source.type, source.shape
    for layer in layers:
        layer.node.replace_input_with(0, node.outputs[0])
    return node.outputs[0]
