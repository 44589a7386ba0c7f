"""Plain JSON maps each name to [min, max]. ONNX Runtime wrote this form up to version 1.19."""

import json

from quantkit.calibration.tables.table import Table, decimal
from quantkit.files.text import decode


def write(table: Table) -> bytes:
    lines = (f"  {json.dumps(name)}: [{decimal(low)}, {decimal(high)}]" for name, (low, high) in table.ranges.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def read(content: bytes) -> Table | None:
    """Parse a table, or return None if the content has another format."""
    text = decode(content).lstrip()
    if not text.startswith("{"):
        return None
    return Table({name: (float(low), float(high)) for name, (low, high) in json.loads(text).items()})
