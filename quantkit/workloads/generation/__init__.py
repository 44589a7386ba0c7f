"""This package runs models that generate text through a key-value cache."""
