"""Merges nodes that compute the same thing from the same inputs, such as each layer's copy of a mask."""

import math

import onnx_ir as ir

from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import array_of, dims, inherit_names, is_constant, op, operator_of, subgraphs_of

# Larger constants are weights, which are equal only by chance.
_LARGEST_SHARED = 64


def share_equal_nodes(model: ir.Model) -> int:
    """Let the readers of each repeated node read the first one instead. Return how many nodes that leaves unused."""
    _share_equal_constants(model)
    layers = find_layers(model)
    first_by_signature: dict[object, ir.Node] = {}
    shared = 0
    for node in list(model.graph.all_nodes()):
        is_output = any(value.is_graph_output() for value in node.outputs)
        if node in layers or operator_of(node).is_random or subgraphs_of(node) or node.domain or is_output:
            continue
        first = first_by_signature.setdefault(_signature(node), node)
        if first is not node:
            for old, new in zip(node.outputs, first.outputs, strict=True):
                old.replace_all_uses_with(new)
            inherit_names(first, node)
            shared += 1
    return shared


def _share_equal_constants(model: ir.Model) -> None:
    """Merge equal single numbers and small integer constants, so that nodes that read them can be seen to be equal."""
    first_by_content: dict[object, ir.Value] = {}
    for value in list(filter(is_constant, model.graph.initializers.values())):
        if math.prod(dims(value)) > _LARGEST_SHARED:
            continue
        if any(operator_of(node).is_layer and op(node) != "Gather" for node in value.consumers()):
            continue
        array = array_of(value)
        is_setting = array.dtype.kind in "iub" or array.size == 1
        if not is_setting:
            continue
        first = first_by_content.setdefault((array.dtype, array.shape, array.tobytes()), value)
        if first is not value and not value.is_graph_output():
            value.replace_all_uses_with(first)


def _signature(node: ir.Node) -> object:
    """Return a key that is equal for two nodes of one graph that compute the same outputs."""
    attributes = tuple((name, _hashable(attr)) for name, attr in sorted(node.attributes.items()))
    present_outputs = tuple(bool(value.name) for value in node.outputs)
    return node.graph, node.op_type, node.inputs, attributes, present_outputs


def _hashable(attr: ir.Attr) -> object:
    if attr.type == ir.AttributeType.TENSOR:
        return attr.value.dtype, tuple(attr.value.shape), attr.value.tobytes()
    return repr(attr.value)
