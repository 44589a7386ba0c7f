"""A function a command, chaining the stages."""
