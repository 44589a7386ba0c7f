"""A format says how a tensor's numbers are stored: their type, and how many of them share a scale."""

from dataclasses import dataclass
from enum import StrEnum

# E4M3 has three bits of mantissa, and no infinity.
FP8_NAME = "float8_e4m3fn"
FP8_LARGEST = 448


@dataclass(frozen=True)
class NumberType:
    # This is numpy's name for the type.
    name: str
    bits: int
    signed: bool

    @property
    def steps(self) -> int:
        """Return how many steps lie between the lowest value and the highest. For fp8, its finest steps are counted."""
        if self.is_float:
            # The smallest positive E4M3 number is 2**-9.
            return 2 * FP8_LARGEST * 2**9
        return (1 << self.bits) - 1

    @property
    def is_float(self) -> bool:
        return self.name == FP8_NAME


INT4 = NumberType("int4", 4, signed=True)
INT8 = NumberType("int8", 8, signed=True)
UINT8 = NumberType("uint8", 8, signed=False)
INT16 = NumberType("int16", 16, signed=True)
UINT16 = NumberType("uint16", 16, signed=False)
FP8 = NumberType(FP8_NAME, 8, signed=True)
# The keys are the names that flags use.
NUMBER_TYPES = {"int4": INT4, "int8": INT8, "uint8": UINT8, "int16": INT16, "uint16": UINT16, "fp8": FP8}


class Granularity(StrEnum):
    """The granularity says which values of a tensor share a scale."""

    TENSOR = "tensor"
    CHANNEL = "channel"
    BLOCK = "block"
    # Each row of an activation gets its own scale at run time.
    TOKEN = "token"


@dataclass(frozen=True)
class TensorFormat:
    type: NumberType
    granularity: Granularity = Granularity.TENSOR
    symmetric: bool = False
    block_size: int = 0
    # A symmetric block's scale may be negative, so that its largest weight falls on the side that has one more step.
    signed_scales: bool = False
