"""The ordered accuracy steps, and whatever measures a model and then edits its assignment."""
