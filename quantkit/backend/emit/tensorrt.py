"""TensorRT reads a quantized constant only through a DequantizeLinear. This module writes weights in that form."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from quantkit.backend.emit.wiring import Wiring
from quantkit.backend.plan.tensorrt_rules import is_read_in_several_graphs
from quantkit.graph.editor import Editor, hand_on, prune
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import attribute, dims, input_of, is_constant, name_of, op
from quantkit.numerics.qparams import BlockWeight

_FLOAT16 = np.finfo(np.float16)


def write_dequantized_blocks(wiring: Wiring, layer: Layer) -> None:
    """Give a matrix product int4 weights behind a DequantizeLinear with a scale for each block, and no zero point."""
    node = layer.node
    weight = layer.weight
    blocks = wiring.parameters.weights[weight.value]
    assert isinstance(blocks, BlockWeight)
    name = name_of(weight.value)
    centred = blocks.qvalues.astype(np.int8) - blocks.zero_points[..., None].astype(np.int8)
    matrix = centred.reshape(weight.rows, weight.columns)
    scales = blocks.scales
    if wiring.plan.scheme.in_float16:
        # A block of zeros has a scale that float16 would round to zero, which TensorRT refuses.
        scales = np.maximum(scales, np.float32(_FLOAT16.smallest_subnormal))
    # The blocks run along the axis that the product sums over.
    _, summed_axis = weight.order
    stored_scales = np.ascontiguousarray(scales if summed_axis == 1 else scales.T)
    inputs = [
        wiring.constant((weight.value, "int4"), weight.tensor(matrix).astype(ml_dtypes.int4), f"{name}_quantized"),
        # Each layer has its own scales. TensorRT-RTX 1.7 fails on ALBERT, whose layers share weights, if they do not.
        wiring.constant((node, "block scales"), stored_scales, f"{name}_scale"),
    ]
    block_size = blocks.qvalues.shape[-1]
    # Inside a body, ONNX Runtime would try to fuse this with a MatMul, and then fail to find the integers.
    main = wiring.editor.model.graph
    anchor = node if node.graph is main else main[0]
    dequantize = wiring.shared_node(
        anchor, "DequantizeLinear", inputs, f"{name}_dequantized", axis=summed_axis, block_size=block_size
    )
    restored = dequantize.outputs[0]
    if weight.transposed:
        restored = wiring.shared_node(node, "Transpose", [restored], f"{name}_transposed", perm=[1, 0]).outputs[0]
    node.replace_input_with(weight.slot, restored)


def dequantize_constants_first(editor: Editor) -> None:
    """Put each DequantizeLinear of a constant directly behind it: ahead of a Transpose, and outside a body if need be.

    A constant that only one body reads is dequantized there, where TensorRT can fuse that with the layer.
    """
    main = editor.model.graph
    dequantizers = [node for node in main.all_nodes() if op(node) == "DequantizeLinear"]
    for node in filter(_reads_transposed_matrix, dequantizers):
        _move_ahead_of_transpose(editor, node)
    # A Transpose that is left over would count as a reader.
    prune(editor.model)
    in_bodies = [node for node in dequantizers if node.graph not in (main, None)]
    for node in in_bodies:
        reads_only_constants = all(value is None or is_constant(value) for value in node.inputs)
        is_movable = reads_only_constants and not node.outputs[0].is_graph_output()
        if is_movable and is_read_in_several_graphs(input_of(node)):
            assert node.graph is not None
            node.graph.remove(node)
            main[0].prepend(node)


def _reads_transposed_matrix(dequantize: ir.Node) -> bool:
    """Return whether the node reads a constant matrix through a Transpose, as the reader of a tied weight does."""
    transpose = input_of(dequantize).producer()
    if transpose is None or op(transpose) != "Transpose" or attribute(dequantize, "block_size"):
        return False
    matrix = input_of(transpose)
    return is_constant(matrix) and len(dims(matrix)) == 2 and tuple(attribute(transpose, "perm", (1, 0))) == (1, 0)


def _move_ahead_of_transpose(editor: Editor, dequantize: ir.Node) -> None:
    """Dequantize the matrix as it is stored, and transpose the floats."""
    old_transpose = input_of(dequantize).producer()
    assert old_transpose is not None
    dequantize.replace_input_with(0, input_of(old_transpose))
    other_axis = (attribute(dequantize, "axis", 1) + 1) % 2
    dequantize.attributes.add(ir.AttrInt64("axis", other_axis))
    floats = dequantize.outputs[0]
    transpose = editor.node("Transpose", [None], f"{floats.name}_transposed", {"perm": [1, 0]})
    dequantize.append(transpose)
    hand_on(floats, transpose.outputs[0])
    floats.name = editor.value_names.fresh(f"{floats.name}_as_stored")
    floats.shape = None
    transpose.replace_input_with(0, floats)
