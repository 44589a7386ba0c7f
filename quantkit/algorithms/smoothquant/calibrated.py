"""SmoothQuant for static quantization evens out the channels of a float activation before it is quantized.

The smoothing scales fold into the norm that makes the tensor where that is possible, and get a Mul where that pays.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.channel_balance import Balance, balance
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
from quantkit.backend.plan.plan import Plan
from quantkit.calibration.layer_inputs import input_stats
from quantkit.calibration.statistics import Statistics, TensorStats
from quantkit.core.types import Array
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer, norm_sites
from quantkit.graph.nodes import is_constant, name_of, readers

# The noise is only an estimate, so smoothing has to bring it down to this share to count as a gain.
_WORTHWHILE_NOISE = 0.9
# A Mul of its own takes time, so it has to remove this much noise, as a share of the signal's power.
_PRICE_OF_A_NODE = 3e-5


def smooth(draft: Draft) -> Changes:
    """Smooth each float tensor that integer layers read, wherever that lowers the predicted noise."""
    editor = Editor(draft.model)
    changes = Changes()
    layers_by_source: dict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in draft.plan.integer_layers():
        layers_by_source[layer.source].append(layer)
    for source, layers in layers_by_source.items():
        if _can_smooth(source, layers, draft):
            changes.statistics |= _smooth_tensor(editor, source, layers, draft)
    changes.places = len(changes.statistics)
    return changes


def _can_smooth(source: ir.Value, layers: list[Layer], draft: Draft) -> bool:
    """Return whether float nodes compute the tensor, and everything that reads it quantized can undo its scales."""
    plan = draft.plan
    if not all(can_rescale(layer, plan) and input_stats(layer, draft.statistics) for layer in layers):
        return False
    if source in plan.writers or is_constant(source):
        return False
    quantized_reads = [node for node, slot in source.uses() if slot in plan.quantized_inputs.get(node, ())]
    return len(quantized_reads) == len(layers)


def _smooth_tensor(editor: Editor, source: ir.Value, layers: list[Layer], draft: Draft) -> Statistics:
    """Smooth one tensor if that pays, and return the statistics of the result. They are empty if nothing changed."""
    plan = draft.plan
    stats = with_needed_ranges(draft.statistics[name_of(source)], draft.method)
    levels = min(plan.activations(layer.node).type.steps for layer in layers)
    channel_count = len(stats.low)
    channels = np.arange(channel_count)
    has_other_readers = len(readers(source)) != len(layers) or source.is_graph_output()
    norm = None if has_other_readers or layers[0].kernel else norm_sites(source, channel_count)
    weights = [as_reader(layer, stats, channels, plan.formats[layer.weight.value].per_channel) for layer in layers]

    def balance_with(shift: Array) -> Balance:
        activation = as_activation(stats.transformed(np.ones(1), shift), channels)
        return balance([activation], weights, exits=[], ceiling=np.full(channel_count, np.inf), levels=levels)

    shift: Array = np.zeros(channel_count)
    best = balance_with(shift)
    noise_before = best.noise_before
    # Centring each channel is free where biases on both sides can take it.
    norm_has_bias = norm is not None and norm[1] is not None
    if norm_has_bias and all(_can_undo_shift(layer, plan) for layer in layers):
        centring_shift = -(stats.low + stats.high) / 2
        centred = balance_with(centring_shift)
        if centred.noise_after < best.noise_after:
            best = centred
            shift = centring_shift
    if best.noise_after > _WORTHWHILE_NOISE * noise_before:
        return {}
    if not norm and noise_before - best.noise_after < _PRICE_OF_A_NODE:
        return {}

    for layer in layers:
        if shift.any():
            layer.write_bias(editor, layer.bias() - layer.weight.matrix() @ shift.astype(np.float32))
        divide_inputs(layer, best.scales)
    if norm:
        smoothed = fold_into_norm(editor, source, norm, best.scales, shift)
    else:
        smoothed = _insert_mul(editor, source, layers, best.scales, stats)
    return {name_of(smoothed): stats.transformed(best.scales, shift * best.scales)}


def _can_undo_shift(layer: Layer, plan: Plan) -> bool:
    """Return whether the layer has a bias that is added before its output is quantized."""
    if not layer.bias_site():
        return False
    return layer.has_bias_input or layer.node not in plan.quantized_outputs


def _insert_mul(editor: Editor, source: ir.Value, layers: list[Layer], scales: Array, stats: TensorStats) -> ir.Value:
    """Make the layers read the tensor through a Mul by the scales, and return that Mul's output."""
    factors = editor.constant(along_axis(scales, layers[0].channel_axis, len(stats.shape)), f"{source.name}_gains")
    node = editor.node("Mul", [source, factors], f"{source.name}_smoothed")
    producer = source.producer()
    if producer is not None:
        producer.append(node)
    else:
        assert source.graph is not None
        source.graph[0].prepend(node)
    smoothed = node.outputs[0]
    smoothed.type = source.type
    smoothed.shape = source.shape
    for layer in layers:
        layer.node.replace_input_with(0, smoothed)
    return smoothed
