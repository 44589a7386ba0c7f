"""Writing a plan and its parameters as nodes."""
