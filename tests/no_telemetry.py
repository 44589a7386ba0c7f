"""Telemetry goes off before any test module imports a runtime."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
