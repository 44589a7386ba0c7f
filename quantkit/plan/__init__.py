"""Targets, placement rules and the target checker."""
