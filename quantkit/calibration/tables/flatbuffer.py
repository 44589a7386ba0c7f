"""The table of ONNX Runtime's TensorRT provider: a flatbuffer of (name, amax as text) pairs."""

import struct

import flatbuffers

from quantkit.calibration.tables.table import Table, decimal, symmetric

# Where a flatbuffer's vtable lists a table's first and second field.
_FIRST, _SECOND = 4, 6


def write(table: Table) -> bytes:
    builder, entries = flatbuffers.Builder(), []
    # The schema declares the name a sort key.
    for name, amax in sorted(table.amax().items(), key=lambda entry: entry[0].encode()):
        fields = builder.CreateString(name), builder.CreateString(decimal(amax))
        entries.append(_table_of(builder, *fields))
    builder.StartVector(4, len(entries), 4)
    for entry in reversed(entries):
        builder.PrependUOffsetTRelative(entry)
    builder.Finish(_table_of(builder, builder.EndVector()))
    return bytes(builder.Output())


def _table_of(builder: flatbuffers.Builder, *fields: int) -> int:
    builder.StartObject(len(fields))
    for slot, field in enumerate(fields):
        builder.PrependUOffsetTRelativeSlot(slot, field, 0)
    return int(builder.EndObject())


def read(content: bytes) -> Table | None:
    # The format has no signature, but starts with a small offset, which text never does.
    if len(content) < 16 or content[2:4] != b"\0\0" or content[:2] == b"\xff\xfe":
        return None
    try:
        root = flatbuffers.table.Table(content, struct.unpack_from("<I", content)[0])
        field, ranges = root.Offset(_FIRST), {}
        for index in range(root.VectorLen(field)):
            entry = flatbuffers.table.Table(content, root.Indirect(root.Vector(field) + 4 * index))
            name, amax = (entry.String(entry.Pos + entry.Offset(slot)).decode() for slot in (_FIRST, _SECOND))
            ranges[name] = symmetric(float(amax))
    except (struct.error, TypeError) as error:
        raise ValueError("an offset points outside the file") from error
    return Table(ranges)
