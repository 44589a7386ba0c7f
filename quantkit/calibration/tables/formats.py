"""Writing a table in a named format, and reading one in whichever it has."""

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

# In the order that readers try a file; each returns None for another format's.
_FORMATS: dict[TableFormat, tuple[Callable[[bytes], Table | None], Callable[[Table], bytes]]] = {
    "flatbuffers": (flatbuffer.read, flatbuffer.write),
    "trt": (trt.read, trt.write),
    "ort-json": (ort_json.read, ort_json.write),
    "json": (plain_json.read, plain_json.write),
    "ort-text": (ort_text.read, ort_text.write),
}
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def write_table(table: Table, name: TableFormat) -> bytes:
    broken = next((key for key in table.ranges if "\n" in key or "\r" in key), None)
    if broken and name in ("trt", "ort-text"):
        raise QuantkitError(
            f"The tensor name {broken!r} has a line break, which {name} cannot hold. Use --format flatbuffers or json."
        )
    return _FORMATS[name][1](table)


def read_table(path: Path) -> Table:
    # A protobuf model starts with its IR version, which is field 1.
    if path.suffix.lower() == ".onnx" or (read_bytes(path, 1) == b"\x08" and read_bytes(path, 4)[2:] != b"\0\0"):
        table = qdq_model.read(load(path).model)
        if not table.ranges:
            raise QuantkitError(
                f"{path}: has no QuantizeLinear nodes to take ranges from. Run `quantkit calibrate` on it first."
            )
        return table
    content = read_bytes(path)
    try:
        found = next(filter(None, (read(content) for read, _ in _FORMATS.values())), None)
    except UnicodeError:
        found = None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        raise QuantkitError(f"{path}: is a damaged table ({one_line(error, 100)}). Export it again.") from error
    if found is None or not found.ranges:
        raise QuantkitError(
            f"{path}: is not a calibration file, a table or a Q/DQ model, or is damaged. "
            "Make one with `quantkit calibrate`."
        )
    for name, (low, high) in found.ranges.items():
        if math.isnan(low) or math.isnan(high) or low > high:
            raise QuantkitError(
                f"{path}: the range of {name!r}, [{low}, {high}], is not a range. Mend or remove that entry."
            )
    ranges = {
        name: (max(low, -_LARGEST_FLOAT32), min(high, _LARGEST_FLOAT32)) for name, (low, high) in found.ranges.items()
    }
    return Table(ranges, found.method, found.trt_version)
