"""Choosing among quantized models by measuring them."""
