"""This module writes a table in a named format, and reads one in whichever format it has."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from quantkit.calibration.tables import flatbuffer, ort_json, ort_text, plain_json, qdq_model, trt
from quantkit.calibration.tables.table import Table
from quantkit.core.errors import QuantkitError, one_line
from quantkit.files.text import read_bytes
from quantkit.graph.load import load
from quantkit.options.catalog import TableFormat

# Each format has a reader and a writer. The readers try a file in this order, and return None for another format.
_FORMATS: dict[TableFormat, tuple[Callable[[bytes], Table | None], Callable[[Table], bytes]]] = {
    "flatbuffers": (flatbuffer.read, flatbuffer.write),
    "trt": (trt.read, trt.write),
    "ort-json": (ort_json.read, ort_json.write),
    "json": (plain_json.read, plain_json.write),
    "ort-text": (ort_text.read, ort_text.write),
}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def write_table(table: Table, name: TableFormat) -> bytes:
    """Return the bytes of a table in the named format."""
    broken = next((key for key in table.ranges if "\n" in key or "\r" in key), None)
    if broken and name in ("trt", "ort-text"):
        raise QuantkitError(
            f"The tensor name {broken!r} has a line break, which {name} cannot hold. Use --format flatbuffers or json."
        )
    _, write = _FORMATS[name]
    return write(table)


def read_table(path: Path) -> Table:
    """Read the ranges from a table of any format, or from a Q/DQ model. Infinite bounds become float32's largest."""
    if _is_model(path):
        model_table = qdq_model.read(load(path).model)
        if not model_table.ranges:
            raise QuantkitError(
                f"{path}: has no QuantizeLinear nodes to take ranges from. Run `quantkit calibrate` on it first."
            )
        return model_table
    table = _parse(path)
    if table is None or not table.ranges:
        raise QuantkitError(
            f"{path}: is not a calibration file, a table or a Q/DQ model, or is damaged. "
            "Make one with `quantkit calibrate`."
        )
    ranges = {}
    for name, (low, high) in table.ranges.items():
        if math.isnan(low) or math.isnan(high) or low > high:
            raise QuantkitError(
                f"{path}: the range of {name!r}, [{low}, {high}], is not a range. Mend or remove that entry."
            )
        ranges[name] = max(low, -_LARGEST_FLOAT32), min(high, _LARGEST_FLOAT32)
    return Table(ranges, table.method, table.trt_version)


def _is_model(path: Path) -> bool:
    if path.suffix.lower() == ".onnx":
        return True
    # A protobuf model starts with its IR version, which is field 1. A flatbuffer starts with a small 32-bit offset.
    head = read_bytes(path, 4)
    return head.startswith(b"\x08") and head[2:] != b"\0\0"


def _parse(path: Path) -> Table | None:
    """Return the table from the first reader that recognises the file, or None if none does."""
    content = read_bytes(path)
    try:
        for read, _ in _FORMATS.values():
            table = read(content)
            if table is not None:
                return table
    except UnicodeError:
        return None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise QuantkitError(f"{path}: is a damaged table ({one_line(error, 100)}). Export it again.") from error
    return None
