"""Transformers rewritten with fused operators.

A match rests on what the graph says for every input: symbolic shapes, and constants that fold. Runs of the model only
try to refute the result.
"""
