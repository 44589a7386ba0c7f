"""Writes a model, with its weights inside it or in a side file."""

import hashlib
import re
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from quantkit.graph.nodes import array_of, bytes_of
from quantkit.recorder.identity import hash_of_file
from quantkit.runtime.protos import reference, serialised

# A protobuf holds 2 GB at most, and building one takes three times its size.
_LARGEST_SINGLE_FILE = 1 << 29
# This is ONNX's own threshold. Shape inference must be able to read small constants from the model itself.
_SMALLEST_SIDE_TENSOR = 1024
# Each tensor starts on a cache line, so that the runtime can use it where it is mapped.
_ALIGNMENT = 64
_HASH_DIGITS = 16


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """Return the model as a protobuf with all of its weights inside it."""
    stored: dict[ir.Value, ir.TensorProtocol] = {}
    for value in model.graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            stored[value] = ir.Tensor(array_of(value), dtype=value.dtype)
    return serialised(model, stored)


def saved_size(model: ir.Model) -> int:
    """Return about how many bytes `save` would write, without reading the large weights."""
    stored = {value: reference(value, "") for value in _side_values(model)}
    return int(serialised(model, stored).ByteSize()) + sum(tensor.nbytes for tensor in stored.values())


def needs_side_file(model: ir.Model, had_one: bool) -> bool:
    """Return whether the weights go into a side file: if they came in one, or are too large for the model."""
    return (had_one or weight_bytes(model) > _LARGEST_SINGLE_FILE) and bool(_side_values(model))


def save(model: ir.Model, path: Path, side_file: bool = False, side_name: str | None = None) -> int:
    """Write the model into a staging folder, and return the number of bytes written.

    Without a `side_name`, the side file is named after its content, so that the model it replaces stays whole.
    """
    if not needs_side_file(model, side_file):
        return path.write_bytes(to_proto(model).SerializeToString())
    weights = path.with_name(f"{path.name}_data")
    with weights.open("wb") as file:
        offsets, digest = _write_weights(model, file)
    side = weights.replace(path.with_name(side_name or f"{path.name}.{digest}.data"))
    stored = {value: reference(value, side.name, offset) for value, offset in offsets.items()}
    return side.stat().st_size + path.write_bytes(serialised(model, stored).SerializeToString())


def _side_values(model: ir.Model) -> list[ir.Value]:
    """Return the initializers that a side file would hold."""
    values = []
    for value in model.graph.initializers.values():
        tensor = value.const_value
        if tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _SMALLEST_SIDE_TENSOR:
            values.append(value)
    return values


def _write_weights(model: ir.Model, file: BinaryIO) -> tuple[dict[ir.Value, int], str]:
    """Write the side file one tensor at a time. Return each tensor's offset, and a short hash of the file."""
    offsets = {}
    digest = hashlib.sha256()
    for value in _side_values(model):
        assert value.const_value is not None
        padding = bytes(-file.tell() % _ALIGNMENT)
        offsets[value] = file.tell() + len(padding)
        whole_bytes = value.const_value.dtype.bitwidth >= 8
        content = bytes_of(array_of(value)) if whole_bytes else value.const_value.tobytes()
        for part in (padding, content):
            file.write(part)
            digest.update(part)
    return offsets, digest.hexdigest()[:_HASH_DIGITS]


def is_named_after_content(side_file: Path) -> bool:
    """Tell whether `save` wrote this side file, and nobody has changed it since."""
    named = re.fullmatch(rf".+\.([0-9a-f]{{{_HASH_DIGITS}}})\.data", side_file.name)
    return named is not None and hash_of_file(side_file).startswith(named[1])
