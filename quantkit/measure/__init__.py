"""Latency, fidelity, task metrics and error by layer."""
