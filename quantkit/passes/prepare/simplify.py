"""Merges and drops nodes. A tensor that is left keeps its name and its values, so its statistics still fit."""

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
    """Remove the nodes that pass their input on unchanged, and return how many there were."""
    idle = [node for node in model.graph.all_nodes() if _does_nothing(node) and not node.outputs[0].is_graph_output()]
    for node in idle:
        bypass(node)
    return len(idle)


def recognise_patterns(model: ir.Model) -> int:
    """Rewrite spelled-out hard swishes, linear layers and global pools in their usual forms. Return how many."""
    editor = Editor(model)
    places = 0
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
    """Merge each Pad of zeros into the convolution that reads it, and return how many were merged."""
    return sum(_absorb_pad(node) for node in list(model.graph.all_nodes()) if op(node) == "Conv")


def _does_nothing(node: ir.Node) -> bool:
    if op(node) == "Dropout":
        needs_mask = any(value.uses() or value.is_graph_output() for value in node.outputs[1:])
        training_mode = optional_input(node, 2)
        return not needs_mask and (training_mode is None or scalar_of(training_mode) == 0)
    if op(node) == "Cast":
        return bool(input_of(node).dtype == attribute(node, "to"))
    return op(node) == "Identity"


def _recognise_hard_swish(editor: Editor, clip: ir.Node) -> bool:
    """Rewrite x * Clip(x + 3, 0, 6) / 6, with its last two steps in either order, as x * HardSigmoid(x)."""
    add = input_of(clip).producer()
    if add is None or op(add) != "Add" or clip_bounds(clip) != (0, 6) or sole_reader(add.outputs[0]) is not clip:
        return False
    three = next((value for value in add.inputs if scalar_of(value) == 3), None)
    middle = sole_reader(clip.outputs[0])
    if three is None or middle is None:
        return False
    last = sole_reader(middle.outputs[0])
    if last is None:
        return False
    source = other_input(add, three)
    steps = {_hard_swish_step(middle, clip.outputs[0], source), _hard_swish_step(last, middle.outputs[0], source)}
    if steps != {"times x", "a sixth"}:
        return False
    multiplier = write_hard_swish(editor, source, last)
    for node in (add, clip, middle):
        inherit_names(multiplier, node)
    return True


def _hard_swish_step(node: ir.Node, value: ir.Value, source: ir.Value) -> str | None:
    """Say whether the node multiplies `value` by the source x, or takes a sixth of it. Return None otherwise."""
    if op(node) == "Div" and scalar_of(node.inputs[1]) == 6:
        return "a sixth"
    if op(node) == "Mul":
        factor = other_input(node, value)
        if factor is source:
            return "times x"
        # A sixth is not exact in float32.
        if abs((scalar_of(factor) or 0) - 1 / 6) < 1e-6:
            return "a sixth"
    return None


def matmul_to_gemm(editor: Editor, node: ir.Node) -> bool:
    """Merge a MatMul and the Add of its bias into a Gemm, and return whether that was possible.

    The caller must know that the MatMul's input is a matrix.
    """
    add = sole_reader(node.outputs[0])
    if add is None or op(add) != "Add":
        return False
    weight = input_of(node, 1)
    matrix, _ = constant_behind(weight)
    if matrix is None or len(dims(matrix)) != 2 or matrix.dtype != ir.DataType.FLOAT:
        return False
    bias = other_input(add, node.outputs[0])
    columns = size_along(weight, 1)
    if not is_constant(bias) or dims(bias) not in ((columns,), (1, columns)):
        return False
    absorb(node, add)
    inherit_type(node, node)
    node.op_type = "Gemm"
    node.resize_inputs(3)
    node.replace_input_with(2, bias)
    if len(dims(bias)) == 2:
        editor.set_input(node, 2, array_of(bias)[0], f"{node.name}_bias")
    return True


def _absorb_pad(conv: ir.Node) -> bool:
    """Add the zero padding of a Pad in front of the convolution to its `pads`. Return whether there was one."""
    pad = input_of(conv).producer()
    if pad is None or op(pad) != "Pad" or attribute(pad, "mode", "constant") != "constant":
        return False
    amounts = optional_input(pad, 1)
    fill = optional_input(pad, 2)
    axes = optional_input(pad, 3)
    if amounts is None or not is_constant(amounts) or axes or (fill and scalar_of(fill) != 0):
        return False
    # The first row holds the padding before each axis, and the second the padding after it.
    sides = array_of(amounts).reshape(2, -1)
    pads_batch_or_channels = sides[:, :2].any()
    crops = (sides < 0).any()
    if pads_batch_or_channels or crops or attribute(conv, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    added = sides[:, 2:].reshape(-1)
    conv.attributes.pop("auto_pad", None)
    conv.attributes.add(ir.AttrInt64s("pads", (added + attribute(conv, "pads", 0)).tolist()))
    conv.replace_input_with(0, input_of(pad))
    inherit_names(conv, pad)
    return True
