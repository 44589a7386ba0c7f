"""How a model is used: its parts, what each is fed, and a run from end to end."""
