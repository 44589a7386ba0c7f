"""Streaming collection of mergeable statistics, and the calibration file."""
