"""Operators rewritten into the forms that an NPU runs well on grids. These passes follow the other rewrites."""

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

# Low enough to outweigh any score, and a value that a grid holds.
_MASK = -1000.0
# How far below the scores their grid reaches, which is where masked ones end up.
_BELOW_SCORES = 8.0


def fuse_gelus(draft: Draft) -> Changes:
    """x * (1 + Erf(x / sqrt(2))) / 2, in any order of its factors. The NPU has a Gelu, and no Erf."""
    editor, changes = Editor(draft.model), Changes()
    for erf in [node for node in draft.model.graph if op(node) == "Erf"]:
        scaling, add = input_of(erf).producer(), sole_reader(erf.outputs[0])
        if scaling is None or add is None or op(add) != "Add" or scalar_of(other_input(add, erf.outputs[0])) != 1:
            continue
        source, factor = _as_multiple(scaling)
        if source is None or abs(factor - 0.5**0.5) > 1e-4:
            continue
        last, times, half = add, 0, 1.0
        while (times, half) != (1, 0.5) and (step := sole_reader(last.outputs[0])) and op(step) in ("Mul", "Div"):
            other = other_input(step, last.outputs[0])
            if is_constant(other):
                half *= _as_multiple(step)[1]
            else:
                base, share = (other, 1.0) if other is source else _as_multiple(other.producer())
                times, half = times + (1 if base is source and op(step) == "Mul" else 2), half * share
            last = step
        if (times, half) == (1, 0.5) and not draft.plan.assignment.refusal(erf):
            gelu = editor.node("Gelu", [source], name_of(last))
            replace(last, gelu)
            inherit_names(gelu, erf)
            changes.places += 1
    return changes


def _as_multiple(node: ir.Node | None) -> tuple[ir.Value | None, float]:
    """The tensor that a node multiplies by a number, and that number."""
    if node is not None and op(node) in ("Mul", "Div"):
        for slot in (1, 0) if op(node) == "Mul" else (1,):
            if number := scalar_of(node.inputs[slot]):
                return node.inputs[1 - slot], number if op(node) == "Mul" else 1 / number
    return None, math.nan


def plain_layer_norms(draft: Draft) -> Changes:
    """One LayerNormalization, with its scale and bias behind it: inside it they would have only 8 bits."""
    editor, changes = Editor(draft.model), Changes()
    for node in list(draft.model.graph):
        if draft.plan.assignment.refusal(node) or node in draft.plan.quantized_inputs:
            continue
        if op(node) == "LayerNormalization" and is_constant(node.inputs[1]) and len(node.outputs) == 1:
            source, shape, settings = input_of(node), dims(input_of(node, 1)), dict(node.attributes)
            bias = optional_input(node, 2)
            steps = [("Mul", input_of(node, 1)), *([("Add", bias)] if bias else [])]
        elif written_out := _written_out_norm(node):
            source, epsilon = written_out
            shape, settings, steps = (size_along(source, -1) or 0,), {"epsilon": ir.AttrFloat32("epsilon", epsilon)}, []
        else:
            continue
        ones = [
            editor.constant(each, f"{node.name}_ones")
            for each in (np.full(shape, 255, np.uint8), np.float32(1 / 255), np.uint8(0))
        ]
        scale = editor.before(node, "DequantizeLinear", ones, f"{node.name}_scale")
        norm = editor.node("LayerNormalization", [source, scale], name_of(node), settings)
        replace(node, norm)
        result, reach = norm.outputs[0], math.sqrt(math.prod(shape))
        known = draft.statistics.get(name_of(result))
        last = result
        for kind, constant in steps:
            last = editor.after(last, kind, [constant], kind).outputs[0]
        if steps:
            changes.statistics[name_of(result)] = TensorStats.of_range(-reach, reach)
        if len(steps) == 2 and known and known.usable:
            spread = float(np.abs(array_of(steps[1][1])).max())
            low, high = known.extremes
            scaled = result.consumers()[0].outputs[0]
            changes.statistics[name_of(scaled)] = TensorStats.of_range(low - spread, high + spread)
        changes.places += 1
    return changes


def _written_out_norm(divide: ir.Node) -> tuple[ir.Value, float] | None:
    """The input and epsilon of (x - mean(x)) / Sqrt(mean((x - mean(x)) ** 2) + epsilon), over the last axis."""

    def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
        node = value.producer() if value is not None else None
        if node is None or op(node) not in kinds:
            return None
        if op(node) != "ReduceMean":
            return node
        axes = optional_input(node, 1)
        is_last = scalar_of(axes) in (-1, (rank_of(input_of(node)) or 0) - 1)
        return node if is_last and attribute(node, "keepdims", 1) else None

    centre = made_by(divide.inputs[0], "Sub") if op(divide) == "Div" else None
    mean, root = centre and made_by(centre.inputs[1], "ReduceMean"), centre and made_by(divide.inputs[1], "Sqrt")
    add = root and made_by(root.inputs[0], "Add")
    variance = add and made_by(add.inputs[0], "ReduceMean")
    square = variance and made_by(variance.inputs[0], "Pow", "Mul")
    if not (centre and mean and add and square) or mean.inputs[0] is not centre.inputs[0]:
        return None
    centred, epsilon = centre.outputs[0], scalar_of(add.inputs[1])
    is_square = scalar_of(square.inputs[1]) == 2 if op(square) == "Pow" else square.inputs[1] is centred
    fits = is_square and square.inputs[0] is centred and size_along(input_of(centre), -1)
    return (input_of(centre), epsilon) if fits and epsilon is not None else None


