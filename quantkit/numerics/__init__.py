"""This package computes quantization parameters, ranges and rounded weights, in pure numpy."""
