"""Affine grids for activations, and the integer weights that go with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quantkit.core.types import Array

# The product of two scales is a bias's scale, and must stay a normal float32.
SMALLEST_SCALE = 2.0**-50

# What a weight's codes may be: any of 8 bits, 8 bits with neighbours that cannot saturate, or 7 bits.
Limit = Literal["full", "pairs", "7-bit"]


@dataclass(frozen=True)
class Grid:
    scale: float
    zero_point: int
    dtype: str

    def quantize(self, values: Array) -> Array:
        limits = np.iinfo(self.dtype)
        codes: Array = np.clip(np.rint(values / np.float32(self.scale)) + self.zero_point, limits.min, limits.max)
        return codes.astype(self.dtype)


@dataclass(frozen=True)
class QuantizedWeight:
    """Symmetric int8 codes with a row an output channel, and each row's scale."""

    codes: Array
    scales: Array

    def dequantized(self) -> Array:
        values: Array = self.codes * self.scales[:, None]
        return values


@dataclass(frozen=True)
class BlockWeight:
    """Unsigned codes of shape [rows, blocks, block size], with a scale and a zero point a block."""

    codes: Array
    scales: Array
    zero_points: Array
    bits: int

    @classmethod
    def joined(cls, parts: Sequence["BlockWeight"], axis: int) -> "BlockWeight":
        """Rows after rows, or blocks after blocks."""
        arrays = zip(*((part.codes, part.scales, part.zero_points) for part in parts), strict=True)
        codes, scales, zero_points = (np.concatenate(each, axis) for each in arrays)
        return cls(codes, scales, zero_points, parts[0].bits)

    def dequantized(self) -> Array:
        values: Array = (self.codes.astype(np.float32) - self.zero_points[..., None]) * self.scales[..., None]
        return values.reshape(len(values), -1)


def fit_grid(low: float, high: float, dtype: str, symmetric: bool = False) -> Grid:
    """The finest grid that covers the range and has zero on it."""
    limits = np.iinfo(dtype)
    low, high = min(low, 0.0), max(high, 0.0)
    if low == high:
        high = 1.0
    if symmetric:
        return Grid(_as_scale(max(-low, high) / limits.max), 0, dtype)
    scale = _as_scale((high - low) / (limits.max - limits.min))
    return Grid(scale, min(limits.min + round(-low / scale), limits.max), dtype)


def _as_scale(step: float) -> float:
    return float(np.float32(max(step, SMALLEST_SCALE)))
