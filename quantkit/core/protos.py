"""Serialising a model with some of its constants replaced, which is how weights stay out of a protobuf."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir


def reference(value: ir.Value, location: str, offset: int = 0) -> ir.TensorProtocol:
    """A stand-in for a constant whose bytes lie elsewhere."""
    tensor = value.const_value
    assert tensor is not None
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=value.name or "")


def serialised(model: ir.Model, stand_ins: Mapping[ir.Value, ir.TensorProtocol]) -> onnx.ModelProto:
    originals = {value: value.const_value for value in stand_ins}
    try:
        for value, tensor in stand_ins.items():
            value.const_value = tensor
        proto = ir.serde.serialize_model(model)
    finally:
        for value, original in originals.items():
            value.const_value = original
    # A constant carries its own type and shape.
    annotations = [info for info in proto.graph.value_info if info.name not in model.graph.initializers]
    del proto.graph.value_info[:]
    proto.graph.value_info.extend(annotations)
    return proto
