"""Only this package imports onnxruntime. It opens sessions, chooses providers and asks how a graph is optimised."""

import os

# The runtime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
