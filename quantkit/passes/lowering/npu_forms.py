"""These passes rewrite operators into the forms that an NPU runs well on integers. They follow the other rewrites."""

import math
from dataclasses import replace as changed

import numpy as np
import onnx_ir as ir

from quantkit.backend.draft import Changes, Draft
from quantkit.backend.plan.placement import ENCLOSED
from quantkit.backend.plan.plan import Placement
from quantkit.backend.plan.precision import Precision, Reason
from quantkit.calibration.statistics import TensorStats
from quantkit.core.modes import Mode
from quantkit.core.types import Range
from quantkit.graph.attention import MASKING, mask_path
from quantkit.graph.editor import Editor, absorb, insert, replace, set_constant
from quantkit.graph.nodes import (
    array_of,
    attribute,
    dims,
    float_slots,
    inherit_names,
    input_of,
    is_constant,
    name_of,
    op,
    optional_input,
    other_input,
    rank_of,
    readers,
    scalar_of,
    size_along,
    sole_reader,
)
from quantkit.numerics.formats import UINT8, TensorFormat

# This is low enough to outweigh any score, and small enough to be quantized.
_MASK = -1000.0
# The scores' range reaches this far below the lowest of them, and masked scores saturate there.
_BELOW_SCORES = 8.0


def fuse_gelus(draft: Draft) -> Changes:
    """Replace x * (1 + Erf(x / sqrt(2))) / 2, in any order of its factors, by Gelu. The NPU has no Erf."""
    editor = Editor(draft.model)
    changes = Changes()
    for erf in [node for node in draft.model.graph if op(node) == "Erf"]:
        add = sole_reader(erf.outputs[0])
        if add is None or op(add) != "Add" or scalar_of(other_input(add, erf.outputs[0])) != 1:
            continue
        source, factor = _as_multiple(input_of(erf).producer())
        if source is None or abs(factor - 0.5**0.5) > 1e-4:
            continue
        last = _end_of_gelu(add, source)
        if last is not None and not draft.plan.assignment.refusal(erf):
            gelu = editor.node("Gelu", [source], name_of(last))
            replace(last, gelu)
            inherit_names(gelu, erf)
            changes.places += 1
    return changes


def _end_of_gelu(add: ir.Node, source: ir.Value) -> ir.Node | None:
    """Return the node at which the Add's output has been multiplied by `source` once, and by one half."""
    last = add
    has_source = False
    factor = 1.0
    while not has_source or factor != 0.5:
        step = sole_reader(last.outputs[0])
        if step is None or op(step) not in ("Mul", "Div"):
            return None
        operand = other_input(step, last.outputs[0])
        if is_constant(operand):
            _, step_factor = _as_multiple(step)
        else:
            base, step_factor = (operand, 1.0) if operand is source else _as_multiple(operand.producer())
            if has_source or base is not source or op(step) != "Mul":
                return None
            has_source = True
        factor *= step_factor
        last = step
    return last


def _as_multiple(node: ir.Node | None) -> tuple[ir.Value | None, float]:
    """Return the tensor that a node multiplies by a number, and that number. Any other node gives None and NaN."""
    if node is not None and op(node) == "Mul":
        for slot in (1, 0):
            if factor := scalar_of(node.inputs[slot]):
                return node.inputs[1 - slot], factor
    if node is not None and op(node) == "Div" and (divisor := scalar_of(node.inputs[1])):
        return node.inputs[0], 1 / divisor
    return None, math.nan


