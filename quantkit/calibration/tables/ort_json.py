"""This is ONNX Runtime's calibration.json since version 1.20, which its `calibration_cache_path` also reads."""

import json
from typing import Any

import numpy as np

from quantkit.calibration.tables.table import Table, decimal
from quantkit.core.types import Array
from quantkit.files.text import decode

_METHODS = {"entropy": "Entropy", "percentile": "Percentile"}


def write(table: Table) -> bytes:
    data = {}
    for name, (low, high) in table.ranges.items():
        data[name] = {"lowest": _encode_array(low), "highest": _encode_array(high), "CLS": "TensorData"}
    method_name = _METHODS.get(table.method or "", "MinMax")
    method = {"CLS": "CalibrationMethod", "value": f"CalibrationMethod.{method_name}"}
    return json.dumps({"CLS": "TensorsData", "data": data, "calibration_method": method}).encode() + b"\n"


def _encode_array(number: float) -> dict[str, Any]:
    """Return a number as ONNX Runtime serialises an array of one element."""
    return {"data": [float(decimal(number))], "dtype": "float32", "CLS": "numpy.array"}


def read(content: bytes) -> Table | None:
    """Parse a table, or return None if the content has another format."""
    text = decode(content).lstrip()
    if not text.startswith("{"):
        return None
    document = json.loads(text)
    if document.get("CLS") != "TensorsData":
        return None
    ranges = {}
    for name, entry in document["data"].items():
        low = float(_decode_array(entry["lowest"]).min())
        high = float(_decode_array(entry["highest"]).max())
        ranges[name] = low, high
    return Table(ranges)


def _decode_array(entry: Any) -> Array:
    """Return the numbers of a serialised array, or of a plain number or list."""
    return np.asarray(entry["data"] if isinstance(entry, dict) else entry, np.float64)
