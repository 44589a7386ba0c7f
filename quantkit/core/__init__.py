"""Errors, the few types that cross stages, and safe file handling."""
