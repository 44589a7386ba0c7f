"""The ways in which a node can compute."""

from enum import StrEnum


class Mode(StrEnum):
    # On calibrated grids.
    INTEGER = "integer"
    # On a grid that is found at run time.
    DYNAMIC = "dynamic"
    # Block-wise weights between float activations.
    BLOCKS = "blocks"
    # A float kernel whose weights are stored in 8 bits.
    STORED = "stored"
    FLOAT = "float"
    # It came that way.
    QUANTIZED = "quantized"
