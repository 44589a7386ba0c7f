"""This package fetches the models that are named as hf://OWNER/NAME. Nothing else uses the network."""
