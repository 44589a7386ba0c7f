"""Scales for each token."""
