"""Tables of ranges, as TensorRT and ONNX Runtime read them."""
