"""Rewrites that keep the function of the float model."""
