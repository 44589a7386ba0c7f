"""The backend knows what each target can run, places the quantizers, and writes the quantized graph."""
