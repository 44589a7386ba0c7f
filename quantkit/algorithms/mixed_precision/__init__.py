"""Accuracy-aware mixed precision."""
