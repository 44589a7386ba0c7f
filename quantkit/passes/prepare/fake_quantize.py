"""A model that was trained with Q/DQ, made a float model that remembers its scales.

It is then planned as any other, so its pairs end up where the target fuses them.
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
    editor = Editor(model)
    nodes = list(model.graph.all_nodes())
    if not has_trained_scales(model):
        return 0
    on_weights = list(filter(_rounds_a_constant, nodes))
    for node in on_weights:
        _adopt_constant(editor, node)
    for node in nodes:
        if (
            op(node) == "DequantizeLinear"
            and node.graph
            and is_constant(node.inputs[0])
            and input_of(node).dtype == ir.DataType.INT32
        ):
            scale, zero_point = _parameters(node, input_of(node))
            make_constant(
                editor, node.outputs[0], ir.Tensor(((array_of(input_of(node)) - zero_point) * scale).astype(np.float32))
            )
    prune(model)
    finished = {each.node for each in find_products(model) if each.is_quantized and each.weight is not None}
    for node in list(model.graph.all_nodes()):
        if op(node) == "QuantizeLinear" and _is_plain_pair(node, finished):
            _adopt_activation(editor, node)
    prune(model)
    fold_constants(model)
    return len(on_weights)


def has_trained_scales(model: ir.Model) -> bool:
    return any(_rounds_a_constant(node) and len(dims(input_of(node))) > 1 for node in model.graph.all_nodes())


def _rounds_a_constant(node: ir.Node) -> bool:
    if op(node) != "QuantizeLinear" or not all(is_constant(value) for value in node.inputs if value):
        return False
    return _qvalue_type(node).kind in "iu" and not attribute(node, "block_size")


def _qvalue_type(quantize: ir.Node) -> np.dtype[np.generic]:
    zero_point = optional_input(quantize, 2)
    dtype = zero_point.dtype if zero_point else ir.DataType(attribute(quantize, "output_dtype") or ir.DataType.UINT8)
    return np.dtype((dtype or ir.DataType.UINT8).numpy())


def _parameters(node: ir.Node, value: ir.Value) -> tuple[Array, Array]:
    """The scale and the zero point, shaped to apply to this constant."""
    scale, zero_point = array_of(input_of(node, 1)), optional_input(node, 2)
    shape = [1] * len(dims(value))
    if scale.size > 1:
        shape[attribute(node, "axis", 1)] = -1
    zeros = array_of(zero_point).astype(np.float32) if zero_point else np.zeros(scale.shape, np.float32)
    return scale.astype(np.float32).reshape(shape), zeros.reshape(shape)


def _adopt_constant(editor: Editor, quantize: ir.Node) -> None:
    """Weights that no symmetric int8 grid holds become integers as they are, and their layer is left alone."""
    source, dtype = input_of(quantize), _qvalue_type(quantize)
    scale, zero_point = _parameters(quantize, source)
    qvalues = np.clip(np.rint(array_of(source) / scale) + zero_point, *qvalue_range(dtype.name))
    centred, users = qvalues - zero_point, quantize.outputs[0].consumers()
    shared = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    trained = TrainedWeights(scale.reshape(-1), np.abs(centred).max(shared).reshape(-1))
    fits = len(dims(source)) < 2 or (centred.min() >= -128 and centred.max() <= 127)
    if not fits or not all(
        op(user) == "DequantizeLinear" and user.inputs[1:] and _same_qparams(user, quantize) for user in users
    ):
        make_constant(editor, quantize.outputs[0], ir.Tensor(qvalues.astype(dtype))).meta[TRAINED] = trained
        return
    weights = editor.constant((centred * scale).astype(np.float32), f"{source.name}_trained")
    weights.meta[TRAINED] = trained if len(dims(source)) > 1 else None
    for user in users:
        user.outputs[0].replace_all_uses_with(weights)


def _same_qparams(a: ir.Node, b: ir.Node) -> bool:
    pairs = ((optional_input(a, slot), optional_input(b, slot)) for slot in (1, 2))
    return all(
        x is y or (x and y and is_constant(x) and is_constant(y) and np.array_equal(array_of(x), array_of(y)))
        for x, y in pairs
    )


def _is_plain_pair(quantize: ir.Node, finished: set[ir.Node]) -> bool:
    users, zero_point = quantize.outputs[0].consumers(), optional_input(quantize, 2)
    if (
        not scalar_of(quantize.inputs[1])
        or (zero_point and not is_constant(zero_point))
        or _qvalue_type(quantize).kind not in "iu"
    ):
        return False
    neighbours = {input_of(quantize).producer(), *(node for user in users for node in user.outputs[0].consumers())}
    paired = all(op(user) == "DequantizeLinear" and _same_qparams(user, quantize) for user in users)
    return paired and not quantize.outputs[0].is_graph_output() and finished.isdisjoint(neighbours)


def _adopt_activation(editor: Editor, quantize: ir.Node) -> None:
    source, zero_point = input_of(quantize), int(scalar_of(optional_input(quantize, 2)) or 0)
    lowest, highest = qvalue_range(_qvalue_type(quantize).name)
    qparams = TrainedQParams(scalar_of(quantize.inputs[1]) or 0, lowest - zero_point, highest - zero_point)
    for user in quantize.outputs[0].consumers():
        result = user.outputs[0]
        if result.is_graph_output():
            hand_on(result, editor.before(user, "Identity", [source], f"{user.name}_output"))
        else:
            result.replace_all_uses_with(source)
    # What only moves values shares its input's grid.
    value: ir.Value | None = source
    while value is not None and not is_constant(value):
        value.meta[TRAINED] = trained_qparams(value) or qparams
        producer = value.producer()
        value = (
            producer.inputs[0] if producer and only_moves_values(producer) and sole_reader(input_of(producer)) else None
        )