def plain_layer_norms(draft: Draft) -> Changes:
    """Write each layer norm as one node, followed by its scale and bias. Inside it they would have only 8 bits."""
    editor = Editor(draft.model)
    changes = Changes()
    for node in list(draft.model.graph):
        if draft.plan.assignment.refusal(node) or node in draft.plan.quantized_inputs:
            continue
        scale = None
        bias = None
        if op(node) == "LayerNormalization" and is_constant(node.inputs[1]) and len(node.outputs) == 1:
            source = input_of(node)
            scale = input_of(node, 1)
            bias = optional_input(node, 2)
            shape = dims(scale)
            attributes = dict(node.attributes)
        elif written_out := _written_out_norm(node):
            source, epsilon = written_out
            shape = (size_along(source, -1) or 0,)
            attributes = {"epsilon": ir.AttrFloat32("epsilon", epsilon)}
        else:
            continue
        ones = _write_quantized_ones(editor, node, shape)
        norm = editor.node("LayerNormalization", [source, ones], name_of(node), attributes)
        replace(node, norm)
        if scale is not None:
            normalized = norm.outputs[0]
            output_stats = draft.statistics.get(name_of(normalized))
            scaled = editor.after(normalized, "Mul", [scale], "Mul").outputs[0]
            if bias is not None:
                editor.after(scaled, "Add", [bias], "Add")
            # Among n values with a variance of one, none can exceed sqrt(n).
            bound = math.sqrt(math.prod(shape))
            changes.statistics[name_of(normalized)] = TensorStats.of_range(-bound, bound)
            if bias is not None and output_stats and output_stats.usable:
                largest_bias = float(np.abs(array_of(bias)).max())
                low, high = output_stats.extremes
                changes.statistics[name_of(scaled)] = TensorStats.of_range(low - largest_bias, high + largest_bias)
        changes.places += 1
    return changes


def _write_quantized_ones(editor: Editor, anchor: ir.Node, shape: tuple[int, ...]) -> ir.Value:
    """Write a tensor of ones as uint8 values behind a DequantizeLinear."""
    parts = (np.full(shape, 255, np.uint8), np.float32(1 / 255), np.uint8(0))
    inputs = [editor.constant(part, f"{anchor.name}_ones") for part in parts]
    return editor.before(anchor, "DequantizeLinear", inputs, f"{anchor.name}_scale")


def _written_out_norm(divide: ir.Node) -> tuple[ir.Value, float] | None:
    """Match (x - mean(x)) / Sqrt(mean((x - mean(x)) ** 2) + epsilon) over the last axis, and return x and epsilon."""
    if op(divide) != "Div":
        return None
    centre = _producer_of_input(divide, 0, "Sub")
    mean = _producer_of_input(centre, 1, "ReduceMean")
    root = _producer_of_input(divide, 1, "Sqrt")
    add = _producer_of_input(root, 0, "Add")
    variance = _producer_of_input(add, 0, "ReduceMean")
    square = _producer_of_input(variance, 0, "Pow", "Mul")
    if not (centre and mean and add and variance and square):
        return None
    if not (_reduces_last_axis(mean) and _reduces_last_axis(variance)):
        return None
    source = input_of(centre)
    centred = centre.outputs[0]
    if mean.inputs[0] is not source or square.inputs[0] is not centred:
        return None
    is_square = scalar_of(square.inputs[1]) == 2 if op(square) == "Pow" else square.inputs[1] is centred
    epsilon = scalar_of(add.inputs[1])
    if not is_square or epsilon is None or not size_along(source, -1):
        return None
    return source, epsilon


def _producer_of_input(node: ir.Node | None, slot: int, *op_types: str) -> ir.Node | None:
    """Return the node that makes this input, if it has one of these types."""
    if node is None:
        return None
    producer = input_of(node, slot).producer()
    return producer if op(producer) in op_types else None


def _reduces_last_axis(mean: ir.Node) -> bool:
    last_axis = (rank_of(input_of(mean)) or 0) - 1
    return scalar_of(optional_input(mean, 1)) in (-1, last_axis) and bool(attribute(mean, "keepdims", 1))


