"""Merging and dropping nodes. A tensor that is left keeps its name and its values, so statistics still fit."""

import onnx_ir as ir

from quantkit.graph.editor import Editor, absorb, bypass, replace
from quantkit.graph.nodes import (
    array_of,
    attribute,
    clip_bounds,
    dims,
    inherit_names,
    inherit_type,
    input_of,
    is_constant,
    op,
    optional_input,
    other_input,
    rank_of,
    scalar_of,
    size_along,
    sole_reader,
)
from quantkit.graph.roles import is_spatial_mean
from quantkit.graph.weighted import constant_behind
from quantkit.passes.prepare.canonical import write_hard_swish


def drop_idle_nodes(model: ir.Model) -> int:
    idle = [node for node in model.graph.all_nodes() if _does_nothing(node) and not node.outputs[0].is_graph_output()]
    for node in idle:
        bypass(node)
    return len(idle)


def recognise_patterns(model: ir.Model) -> int:
    editor, places = Editor(model), 0
    for node in list(model.graph.all_nodes()):
        if op(node) == "Clip":
            places += _recognise_hard_swish(editor, node)
        elif op(node) == "MatMul" and rank_of(input_of(node)) == 2:
            places += matmul_to_gemm(editor, node)
        elif op(node) == "ReduceMean" and attribute(node, "keepdims", 1) and is_spatial_mean(node):
            replace(node, editor.node("GlobalAveragePool", [input_of(node)], "pool"))
            places += 1
    return places


def absorb_pads(model: ir.Model) -> int:
    return sum(_absorb_pad(node) for node in list(model.graph.all_nodes()) if op(node) == "Conv")


def _does_nothing(node: ir.Node) -> bool:
    if op(node) == "Dropout":
        unused_mask = not any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
        return unused_mask and ((training := optional_input(node, 2)) is None or scalar_of(training) == 0)
    return op(node) == "Identity" or (op(node) == "Cast" and input_of(node).dtype == attribute(node, "to"))


def _recognise_hard_swish(editor: Editor, clip: ir.Node) -> bool:
    """x * Clip(x + 3, 0, 6) / 6, with the last two steps in either order."""
    add = input_of(clip).producer()
    if add is None or op(add) != "Add" or clip_bounds(clip) != (0, 6) or sole_reader(add.outputs[0]) is not clip:
        return False
    three = next((value for value in add.inputs if scalar_of(value) == 3), None)
    second = sole_reader(clip.outputs[0])
    last = second and sole_reader(second.outputs[0])
    if three is None or second is None or last is None:
        return False
    source = other_input(add, three)
    steps = {_step(second, clip.outputs[0], source), _step(last, second.outputs[0], source)}
    if steps == {"times x", "a sixth"}:
        multiplier = write_hard_swish(editor, source, last)
        for node in (add, clip, second):
            inherit_names(multiplier, node)
        return True
    return False


def _step(node: ir.Node, value: ir.Value, source: ir.Value) -> str:
    if op(node) == "Div":
        return "a sixth" if scalar_of(node.inputs[1]) == 6 else ""
    if op(node) != "Mul":
        return ""
    other = other_input(node, value)
    return "times x" if other is source else "a sixth" if abs((scalar_of(other) or 0) - 1 / 6) < 1e-6 else ""


def matmul_to_gemm(editor: Editor, node: ir.Node) -> bool:
    """For a MatMul whose input is a matrix, and whose bias follows it."""
    weight, add = input_of(node, 1), sole_reader(node.outputs[0])
    if add is None or op(add) != "Add" or (matrix := constant_behind(weight)[0]) is None or len(dims(matrix)) != 2:
        return False
    bias = other_input(add, node.outputs[0])
    if (
        is_constant(bias)
        and dims(bias) in ((columns := size_along(weight, 1),), (1, columns))
        and matrix.dtype == ir.DataType.FLOAT
    ):
        absorb(node, add)
        inherit_type(node, node)
        node.op_type = "Gemm"
        node.resize_inputs(3)
        node.replace_input_with(2, bias)
        if len(dims(bias)) == 2:
            editor.set_input(node, 2, array_of(bias)[0], f"{node.name}_bias")
        return True
    return False


def _absorb_pad(conv: ir.Node) -> bool:
    pad = input_of(conv).producer()
    if pad is None or op(pad) != "Pad" or attribute(pad, "mode", "constant") != "constant":
        return False
    amounts, fill = optional_input(pad, 1), optional_input(pad, 2)
    if amounts is None or not is_constant(amounts) or optional_input(pad, 3) or (fill and scalar_of(fill) != 0):
        return False
    sides = array_of(amounts).reshape(2, -1)
    if sides[:, :2].any() or (sides < 0).any() or attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    added = sides[:, 2:].reshape(-1)
    conv.attributes.pop("auto_pad", None)
    conv.attributes.add(ir.AttrInt64s("pads", (added + attribute(conv, "pads", 0)).tolist()))
    conv.replace_input_with(0, input_of(pad))
    inherit_names(conv, pad)
    return True
