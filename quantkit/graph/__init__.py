"""This package loads, saves, normalises and inspects ONNX graphs."""
