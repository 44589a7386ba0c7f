"""From a plan and its parameters to a quantized graph."""
