"""Turns a model that was trained with Q/DQ pairs into a float model that remembers its scales.

It is then planned like any other, so its pairs end up where the target fuses them.
"""

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.editor import Editor, hand_on, prune
from quantkit.graph.nodes import (
    array_of,
    attribute,
    dims,
    input_of,
    is_constant,
    only_moves_values,
    op,
    optional_input,
    scalar_of,
    sole_reader,
)
from quantkit.graph.tidy import make_constant
from quantkit.graph.trained import TRAINED, TrainedQParams, TrainedWeights, trained_qparams
from quantkit.graph.weighted import find_products
from quantkit.numerics.qparams import qvalue_range
from quantkit.passes.prepare.folding import fold_constants


def adopt_trained_scales(model: ir.Model) -> int:
    """Remove the Q/DQ pairs of training, and note their scales on the tensors. Return how many were on constants."""
    if not has_trained_scales(model):
        return 0
    editor = Editor(model)
    nodes = list(model.graph.all_nodes())
    constant_quantizers = list(filter(_quantizes_a_constant, nodes))
    for node in constant_quantizers:
        _adopt_constant(editor, node)
    for node in nodes:
        if _dequantizes_a_bias(node):
            _fold_bias(editor, node)
    prune(model)
    # The layers whose weights have stayed integers keep their pairs.
    quantized_layers = set()
    for product in find_products(model):
        if product.is_quantized and product.weight is not None:
            quantized_layers.add(product.node)
    for node in list(model.graph.all_nodes()):
        if op(node) == "QuantizeLinear" and _is_removable_pair(node, quantized_layers):
            _adopt_activation(editor, node)
    prune(model)
    fold_constants(model)
    return len(constant_quantizers)


def _dequantizes_a_bias(node: ir.Node) -> bool:
    if op(node) != "DequantizeLinear" or not node.graph:
        return False
    return is_constant(node.inputs[0]) and input_of(node).dtype == ir.DataType.INT32


def _fold_bias(editor: Editor, dequantize: ir.Node) -> None:
    """Replace the result of a DequantizeLinear of int32 values with a float constant."""
    qvalues = input_of(dequantize)
    scale, zero_point = _parameters(dequantize, qvalues)
    bias = (array_of(qvalues) - zero_point) * scale
    make_constant(editor, dequantize.outputs[0], ir.Tensor(bias.astype(np.float32)))


def has_trained_scales(model: ir.Model) -> bool:
    """Return whether the model quantizes a float matrix or filter at run time, as exports of QAT do."""
    return any(_quantizes_a_constant(node) and len(dims(input_of(node))) > 1 for node in model.graph.all_nodes())


def _quantizes_a_constant(node: ir.Node) -> bool:
    """Return whether it is a QuantizeLinear of a constant to integers, per tensor or per channel."""
    if op(node) != "QuantizeLinear" or not all(is_constant(value) for value in node.inputs if value):
        return False
    return _qvalue_type(node).kind in "iu" and not attribute(node, "block_size")


def _qvalue_type(quantize: ir.Node) -> np.dtype[np.generic]:
    """Return the element type that a QuantizeLinear puts out."""
    zero_point = optional_input(quantize, 2)
    dtype = zero_point.dtype if zero_point else ir.DataType(attribute(quantize, "output_dtype") or ir.DataType.UINT8)
    return np.dtype((dtype or ir.DataType.UINT8).numpy())


def _parameters(node: ir.Node, value: ir.Value) -> tuple[Array, Array]:
    """Return the scale and the zero point of a Q or DQ node, shaped to broadcast against this constant."""
    scale = array_of(input_of(node, 1))
    shape = [1] * len(dims(value))
    if scale.size > 1:
        shape[attribute(node, "axis", 1)] = -1
    if zero_point_input := optional_input(node, 2):
        zero_point = array_of(zero_point_input).astype(np.float32)
    else:
        zero_point = np.zeros(scale.shape, np.float32)
    return scale.astype(np.float32).reshape(shape), zero_point.reshape(shape)


