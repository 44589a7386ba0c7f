"""Grids, range methods and rounding, in pure numpy."""