def clamp_masks(draft: Draft) -> Changes:
    """Clamp attention masks to a value that can be quantized, and set the ranges on the way to the Softmax.

    A mask's range holds -1000 and 0. That of the masked scores holds the unmasked ones, and the rest saturate.
    """
    constants, path = mask_path(draft.model)
    changes = Changes(places=len(constants))
    unmasked_ranges: dict[ir.Value, Range] = {}
    for value in constants:
        array = array_of(value)
        unmasked_ranges[value] = float(array[array > MASKING].min(initial=0)), float(array.max(initial=0))
        clamped = np.maximum(array, array.dtype.type(_MASK))
        set_constant(value, ir.Tensor(np.asarray(clamped)))

    def unmasked_range(value: ir.Value) -> Range:
        if value in unmasked_ranges:
            return unmasked_ranges[value]
        if is_constant(value):
            return TensorStats.of_range(array_of(value).min(), array_of(value).max()).extremes
        stats = draft.statistics.get(name_of(value))
        return stats.extremes if stats else (0.0, 0.0)

    for node in path:
        input_ranges = [unmasked_range(input_of(node, slot)) for slot in float_slots(node)]
        lows, highs = zip(*input_ranges, strict=True)
        low = sum(lows) if op(node) == "Add" else min(lows)
        high = sum(highs) if op(node) == "Add" else max(highs)
        for value in node.outputs:
            unmasked_ranges[value] = low, high
            holds_scores = high - low > 1 or any(op(reader).endswith("Softmax") for reader in readers(value))
            if not holds_scores:
                floor = _MASK
            elif any(op(reader) == "Add" for reader in readers(value)):
                # A term that is added later must not lift a masked score back among the others.
                floor = low + MASKING
            else:
                floor = low - _BELOW_SCORES
            changes.statistics[name_of(value)] = TensorStats.of_range(floor, max(high, 0))
    return changes


def split_tables(draft: Draft) -> Changes:
    """Normalize each row of an embedding table, and look up its peak beside it. A table may have only one scale."""
    editor = Editor(draft.model)
    changes = Changes()
    precision = Precision(Mode.INTEGER, TensorFormat(UINT8))
    for node, layer in draft.plan.layers.items():
        if op(node) != "Gather":
            continue
        table = array_of(layer.weight.value)
        row_peaks = np.maximum(np.abs(table).max(1, keepdims=True), 1e-12)
        editor.set_input(node, 0, table / row_peaks, name_of(layer.weight.value))
        peak_table = editor.constant(row_peaks, f"{node.name}_sizes")
        peak_lookup = editor.node("Gather", [peak_table, node.inputs[1]], f"{node.name}_size")
        editor.after(node.outputs[0], "Mul", [insert(node, peak_lookup)], "scaled")
        changes.placements[node] = Placement(precision, Reason.TABLE, quantized_inputs=(0,), rounds_output=True)
        changes.places += 1
    return changes


def matmuls_as_gemms(draft: Draft) -> Changes:
    """Write each integer MatMul as a Gemm between two Reshapes.

    A Gemm may have a scale for each channel, and adds its bias before its output is rounded.
    """
    plan = draft.plan
    editor = Editor(draft.model)
    changes = Changes()
    for layer in plan.integer_layers():
        node = layer.node
        source = layer.source
        result = layer.result
        site = layer.bias_site()
        source_stats = draft.statistics.get(name_of(source))
        result_stats = draft.statistics.get(name_of(result))
        if layer.has_bias_input or not layer.is_linear or result.shape is None or not result.shape.is_static():
            continue
        if not (source_stats and result_stats and result_stats.usable):
            continue
        placement = plan.placements[node]
        name = name_of(node)
        bias = layer.bias().astype(np.float32)
        activation = plan.fused.get(node)
        if site:
            add, _ = site
            activation = plan.fused.get(add) or activation
            absorb(node, add)
        if activation:
            # A Reshape comes between the Gemm and its activation, so they cannot fuse.
            changes.placements[activation] = ENCLOSED
        rows_shape = editor.constant(np.array([-1, layer.weight.columns]), f"{name}_rows")
        flatten = editor.node("Reshape", [source, rows_shape], f"{name}_rows")
        rows = insert(node, flatten)
        gemm = editor.node("Gemm", [rows, node.inputs[1], editor.constant(bias, f"{name}_bias")], name)
        replace(node, gemm)
        result_shape = editor.constant(np.array(result.shape.numpy()), f"{name}_shape")
        unflatten = editor.after(gemm.outputs[0], "Reshape", [result_shape], "shaped")
        gemm.outputs[0].shape = None
        precision = Precision(Mode.INTEGER, placement.precision.activations)
        on_integers = Placement(precision, quantized_inputs=(0,), rounds_output=True)
        changes.placements[flatten] = on_integers
        changes.placements[gemm] = changed(placement, rounds_output=True, fused=None)
        changes.placements[unflatten] = on_integers
        changes.statistics[name_of(flatten.outputs[0])] = source_stats
        changes.statistics[name_of(gemm.outputs[0])] = result_stats
        changes.places += 1
    return changes
