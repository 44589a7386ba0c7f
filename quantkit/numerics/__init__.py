"""Quantization parameters, ranges and rounding, in pure numpy."""
