"""From a float model and an assignment to a quantized one."""
