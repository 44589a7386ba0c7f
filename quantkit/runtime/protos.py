"""Convert between onnx-ir and protobuf, keeping map types and leaving chosen weights out of the protobuf."""

import copy
from collections.abc import Iterator, Mapping

import onnx
import onnx_ir as ir

# onnx-ir has no map type, so a value that holds maps has no type there, and carries its own under this key.
_HIDDEN_TYPE = "quantkit.type"


def _annotations(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    """Yield the type annotation of every value in a graph and in its subgraphs."""
    yield from (*graph.input, *graph.output, *graph.value_info)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _annotations(attribute.g)


def _holds_maps(value_type: onnx.TypeProto) -> bool:
    """Return whether a type is a map, or a sequence or an optional that holds maps."""
    variant: str | None = value_type.WhichOneof("value")
    if variant in ("sequence_type", "optional_type"):
        return _holds_maps(getattr(value_type, variant).elem_type)
    return variant == "map_type"


def deserialised(proto: onnx.ModelProto) -> ir.Model:
    """Convert a protobuf to onnx-ir. A type that holds maps is moved into its value's metadata."""
    if any(_holds_maps(info.type) for info in _annotations(proto.graph)):
        proto = copy.deepcopy(proto)
        for info in _annotations(proto.graph):
            if _holds_maps(info.type):
                info.metadata_props.add(key=_HIDDEN_TYPE, value=info.type.SerializeToString().hex())
                info.ClearField("type")
    return ir.serde.deserialize_model(proto)


def hidden_type(value: ir.Value) -> onnx.TypeProto | None:
    """Return the type that `deserialised` moved into a value's metadata, if it did."""
    text = value.metadata_props.get(_HIDDEN_TYPE)
    return onnx.TypeProto.FromString(bytes.fromhex(text)) if text else None


def reference(value: ir.Value, location: str, offset: int = 0) -> ir.TensorProtocol:
    """Return a tensor with the type and shape of a constant, whose bytes are said to lie at `location`."""
    tensor = value.const_value
    assert tensor is not None
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=value.name or "")


def serialised(model: ir.Model, replacements: Mapping[ir.Value, ir.TensorProtocol]) -> onnx.ModelProto:
    """Convert a model to a protobuf, in which the given constants are replaced and map types are restored.

    The model itself is left as it was.
    """
    originals = {value: value.const_value for value in replacements}
    try:
        for value, tensor in replacements.items():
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
        hidden_types = [entry for entry in info.metadata_props if entry.key == _HIDDEN_TYPE]
        for entry in hidden_types:
            info.type.ParseFromString(bytes.fromhex(entry.value))
            info.metadata_props.remove(entry)
    return proto
