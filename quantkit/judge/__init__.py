"""Holding a quantized model against the float one: by its outputs, by its task, and to the gates."""
