"""Holding a model against float: fidelity, tasks, gates and speed."""
