"""TensorRT's own calibration cache has a header, then each tensor's amax / 127 as the hex digits of a float32."""

import re
import struct

from quantkit.calibration.tables.table import DEFAULT_TRT_VERSION, Table, symmetric
from quantkit.core.events import warn
from quantkit.files.text import decode
from quantkit.report.figures import counted


def write(table: Table) -> bytes:
    if colons := [name for name in table.ranges if ":" in name]:
        warn(
            f"{counted(len(colons), 'tensor name')} with a colon, such as {colons[0]!r}: trtexec reads these, "
            "but ONNX Runtime's native reader cuts them short. For ONNX Runtime, use --format flatbuffers."
        )
    # trtexec hands every cache to this calibrator, whichever method made it.
    lines = [f"TRT-{table.trt_version or DEFAULT_TRT_VERSION}-EntropyCalibration2"]
    lines += [f"{name}: {struct.pack('>f', amax / 127).hex()}" for name, amax in table.amax().items()]
    return "".join(f"{line}\n" for line in lines).encode()


def read(content: bytes) -> Table | None:
    """Parse a table, or return None if the content has another format."""
    lines = [line.rstrip() for line in decode(content).split("\n") if line.strip()]
    if not lines or not lines[0].lstrip().startswith("TRT-"):
        return None
    header, *entries = lines
    ranges = {}
    for line in entries:
        name, _, digits = line.rpartition(":")
        if not name or not re.fullmatch(r"[0-9a-fA-F]{1,8}", digits.strip()):
            raise ValueError(f"the line {line[:60]!r} is not a name, a colon and hex digits")
        (scale,) = struct.unpack(">f", bytes.fromhex(digits.strip().zfill(8)))
        ranges[name] = symmetric(scale * 127)
    version = header.split("-")[1]
    return Table(ranges, trt_version=int(version) if version.isdigit() else None)
