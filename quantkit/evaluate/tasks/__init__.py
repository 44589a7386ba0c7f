"""A file for each task, which recognises, decodes and scores a model's answers."""
