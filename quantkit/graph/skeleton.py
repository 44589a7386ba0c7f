"""A model without its weights, for ONNX's own tools: they need a protobuf, which holds 2 GB at most."""

import onnx
import onnx_ir as ir

from quantkit.runtime.protos import deserialised, reference, serialised

_SMALL_BYTES = 1024


def skeleton(model: ir.Model) -> onnx.ModelProto:
    """The model, with its large constants declared as inputs, and with no default values for a tool to rely on."""
    defaults = {value.name for value in model.graph.inputs if value.is_initializer()}
    large = [value for value in model.graph.initializers.values() if value.const_value.nbytes > _SMALL_BYTES]  # type: ignore[union-attr]
    proto = serialised(model, {value: reference(value, "") for value in large})
    constants = [tensor for tensor in proto.graph.initializer if tensor.name not in defaults]
    declared = [tensor for tensor in constants if tensor.data_location == onnx.TensorProto.EXTERNAL]
    small = [tensor for tensor in constants if tensor.data_location != onnx.TensorProto.EXTERNAL]
    proto.graph.input.extend(
        onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in declared
    )
    del proto.graph.initializer[:]
    proto.graph.initializer.extend(small)
    return proto


def with_weights(proto: onnx.ModelProto, source: ir.Model) -> ir.Graph:
    """The graph of a skeleton that a tool has changed, with the constants of its source put back."""
    graph = deserialised(proto).graph
    for value in list(graph.inputs):
        if (original := source.graph.initializers.get(value.name or "")) is not None:
            if not original.is_graph_input():
                graph.inputs.remove(value)
            value.const_value = original.const_value
            graph.register_initializer(value)
    return graph
