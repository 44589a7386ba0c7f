"""This package turns images, audio, texts, arrays, readers and random inputs into feeds for a model."""