def _adopt_constant(editor: Editor, quantize: ir.Node) -> None:
    """Replace a Q/DQ pair on a constant with the rounded float values, and note its scales on them.

    Weights that symmetric int8 cannot hold are stored as the integers that they are, and their layer is left alone.
    """
    source = input_of(quantize)
    dtype = _qvalue_type(quantize)
    scale, zero_point = _parameters(quantize, source)
    qvalues = np.clip(np.rint(array_of(source) / scale) + zero_point, *qvalue_range(dtype.name))
    centred = qvalues - zero_point
    reduced_axes = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    trained = TrainedWeights(scale.reshape(-1), np.abs(centred).max(reduced_axes).reshape(-1))

    is_weight = len(dims(source)) > 1
    fits_int8 = not is_weight or (centred.min() >= -128 and centred.max() <= 127)
    users = quantize.outputs[0].consumers()
    if not fits_int8 or not all(user.inputs[1:] and _undoes(user, quantize) for user in users):
        integers = make_constant(editor, quantize.outputs[0], ir.Tensor(qvalues.astype(dtype)))
        integers.meta[TRAINED] = trained
        return
    rounded = editor.constant((centred * scale).astype(np.float32), f"{source.name}_trained")
    rounded.meta[TRAINED] = trained if is_weight else None
    for user in users:
        user.outputs[0].replace_all_uses_with(rounded)


def _undoes(node: ir.Node, quantize: ir.Node) -> bool:
    """Return whether the node is a DequantizeLinear with the scale and the zero point of this QuantizeLinear."""
    if op(node) != "DequantizeLinear":
        return False
    return all(_are_equal(optional_input(node, slot), optional_input(quantize, slot)) for slot in (1, 2))


def _are_equal(first: ir.Value | None, second: ir.Value | None) -> bool:
    """Return whether two optional inputs are the same value, are both left out, or are equal constants."""
    if first is second:
        return True
    if first is None or second is None or not is_constant(first) or not is_constant(second):
        return False
    return np.array_equal(array_of(first), array_of(second))


def _is_removable_pair(quantize: ir.Node, quantized_layers: set[ir.Node]) -> bool:
    """Return whether it starts a per-tensor integer Q/DQ pair that no already quantized layer needs."""
    zero_point = optional_input(quantize, 2)
    if not scalar_of(quantize.inputs[1]) or (zero_point and not is_constant(zero_point)):
        return False
    if _qvalue_type(quantize).kind not in "iu" or quantize.outputs[0].is_graph_output():
        return False
    neighbours = {input_of(quantize).producer()}
    for user in quantize.outputs[0].consumers():
        if not _undoes(user, quantize):
            return False
        neighbours.update(user.outputs[0].consumers())
    return quantized_layers.isdisjoint(neighbours)


def _adopt_activation(editor: Editor, quantize: ir.Node) -> None:
    """Bypass a Q/DQ pair on an activation, and note its quantization parameters on the tensor that it read."""
    source = input_of(quantize)
    zero_point = int(scalar_of(optional_input(quantize, 2)) or 0)
    lowest, highest = qvalue_range(_qvalue_type(quantize).name)
    qparams = TrainedQParams(scalar_of(quantize.inputs[1]) or 0, lowest - zero_point, highest - zero_point)
    for user in quantize.outputs[0].consumers():
        result = user.outputs[0]
        if result.is_graph_output():
            hand_on(result, editor.before(user, "Identity", [source], f"{user.name}_output"))
        else:
            result.replace_all_uses_with(source)
    # A node that only moves values shares its quantization parameters with its input.
    value: ir.Value | None = source
    while value is not None and not is_constant(value):
        value.meta[TRAINED] = trained_qparams(value) or qparams
        producer = value.producer()
        if not producer or not only_moves_values(producer) or not sole_reader(input_of(producer)):
            break
        value = producer.inputs[0]
