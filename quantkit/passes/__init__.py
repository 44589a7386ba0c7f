"""Rewrites that keep what a float model computes. `prepare.py` and `rewrite.py` list them in order."""
