"""These passes rewrite a float model, and need no plan and no statistics."""
