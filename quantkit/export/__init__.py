"""Writing models, folders, loaders' files and model cards."""
