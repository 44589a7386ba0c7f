"""This package reads and writes tables of ranges, in the formats of TensorRT and ONNX Runtime."""
