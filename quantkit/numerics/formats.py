"""How a tensor's numbers are stored: their type, and how many of them share a scale."""

from dataclasses import dataclass
from enum import StrEnum


@dataclass(frozen=True)
class NumberType:
    # As flags and numpy call it.
    name: str
    bits: int
    signed: bool

    @property
    def steps(self) -> int:
        """How many steps lie between its lowest code and its highest."""
        return (1 << self.bits) - 1


INT4, INT8, UINT8 = NumberType("int4", 4, True), NumberType("int8", 8, True), NumberType("uint8", 8, False)
INT16, UINT16 = NumberType("int16", 16, True), NumberType("uint16", 16, False)
NUMBER_TYPES = {each.name: each for each in (INT4, INT8, UINT8, INT16, UINT16)}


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
