"""Per-token quantization gives each row of an activation a scale of its own at run time."""
