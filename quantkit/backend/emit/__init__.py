"""This package writes a plan and its parameters as ONNX nodes."""
