"""How each node will run, and why."""
