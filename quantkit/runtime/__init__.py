"""The only importer of onnxruntime: sessions, providers and what the runtime makes of a graph."""

import os

# The runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
