"""These methods keep a quantized model accurate. Each has its own settings and numerics."""
