"""Nodes that compute the same from the same, such as each layer's copy of a mask, made one."""

import math

import onnx_ir as ir

from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import array_of, dims, inherit_names, is_constant, op, operator_of, subgraphs_of

# Larger constants are weights, which are equal only by chance.
_LARGEST_SHARED = 64


def share_equal_nodes(model: ir.Model) -> int:
    constants: dict[object, ir.Value] = {}
    for value in list(filter(is_constant, model.graph.initializers.values())):
        if math.prod(dims(value)) <= _LARGEST_SHARED and not any(
            operator_of(node).is_layer for node in value.consumers() if op(node) != "Gather"
        ):
            array = array_of(value)
            is_setting = array.dtype.kind in "iub" or array.size == 1
            first = constants.setdefault((array.dtype, array.shape, array.tobytes()), value) if is_setting else value
            if first is not value and not value.is_graph_output():
                value.replace_all_uses_with(first)
    layers = find_layers(model)
    seen: dict[object, ir.Node] = {}
    shared = 0
    for node in list(model.graph.all_nodes()):
        is_output = any(value.is_graph_output() for value in node.outputs)
        if node in layers or operator_of(node).is_random or subgraphs_of(node) or node.domain or is_output:
            continue
        settings = tuple((name, _hashable(found)) for name, found in sorted(node.attributes.items()))
        first_node = seen.setdefault(
            (node.graph, node.op_type, node.inputs, settings, tuple(bool(each.name) for each in node.outputs)), node
        )
        if first_node is not node:
            for old, new in zip(node.outputs, first_node.outputs, strict=True):
                old.replace_all_uses_with(new)
            inherit_names(first_node, node)
            shared += 1
    return shared


def _hashable(found: ir.Attr) -> object:
    if found.type == ir.AttributeType.TENSOR:
        return found.value.dtype, tuple(found.value.shape), found.value.tobytes()
    return repr(found.value)
