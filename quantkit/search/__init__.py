"""The search builds several models from one calibration, measures them, and chooses one. Start at `engine.py`."""
