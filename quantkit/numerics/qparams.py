"""This module defines the quantization parameters of activations, and the containers of quantized weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.formats import FP8_LARGEST, FP8_NAME

# The product of two scales is a bias's scale, and must stay a normal float32.
SMALLEST_SCALE = 2.0**-50

# A limit says which values a quantized weight may take. "full" is -127..127, and "7-bit" is -63..63. "pairs" is
# -127..127 with neighbours whose sum cannot saturate an x86 kernel. "fp8" is any E4M3 number.
Limit = Literal["full", "pairs", "7-bit", "fp8"]


@dataclass(frozen=True)
class QParams:
    """The quantization parameters of a tensor map a quantized value q to (q - zero_point) * scale."""

    scale: float
    zero_point: int
    dtype: str
    # This is the highest quantized value that may be written, where that is below the type's own maximum.
    ceiling: int | None = None

    def quantize(self, values: Array) -> Array:
        """Round to nearest and saturate at the type's limits, as ONNX's QuantizeLinear does."""
        if self.dtype == FP8_NAME:
            return as_fp8(values / np.float32(self.scale))
        limits = np.iinfo(self.dtype)
        qvalues: Array = np.clip(np.rint(values / np.float32(self.scale)) + self.zero_point, limits.min, limits.max)
        return qvalues.astype(self.dtype)


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight is held as symmetric int8 or fp8 values, with a row and a scale for each output channel."""

    qvalues: Array
    scales: Array

    def rows(self, selected: slice) -> "QuantizedWeight":
        return QuantizedWeight(self.qvalues[selected], self.scales[selected])

    def dequantized(self) -> Array:
        values: Array = self.qvalues.astype(np.float32) * self.scales[:, None]
        return values


@dataclass(frozen=True)
class BlockWeight:
    """A weight is held as unsigned [rows, blocks, block size], with a scale and a zero point for each block."""

    qvalues: Array
    scales: Array
    zero_points: Array
    bits: int

    @classmethod
    def joined(cls, parts: Sequence["BlockWeight"], axis: int) -> "BlockWeight":
        """Concatenate the parts along their rows (axis 0) or along their blocks (axis 1)."""
        qvalues = np.concatenate([part.qvalues for part in parts], axis)
        scales = np.concatenate([part.scales for part in parts], axis)
        zero_points = np.concatenate([part.zero_points for part in parts], axis)
        return cls(qvalues, scales, zero_points, parts[0].bits)

    def rows(self, selected: slice) -> "BlockWeight":
        return BlockWeight(self.qvalues[selected], self.scales[selected], self.zero_points[selected], self.bits)

    def dequantized(self) -> Array:
        """Return the float matrix, with any padding of the last block still in it."""
        values: Array = (self.qvalues.astype(np.float32) - self.zero_points[..., None]) * self.scales[..., None]
        return values.reshape(len(values), -1)


def as_fp8(values: Array) -> Array:
    """Round to E4M3. The values are clipped first, because an overflow would become NaN."""
    qvalues: Array = np.clip(values, -FP8_LARGEST, FP8_LARGEST).astype(ml_dtypes.float8_e4m3fn)
    return qvalues


def qvalue_range(dtype: str) -> tuple[int, int]:
    """Return the lowest and the highest quantized value of a type."""
    if dtype == FP8_NAME:
        return -FP8_LARGEST, FP8_LARGEST
    limits = np.iinfo(dtype)
    return limits.min, limits.max


def fit_qparams(low: float, high: float, dtype: str, symmetric: bool = False) -> QParams:
    """Return the quantization parameters with the smallest scale that cover the range and represent zero exactly."""
    qmin, qmax = qvalue_range(dtype)
    low = min(low, 0.0)
    high = max(high, 0.0)
    if low == high:
        # A tensor that was always zero still needs a usable scale.
        high = 1.0
    if symmetric:
        return QParams(_as_scale(max(-low, high) / qmax), 0, dtype)
    scale = _as_scale((high - low) / (qmax - qmin))
    zero_point = min(qmin + round(-low / scale), qmax)
    return QParams(scale, zero_point, dtype)


def _as_scale(step: float) -> float:
    """Return the step as the model will store it: in float32, and no less than `SMALLEST_SCALE`."""
    return float(np.float32(max(step, SMALLEST_SCALE)))
