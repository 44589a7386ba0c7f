"""Decides which initializers that are listed as inputs are really inputs with a default value.

Some exporters list every weight as an input. Nobody feeds those, and they must become constants to be quantized.
"""

import math

import onnx_ir as ir

from quantkit.graph.nodes import dims, leading_to, op, operator_of, readers
from quantkit.graph.operators import Family

# Before this IR version every initializer had to be an input, and the runtime lets nobody feed one.
_FIRST_IR_WITH_DEFAULTS = 4
_WRAPPERS = ("Cast", "DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Transpose")
_NORMS = ("BatchNormalization", "InstanceNormalization", "GroupNormalization")


def drop_weights_from_inputs(model: ir.Model) -> None:
    """Leave an initializer among the main graph's inputs only if a caller may want to feed it."""
    listed = [value for value in model.graph.inputs if value.is_initializer()]
    kept = _true_inputs(model, listed) if listed and model.ir_version >= _FIRST_IR_WITH_DEFAULTS else set()
    for graph in model.graphs():
        for value in list(graph.inputs):
            if value.is_initializer() and value not in kept:
                graph.inputs.remove(value)


def _true_inputs(model: ir.Model, listed: list[ir.Value]) -> set[ir.Value]:
    """Return those of the listed initializers that look like options for the caller, and not like weights."""
    read = [value for value in listed if readers(value)]
    # No exporter gives a weight a free dimension. An adapter or a cache with an empty default has one.
    resizable = {value for value in read if value.shape is not None and not value.shape.is_static()}
    if not any(_is_weight(value) for value in listed if value not in resizable):
        return {value for value in read if not _belongs_to_a_norm(value)}
    # This export lists its weights, so being listed proves nothing. A single number behind the last layer, such as
    # a temperature or a threshold, is kept all the same, because nothing that is quantized depends on it.
    layers = {node for node in model.graph.all_nodes() if _has_weights(node)}
    body = layers | leading_to(layers, model.graph.all_nodes())
    return resizable | {value for value in read if _is_setting(value) and body.isdisjoint(readers(value))}


def _is_setting(value: ir.Value) -> bool:
    """Return whether it is a single float that is neither a bias nor an operand of a layer."""
    is_number = value.dtype is not None and value.dtype.is_floating_point() and math.prod(dims(value)) == 1
    return is_number and not any(op(node) == "Add" or _has_weights(node) for node in readers(value))


def _has_weights(node: ir.Node) -> bool:
    return operator_of(node).family not in (None, Family.TABLE)


def _is_weight(value: ir.Value) -> bool:
    """Return whether a layer multiplies by this matrix or filter, or looks rows up in it."""
    if len(dims(value)) < 2:
        return False
    pending = [value]
    while pending:
        for node, slot in pending.pop().uses():
            operator = operator_of(node)
            is_left_weight = operator.family is Family.MATRIX and slot == 0 and not _is_stored(node.inputs[1])
            if is_left_weight or (operator.family and slot in operator.weights):
                return True
            if op(node) in _WRAPPERS and slot == 0:
                pending.append(node.outputs[0])
    return False


def _is_stored(value: ir.Value | None) -> bool:
    """Return whether it is a constant of the file, perhaps cast or transposed."""
    while value is not None:
        producer = value.producer()
        if producer is None or op(producer) not in _WRAPPERS:
            return value.is_initializer() or op(producer) == "Constant"
        value = producer.inputs[0]
    return False


def _belongs_to_a_norm(value: ir.Value) -> bool:
    """Return whether a norm reads the value as its scale, its bias or its running statistics."""
    uses = value.uses()
    return any(slot > 0 and (op(node) in _NORMS or operator_of(node).scale_input is not None) for node, slot in uses)
