"""The table of ONNX Runtime's TensorRT provider is a flatbuffer of pairs: a name, and its amax as text."""

import struct

import flatbuffers

from quantkit.calibration.tables.table import Table, decimal, symmetric

# A flatbuffer's vtable lists a table's first and second field at these offsets.
_FIRST_FIELD = 4
_SECOND_FIELD = 6
_OFFSET_BYTES = 4


def write(table: Table) -> bytes:
    builder = flatbuffers.Builder()
    entries = []
    # The schema declares the name a sort key.
    for name, amax in sorted(table.amax().items(), key=lambda entry: entry[0].encode()):
        name_offset = builder.CreateString(name)
        amax_offset = builder.CreateString(decimal(amax))
        entries.append(_table_of(builder, name_offset, amax_offset))
    # A flatbuffer is built from its end backwards.
    builder.StartVector(_OFFSET_BYTES, len(entries), _OFFSET_BYTES)
    for entry in reversed(entries):
        builder.PrependUOffsetTRelative(entry)
    builder.Finish(_table_of(builder, builder.EndVector()))
    return bytes(builder.Output())


def _table_of(builder: flatbuffers.Builder, *fields: int) -> int:
    """Write a flatbuffer table whose fields lie at these offsets, and return its own offset."""
    builder.StartObject(len(fields))
    for slot, field in enumerate(fields):
        builder.PrependUOffsetTRelativeSlot(slot, field, 0)
    return int(builder.EndObject())


def read(content: bytes) -> Table | None:
    """Parse a table, or return None if the content has another format."""
    # The format has no signature, but starts with a small offset, which text never does.
    if len(content) < 16 or content[2:4] != b"\0\0" or content[:2] == b"\xff\xfe":
        return None
    try:
        root = flatbuffers.table.Table(content, struct.unpack_from("<I", content)[0])
        field = root.Offset(_FIRST_FIELD)
        ranges = {}
        for index in range(root.VectorLen(field)):
            entry = flatbuffers.table.Table(content, root.Indirect(root.Vector(field) + _OFFSET_BYTES * index))
            name = entry.String(entry.Pos + entry.Offset(_FIRST_FIELD)).decode()
            amax = entry.String(entry.Pos + entry.Offset(_SECOND_FIELD)).decode()
            ranges[name] = symmetric(float(amax))
    except (struct.error, TypeError) as error:
        raise ValueError("an offset points outside the file") from error
    return Table(ranges)
