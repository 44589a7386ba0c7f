"""This package decides how each node will run, and records why."""
