"""From a float model and its assignment to a quantized model."""
