"""Each task has a module here, which recognises, decodes and scores a model's answers."""
