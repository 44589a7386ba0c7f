"""Shapes as formulas in the sizes of a model's inputs, which hold for every input."""
