"""ONNX Runtime's calibration.json since version 1.20, which its `calibration_cache_path` also reads."""

import json
from typing import Any

import numpy as np

from quantkit.calibration.tables.table import Table, decimal
from quantkit.files.text import decode

_METHODS = {"entropy": "Entropy", "percentile": "Percentile"}


def write(table: Table) -> bytes:
    def array(number: float) -> dict[str, Any]:
        return {"data": [float(decimal(number))], "dtype": "float32", "CLS": "numpy.array"}

    data = {
        name: {"lowest": array(low), "highest": array(high), "CLS": "TensorData"}
        for name, (low, high) in table.ranges.items()
    }
    method = {"CLS": "CalibrationMethod", "value": f"CalibrationMethod.{_METHODS.get(table.method or '', 'MinMax')}"}
    return json.dumps({"CLS": "TensorsData", "data": data, "calibration_method": method}).encode() + b"\n"


def read(content: bytes) -> Table | None:
    text = decode(content).lstrip()
    if not text.startswith("{") or (stored := json.loads(text)).get("CLS") != "TensorsData":
        return None

    def numbers(entry: Any) -> Any:
        return np.asarray(entry["data"] if isinstance(entry, dict) else entry, np.float64)

    entries = stored["data"].items()
    return Table(
        {
            name: (float(numbers(entry["lowest"]).min()), float(numbers(entry["highest"]).max()))
            for name, entry in entries
        }
    )
