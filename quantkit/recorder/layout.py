"""How a recording lies on disk. docs/formats.md describes it."""

from __future__ import annotations

import struct

MANIFEST = "quantkit-recording.json"
FORMAT = "quantkit-recording"
VERSION = 2
# The subfolder that one run records into. That run holds a lock on the folder RUNNING in it.
TAKE = r"take-[0-9]+"
RUNNING = ".running"
# Each model has a folder under its hash, with this description and a file for each stretch.
MODEL_FOLDER = r"[0-9a-f]{32}(-[0-9a-f]{16})?"
DESCRIPTION = "model.json"
STRETCH_SUFFIX = ".calls"
# An empty file by which a process claims the seed of its draw.
SEED_PREFIX = ".seed-"
# All that is written there, which includes drafts of the description.
MODEL_FILE = r"model\.json|[0-9]{12}-[0-9]+\.calls|\.(seed-)?[0-9]+-[0-9]+"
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
