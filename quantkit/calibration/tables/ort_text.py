"""ONNX Runtime's calibration.cache has a name, a space and the amax on each line."""

import re

from quantkit.calibration.tables.table import Table, decimal, symmetric
from quantkit.files.text import decode


def write(table: Table) -> bytes:
    return "".join(f"{name} {decimal(amax)}\n" for name, amax in table.amax().items()).encode()


def read(content: bytes) -> Table | None:
    """Parse a table, or return None if the content has another format."""
    matches = []
    for line in decode(content).split("\n"):
        if not line.strip():
            continue
        # A name may begin or end with a space.
        match = re.fullmatch(r"(?P<name>.+) (?P<amax>[-+.\deE]+)", line.rstrip())
        if match is None:
            return None
        matches.append(match)
    if not matches:
        return None
    return Table({match["name"]: symmetric(float(match["amax"])) for match in matches})
