"""These constants say how a recording lies on disk. docs/formats.md describes it."""

from __future__ import annotations

import struct

MANIFEST = "quantkit-recording.json"
FORMAT = "quantkit-recording"
VERSION = 2
# Each run records into a subfolder with such a name, and holds a lock on the folder RUNNING in it.
TAKE = r"take-[0-9]+"
RUNNING = ".running"
# Each model has a folder under its hash, with this description and a file for each call sequence.
MODEL_FOLDER = r"[0-9a-f]{32}(-[0-9a-f]{16})?"
DESCRIPTION = "model.json"
SEQUENCE_SUFFIX = ".calls"
# A process claims the seed of its draw by creating an empty file with this prefix.
SEED_PREFIX = ".seed-"
# This matches every file that is written in a model's folder, including drafts of the description.
MODEL_FILE = r"model\.json|[0-9]{12}-[0-9]+\.calls|\.(seed-)?[0-9]+-[0-9]+"
FAULTS = "faults.txt"
# Each call starts with the lengths of its JSON and of its arrays, and the CRC-32 of both.
CALL_HEAD = struct.Struct("<IQI")
# This environment variable tells a child process where to record, and how much.
ENVIRONMENT = "QUANTKIT_RECORDING"
# This one names the temporary folder of a run under `compare`, where this file lists the models to time or swap.
SWAP_ENVIRONMENT = "QUANTKIT_SWAPPING"
KNOWN_MODELS = "models.json"

# This many call sequences of each model are kept, unless the user asks for another number.
DEFAULT_LIMIT = 128
# This many calls are enough for drift to show: eight seconds of 32 ms frames, or a long answer.
MOST_SEQUENCE_CALLS = 256
# These two bound the room on disk that one call sequence takes, and that all those of one model take.
MOST_SEQUENCE_BYTES = 128 << 20
BYTES_A_MODEL = 1 << 30
