"""A workload says how a model is used: which parts it has, what each is fed, and how they run from end to end."""
