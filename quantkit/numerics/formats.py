"""How a tensor's numbers are stored: their type, and how many of them share a scale."""

from dataclasses import dataclass
from enum import StrEnum

# E4M3 has three bits of mantissa, and no infinity.
FP8_NAME, FP8_LARGEST = "float8_e4m3fn", 448


@dataclass(frozen=True)
class NumberType:
    # As numpy calls it.
    name: str
    bits: int
    signed: bool

    @property
    def steps(self) -> int:
        """How many steps lie between its lowest code and its highest. For fp8, how many of its finest steps do."""
        return 2 * FP8_LARGEST * 2**9 if self.is_float else (1 << self.bits) - 1

    @property
    def is_float(self) -> bool:
        return self.name == FP8_NAME


INT4, INT8, UINT8 = NumberType("int4", 4, True), NumberType("int8", 8, True), NumberType("uint8", 8, False)
INT16, UINT16 = NumberType("int16", 16, True), NumberType("uint16", 16, False)
# As flags call them.
NUMBER_TYPES = {each.name: each for each in (INT4, INT8, UINT8, INT16, UINT16)} | {"fp8": NumberType(FP8_NAME, 8, True)}


class Granularity(StrEnum):
    TENSOR = "tensor"
    CHANNEL = "channel"
    BLOCK = "block"
    # Each row of an activation, at run time.
    TOKEN = "token"


@dataclass(frozen=True)
class TensorFormat:
    type: NumberType
    granularity: Granularity = Granularity.TENSOR
    symmetric: bool = False
    block_size: int = 0
