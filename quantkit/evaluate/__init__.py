"""This package measures a quantized model against the float one: fidelity, tasks, gates and speed."""
