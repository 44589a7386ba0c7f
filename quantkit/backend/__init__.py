"""What each target can run, where the quantizers go, and the writing of the quantized graph."""
