"""Serialising a model with some of its constants replaced, which is how weights stay out of a protobuf."""

import copy
from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir

# onnx-ir has no map type, so a value that holds maps has no type there, and carries its own under this key.
_HIDDEN_TYPE = "quantkit.type"


def _annotations(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    yield from (*graph.input, *graph.output, *graph.value_info)
    for body in (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _annotations(body)


def _holds_maps(kind: onnx.TypeProto) -> bool:
    form = kind.WhichOneof("value")
    return form == "map_type" or (
        form in ("sequence_type", "optional_type") and _holds_maps(getattr(kind, form).elem_type)
    )


def deserialised(proto: onnx.ModelProto) -> ir.Model:
    if any(_holds_maps(info.type) for info in _annotations(proto.graph)):
        proto = copy.deepcopy(proto)
        for info in (info for info in _annotations(proto.graph) if _holds_maps(info.type)):
            info.metadata_props.add(key=_HIDDEN_TYPE, value=info.type.SerializeToString().hex())
            info.ClearField("type")
    return ir.serde.deserialize_model(proto)


def hidden_type(value: ir.Value) -> onnx.TypeProto | None:
    text = value.metadata_props.get(_HIDDEN_TYPE)
    return onnx.TypeProto.FromString(bytes.fromhex(text)) if text else None


def reference(value: ir.Value, location: str, offset: int = 0) -> ir.TensorProtocol:
    """A stand-in for a constant whose bytes lie elsewhere."""
    tensor = value.const_value
    assert tensor is not None
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=value.name or "")


def serialised(model: ir.Model, synthetic_samples: Mapping[ir.Value, ir.TensorProtocol]) -> onnx.ModelProto:
    originals = {value: value.const_value for value in synthetic_samples}
    try:
        for value, tensor in synthetic_samples.items():
            value.const_value = tensor
        proto = ir.serde.serialize_model(model)
    finally:
        for value, original in originals.items():
            value.const_value = original
    # A constant carries its own type and shape.
    annotations = [info for info in proto.graph.value_info if info.name not in model.graph.initializers]
    del proto.graph.value_info[:]
    proto.graph.value_info.extend(annotations)
    for info in _annotations(proto.graph):
        for entry in [entry for entry in info.metadata_props if entry.key == _HIDDEN_TYPE]:
            info.type.ParseFromString(bytes.fromhex(entry.value))
            info.metadata_props.remove(entry)
    return proto
