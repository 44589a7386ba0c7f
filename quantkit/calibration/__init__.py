"""Calibration collects mergeable statistics from a stream of samples, and keeps them in a file."""
