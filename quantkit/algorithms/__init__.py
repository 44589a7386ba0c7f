"""The methods that keep a quantized model accurate, each with its settings and its numerics."""
