"""ONNX Runtime's calibration.cache: a name, a space and the amax on each line."""

import re

from quantkit.calibration.tables.table import Table, decimal, symmetric
from quantkit.files.text import decode


def write(table: Table) -> bytes:
    return "".join(f"{name} {decimal(amax)}\n" for name, amax in table.amax().items()).encode()


def read(content: bytes) -> Table | None:
    # A name may begin or end with a space.
    lines = [re.fullmatch(r"(.+) ([-+.\deE]+)", line.rstrip()) for line in decode(content).split("\n") if line.strip()]
    if not lines or not all(lines):
        return None
    return Table({line[1]: symmetric(float(line[2])) for line in lines if line})
