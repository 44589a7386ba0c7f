"""This package writes models, folders, loaders' files and model cards."""
