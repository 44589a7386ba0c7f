"""Loading, saving, normalising and reading ONNX graphs."""
