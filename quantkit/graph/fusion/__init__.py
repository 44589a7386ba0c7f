"""Transformers rewritten with fused operators, which are recognised by what they compute."""
