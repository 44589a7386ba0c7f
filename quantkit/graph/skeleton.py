"""Strips a model of its weights for ONNX's own tools, which need a protobuf of at most 2 GB."""

import onnx
import onnx_ir as ir

from quantkit.runtime.protos import deserialised, reference, serialised

# Constants up to this size stay, because the tools must read shapes, axes and the like.
_SMALL_BYTES = 1024


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """Return the model with its large constants declared as inputs, and no default values for tools to rely on."""
    defaults = {value.name for value in model.graph.inputs if value.is_initializer()}
    large = []
    for value in model.graph.initializers.values():
        assert value.const_value is not None
        if value.const_value.nbytes > _SMALL_BYTES:
            large.append(value)
    proto = serialised(model, {value: reference(value, "") for value in large})
    constants = [tensor for tensor in proto.graph.initializer if tensor.name not in defaults]
    declared = [tensor for tensor in constants if tensor.data_location == onnx.TensorProto.EXTERNAL]
    small = [tensor for tensor in constants if tensor.data_location != onnx.TensorProto.EXTERNAL]
    proto.graph.input.extend(
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in declared
    )
    del proto.graph.initializer[:]
    proto.graph.initializer.extend(small)
    return proto


def with_weights(proto: onnx.ModelProto, source: ir.Model) -> ir.Graph:
    """Return the graph of a skeleton that a tool has changed, with the constants of its source put back."""
    graph = deserialised(proto).graph
    for value in list(graph.inputs):
        original = source.graph.initializers.get(value.name or "")
        if original is not None:
            if not original.is_graph_input():
                graph.inputs.remove(value)
            value.const_value = original.const_value
            graph.register_initializer(value)
    return graph
