"""A node of a quantized model computes in one of these modes."""

from enum import StrEnum


class Mode(StrEnum):
    # It runs on integers, with calibrated quantization parameters.
    INTEGER = "integer"
    # It runs on integers, with its input's quantization parameters found at run time.
    DYNAMIC = "dynamic"
    # It has block-wise quantized weights between float activations.
    BLOCKS = "blocks"
    # It is a float kernel whose weights are stored in 8 bits.
    STORED = "stored"
    # It computes in float16, with no integers.
    FLOAT16 = "float16"
    FLOAT = "float"
    # It was already quantized in the model that was given.
    QUANTIZED = "quantized"
