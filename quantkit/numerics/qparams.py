"""Affine grids for activations, and the integer weights that go with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.formats import FP8_LARGEST, FP8_NAME

# The product of two scales is a bias's scale, and must stay a normal float32.
SMALLEST_SCALE = 2.0**-50

# What a quantized weight may be: any of 8 bits, 8 bits with neighbours that cannot saturate, 7 bits, or E4M3.
Limit = Literal["full", "pairs", "7-bit", "fp8"]


@dataclass(frozen=True)
class QParams:
    scale: float
    zero_point: int
    dtype: str
    # The highest code that may be written, where that is not the type's.
    ceiling: int | None = None

    def quantize(self, values: Array) -> Array:
        if self.dtype == FP8_NAME:
            return as_fp8(values / np.float32(self.scale))
        limits = np.iinfo(self.dtype)
        qvalues: Array = np.clip(np.rint(values / np.float32(self.scale)) + self.zero_point, limits.min, limits.max)
        return qvalues.astype(self.dtype)


@dataclass(frozen=True)
class QuantizedWeight:
    """Symmetric int8 or fp8 values with a row an output channel, and each row's scale."""

    qvalues: Array
    scales: Array

    def rows(self, some: slice) -> "QuantizedWeight":
        return QuantizedWeight(self.qvalues[some], self.scales[some])

    def dequantized(self) -> Array:
        values: Array = self.qvalues.astype(np.float32) * self.scales[:, None]
        return values


@dataclass(frozen=True)
class BlockWeight:
    """Unsigned integers of shape [rows, blocks, block size], with a scale and a zero point a block."""

    qvalues: Array
    scales: Array
    zero_points: Array
    bits: int

    @classmethod
    def joined(cls, parts: Sequence["BlockWeight"], axis: int) -> "BlockWeight":
        """Rows after rows, or blocks after blocks."""
        arrays = zip(*((part.qvalues, part.scales, part.zero_points) for part in parts), strict=True)
        qvalues, scales, zero_points = (np.concatenate(each, axis) for each in arrays)
        return cls(qvalues, scales, zero_points, parts[0].bits)

    def rows(self, some: slice) -> "BlockWeight":
        return BlockWeight(self.qvalues[some], self.scales[some], self.zero_points[some], self.bits)

    def dequantized(self) -> Array:
        values: Array = (self.qvalues.astype(np.float32) - self.zero_points[..., None]) * self.scales[..., None]
        return values.reshape(len(values), -1)


def as_fp8(values: Array) -> Array:
    qvalues: Array = np.clip(values, -FP8_LARGEST, FP8_LARGEST).astype(ml_dtypes.float8_e4m3fn)
    return qvalues


def qvalue_range(dtype: str) -> tuple[int, int]:
    return (-FP8_LARGEST, FP8_LARGEST) if dtype == FP8_NAME else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def fit_qparams(low: float, high: float, dtype: str, symmetric: bool = False) -> QParams:
    """The finest grid that covers the range and has zero on it."""
    lowest, highest = qvalue_range(dtype)
    low, high = min(low, 0.0), max(high, 0.0)
    if low == high:
        high = 1.0
    if symmetric:
        return QParams(_as_scale(max(-low, high) / highest), 0, dtype)
    scale = _as_scale((high - low) / (highest - lowest))
    return QParams(scale, min(lowest + round(-low / scale), highest), dtype)


def _as_scale(step: float) -> float:
    return float(np.float32(max(step, SMALLEST_SCALE)))
