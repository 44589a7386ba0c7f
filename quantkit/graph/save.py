"""Writing a model whole or not at all, with its weights inside it or in a side file."""

import glob
import hashlib
import re
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from quantkit.core.atomic import drafting, locked
from quantkit.core.ledger import is_input
from quantkit.core.protos import reference, serialised
from quantkit.graph.nodes import array_of, bytes_of

# A protobuf holds 2 GB at most, and building one takes three times its size.
_LARGEST_SINGLE_FILE = 1 << 29
_SMALLEST_SIDE_TENSOR = 1024
_ALIGNMENT = 64
_HASH_DIGITS = 16


def weight_bytes(model: ir.Model) -> int:
    return sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    """The model with all of its weights inside it."""
    stored: dict[ir.Value, ir.TensorProtocol] = {}
    for value in model.graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor):
            stored[value] = ir.Tensor(array_of(value), dtype=value.dtype)
    return serialised(model, stored)


def saved_size(model: ir.Model) -> int:
    """About what `save` would write."""
    stored = {value: reference(value, "") for value in _side_values(model)}
    return int(serialised(model, stored).ByteSize()) + sum(tensor.nbytes for tensor in stored.values())


def save(model: ir.Model, path: Path, side_file: bool = False) -> int:
    """Write the model, and remove the side file of the one that it replaces. Returns the bytes written."""
    if not (side_file or weight_bytes(model) > _LARGEST_SINGLE_FILE) or not _side_values(model):
        content = to_proto(model).SerializeToString()
        with drafting(path) as draft:
            draft.file.write(content)
            draft.flush()
            with locked(path.parent):
                draft.publish(path)
                _remove_side_files(path, None)
        return len(content)
    with drafting(path) as weights, drafting(path) as graph:
        offsets, digest = _write_weights(model, weights.file)
        side = path.with_name(f"{path.name}.{digest}.data")
        stored = {value: reference(value, side.name, offset) for value, offset in offsets.items()}
        size = weights.file.tell() + graph.file.write(serialised(model, stored).SerializeToString())
        weights.flush()
        graph.flush()
        # The earlier model names another side file, so it stays whole until the last rename.
        with locked(path.parent):
            is_new = not side.exists()
            try:
                weights.publish(side)
                graph.publish(path)
            finally:
                if is_new and not graph.is_published:
                    side.unlink(missing_ok=True)
            _remove_side_files(path, side)
    return size


def _side_values(model: ir.Model) -> list[ir.Value]:
    return [
        value
        for value in model.graph.initializers.values()
        if (tensor := value.const_value) is not None
        and tensor.dtype != ir.DataType.STRING
        and tensor.nbytes >= _SMALLEST_SIDE_TENSOR
    ]


def _write_weights(model: ir.Model, file: BinaryIO) -> tuple[dict[ir.Value, int], str]:
    offsets, digest = {}, hashlib.sha256()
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


def _remove_side_files(path: Path, keep: Path | None) -> None:
    for file in path.parent.glob(f"{glob.escape(path.name)}.*.data"):
        if (
            re.fullmatch(rf"\.[0-9a-f]{{{_HASH_DIGITS}}}\.data", file.name[len(path.name) :])
            and file != keep
            and not is_input(file)
        ):
            file.unlink(missing_ok=True)
