"""Parses an ONNX file so that its large weights go straight from the file into arrays.

Protobuf alone would hold each weight three times: in the file's bytes, in the message, and in the array made of that.
"""

import io
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from quantkit.core.types import Array

# These field numbers lead from a ModelProto to its graph, to that graph's initializers, and to their raw data.
_PATH_TO_RAW_DATA = (7, 5, 9)
# These are protobuf's wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
# Smaller tensors cost less to copy than to look into.
_SMALL_BYTES = 16384
# Each array starts on a cache line.
_ALIGNMENT = 64
_FLOAT_TYPES: dict[int, str] = {onnx.TensorProto.FLOAT: "<f4", onnx.TensorProto.FLOAT16: "<f2"}
# In the message, the offset and the size of a large tensor's data stand in its place, under this key.
_PLACE_KEY = "quantkit.place"


@dataclass(frozen=True)
class _Field:
    """A field of a message lies between `start` and `stop` in the file. Its content follows its tag and length."""

    number: int
    is_length_delimited: bool
    start: int
    content: int
    stop: int


@dataclass(frozen=True)
class _Place:
    """A tensor's data takes `length` bytes of the file, from `offset` on."""

    offset: int
    length: int


def parse_model(file: io.BufferedReader) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Return a model without the data of its large float initializers, and that data as read-only arrays, by name."""
    size = file.seek(0, io.SEEK_END)
    proto = onnx.ModelProto.FromString(_without_raw_data(file, 0, size, _PATH_TO_RAW_DATA))
    name_counts = Counter(tensor.name for tensor in proto.graph.initializer)
    weights = []
    for tensor in proto.graph.initializer:
        place = _pop_place(tensor)
        if place is None:
            continue
        if _is_plain_float(tensor, place.length) and name_counts[tensor.name] == 1:
            weights.append((tensor, place))
        else:
            tensor.raw_data = _read(file, place.offset, place.offset + place.length)
    return proto, _read_arrays(file, weights)


def _read_arrays(file: io.BufferedReader, weights: list[tuple[onnx.TensorProto, _Place]]) -> dict[str, Array]:
    """Read each tensor's data from its place in the file, and return it as a read-only array, by name."""
    # The system backs one large block with huge pages, which fill several times faster than many small blocks do.
    block = np.empty(sum(_aligned(place.length) for _, place in weights), np.uint8)
    start = 0
    arrays = {}
    for tensor, place in weights:
        data = block[start : start + place.length]
        file.seek(place.offset)
        if file.readinto(data.data) != place.length:
            raise DecodeError("the file ends within a tensor")
        data.flags.writeable = False
        arrays[tensor.name] = data.view(_FLOAT_TYPES[tensor.data_type]).reshape(tensor.dims)
        start += _aligned(place.length)
    return arrays


def _aligned(length: int) -> int:
    return length + -length % _ALIGNMENT


def _is_plain_float(tensor: onnx.TensorProto, length: int) -> bool:
    """Return whether a tensor is an array of floats that takes up exactly `length` bytes in the model's own file."""
    if tensor.data_type not in _FLOAT_TYPES or tensor.data_location == onnx.TensorProto.EXTERNAL or not tensor.name:
        return False
    return length == math.prod(tensor.dims) * np.dtype(_FLOAT_TYPES[tensor.data_type]).itemsize


def _pop_place(tensor: onnx.TensorProto) -> _Place | None:
    """Remove and return the place that stands in for a tensor's data, if one does."""
    for entry in tensor.metadata_props:
        if entry.key == _PLACE_KEY:
            offset, length = map(int, entry.value.split())
            tensor.metadata_props.remove(entry)
            return _Place(offset, length)
    return None


def _without_raw_data(file: io.BufferedReader, start: int, stop: int, path: tuple[int, ...]) -> bytes:
    """Return the bytes of a message, in which each large field at the end of `path` is replaced by its place."""
    pieces = []
    copied = start
    for field in _fields(file, start, stop):
        length = field.stop - field.content
        if field.number != path[0] or not field.is_length_delimited or length <= _SMALL_BYTES:
            continue
        pieces.append(_read(file, copied, field.start))
        copied = field.stop
        if len(path) > 1:
            inner = _without_raw_data(file, field.content, field.stop, path[1:])
            pieces += [_varint(field.number << 3 | _LENGTH_DELIMITED), _varint(len(inner)), inner]
        else:
            # Messages that are joined end to end merge into one.
            place = onnx.StringStringEntryProto(key=_PLACE_KEY, value=f"{field.content} {length}")
            pieces.append(onnx.TensorProto(metadata_props=[place]).SerializeToString())
    pieces.append(_read(file, copied, stop))
    return b"".join(pieces)


def _fields(file: io.BufferedReader, start: int, stop: int) -> Iterator[_Field]:
    """Yield the fields of the message that lies between these offsets, without reading their contents."""
    while start < stop:
        file.seek(start)
        number, wire_type = divmod(_read_varint(file), 8)
        if wire_type == _LENGTH_DELIMITED:
            length = _read_varint(file)
        elif wire_type == _VARINT:
            _read_varint(file)
            length = 0
        elif wire_type in _FIXED_SIZES:
            length = _FIXED_SIZES[wire_type]
        else:
            raise DecodeError("a field has a wire type that ONNX does not use")
        content = file.tell()
        if not number or content + length > stop:
            raise DecodeError("a field has no number, or ends outside its message")
        yield _Field(number, wire_type == _LENGTH_DELIMITED, start, content, content + length)
        start = content + length


def _read(file: io.BufferedReader, start: int, stop: int) -> bytes:
    file.seek(start)
    return file.read(stop - start)


def _read_varint(file: io.BufferedReader) -> int:
    """Read an integer of up to 64 bits, of which each byte holds seven. A high bit says that more bytes follow."""
    value = 0
    for shift in range(0, 64, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("an integer does not end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
