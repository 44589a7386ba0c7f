"""Replaces opset 23's Attention by the operators that define it, for a provider that has no kernel for it."""

import onnx
import onnx_ir as ir

from quantkit.graph.nodes import op, opset_of
from quantkit.graph.shapes import infer_shapes
from quantkit.graph.tidy import tidy

# The definitions become functions of this domain until they are inlined.
_DEFINITIONS = "quantkit.definitions"


def spell_out_attention(model: ir.Model) -> None:
    """Inline ONNX's own definition of each Attention node, where that can be had."""
    nodes = [node for node in model.graph.all_nodes() if op(node) == "Attention" and _has_definition(node)]
    if not nodes:
        return
    schema = onnx.defs.get_schema("Attention", opset_of(model))
    for index, node in enumerate(nodes):
        # The definition depends on the node's attributes, and on its inputs' types and ranks.
        types = [ir.serde.serialize_value(value).type if value else onnx.TypeProto() for value in node.inputs]
        definition = schema.get_context_dependent_function(  # type: ignore[attr-defined]
            ir.serde.serialize_node(node).SerializeToString(), [each.SerializeToString() for each in types]
        )
        proto = onnx.FunctionProto.FromString(definition)
        # It declares even the optional outputs that it does not compute.
        del proto.output[len(node.outputs) :]
        function = ir.serde.deserialize_function(proto)
        function.domain = _DEFINITIONS
        function.name = f"Attention{index}"
        node.domain = function.domain
        node.op_type = function.name
        function.opset_imports[""] = opset_of(model)
        model.functions[function.identifier()] = function
    model.opset_imports[_DEFINITIONS] = 1
    # Tidying inlines the model's functions.
    tidy(model)
    infer_shapes(model)


def _has_definition(node: ir.Node) -> bool:
    """Return whether the node's inputs have known types and ranks, and its outputs have no gap."""
    inputs = [value for value in node.inputs if value is not None]
    is_annotated = all(value.dtype is not None and value.shape is not None for value in inputs)
    return is_annotated and all(value.name for value in node.outputs)
