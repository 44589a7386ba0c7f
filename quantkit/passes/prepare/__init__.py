"""Rewrites of a float model that need no plan and no statistics."""
