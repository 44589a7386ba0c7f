"""How a recording lies on disk. docs/formats.md describes it."""

from __future__ import annotations

import struct

MANIFEST = "quantkit-recording.json"
FORMAT = "quantkit-recording"
VERSION = 1
# Each model has a folder under its hash, with this description and a file for each stretch.
DESCRIPTION = "model.json"
STRETCH_SUFFIX = ".calls"
FAULTS = "faults.txt"
# Before each call: the lengths of its JSON and of its arrays, and the CRC-32 of both.
CALL_HEAD = struct.Struct("<IQI")
# Tells a child process where to record, and how much.
ENVIRONMENT = "QUANTKIT_RECORDING"

DEFAULT_LIMIT = 128
# Long enough for drift to show: eight seconds of 32 ms frames, or a long answer.
LONGEST_STRETCH = 256
LARGEST_STRETCH = 128 << 20
BYTES_A_MODEL = 1 << 30