def clamp_masks(draft: Draft) -> Changes:
    """A mask's grid holds -1000 and 0. That of the masked scores holds the scores, and saturates for the rest."""
    constants, path = mask_path(draft.model)
    changes, live = Changes(len(constants)), dict[ir.Value, tuple[float, float]]()
    for value in constants:
        array = array_of(value)
        live[value] = float(array[array > MASKING].min(initial=0)), float(array.max(initial=0))
        set_constant(value, ir.Tensor(np.asarray(np.maximum(array, array.dtype.type(_MASK)))))

    def unmasked(value: ir.Value) -> tuple[float, float]:
        if value in live:
            return live[value]
        stats = TensorStats.of_range(array_of(value).min(), array_of(value).max()) if is_constant(value) else None
        stats = stats or draft.statistics.get(name_of(value))
        return stats.extremes if stats else (0.0, 0.0)

    for node in path:
        lows, highs = zip(*(unmasked(input_of(node, slot)) for slot in float_slots(node)), strict=True)
        low, high = (sum(lows), sum(highs)) if op(node) == "Add" else (min(lows), max(highs))
        for value in node.outputs:
            live[value] = low, high
            is_scores = high - low > 1 or any(op(reader).endswith("Softmax") for reader in readers(value))
            is_last = all(op(reader) != "Add" for reader in readers(value))
            floor = low - _BELOW_SCORES if is_scores and is_last else low + MASKING if is_scores else _MASK
            changes.statistics[name_of(value)] = TensorStats.of_range(floor, max(high, 0))
    return changes


def split_tables(draft: Draft) -> Changes:
    """A table may have only one scale, so its rows are scaled alike, and their sizes are looked up beside them."""
    plan, editor, changes = draft.plan, Editor(draft.model), Changes()
    for node, layer in plan.layers.items():
        if op(node) != "Gather":
            continue
        table = array_of(layer.weight.value)
        sizes = np.maximum(np.abs(table).max(1, keepdims=True), 1e-12)
        editor.set_input(node, 0, table / sizes, name_of(layer.weight.value))
        found = editor.node(
            "Gather", [editor.constant(sizes, f"{node.name}_sizes"), node.inputs[1]], f"{node.name}_size"
        )
        editor.after(node.outputs[0], "Mul", [insert(node, found)], "scaled")
        changes.placements[node] = Placement(Precision(Mode.INTEGER, TensorFormat(UINT8)), Reason.TABLE, (0,), True)
        changes.places += 1
    return changes


def matmuls_as_gemms(draft: Draft) -> Changes:
    """A Gemm may have a scale for each channel, and adds its bias before its output is rounded."""
    plan, editor, changes = draft.plan, Editor(draft.model), Changes()
    for layer in plan.integer_layers():
        node, source, result, site = layer.node, layer.source, layer.result, layer.bias_site()
        before, after = (draft.statistics.get(name_of(value)) for value in (source, result))
        shaped = result.shape is not None and result.shape.is_static()
        if layer.has_bias_input or not (layer.is_linear and shaped and before and after and after.usable):
            continue
        assert result.shape is not None
        own, name, bias = plan.placements[node], name_of(node), layer.bias().astype(np.float32)
        if site and (activation := plan.fused.get(site[0]) or plan.fused.get(node)):
            changes.placements[activation] = ENCLOSED
        if site:
            absorb(node, site[0])
        elif activation := plan.fused.get(node):
            changes.placements[activation] = ENCLOSED
        flat = editor.constant(np.array([-1, layer.weight.columns]), f"{name}_rows")
        rows = editor.node("Reshape", [source, flat], f"{name}_rows")
        gemm = editor.node("Gemm", [insert(node, rows), node.inputs[1], editor.constant(bias, f"{name}_bias")], name)
        replace(node, gemm)
        shape = editor.constant(np.array(result.shape.numpy()), f"{name}_shape")
        back = editor.after(gemm.outputs[0], "Reshape", [shape], "shaped")
        gemm.outputs[0].shape = None
        mover = Placement(Precision(Mode.INTEGER, own.precision.activations), None, (0,), rounds_output=True)
        changes.placements |= {rows: mover, gemm: changed(own, rounds_output=True, fused=None), back: mover}
        changes.statistics |= {name_of(rows.outputs[0]): before, name_of(gemm.outputs[0]): after}
        changes.places += 1
    return changes
