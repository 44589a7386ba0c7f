"""Scales and 8-bit integers for a weight matrix: a row an output channel, columns in the order the kernel sums them.

Without VNNI, x86 adds two neighbouring uint8 x int8 products in 16 bits, and saturates. That cannot happen
while each aligned pair of integers sums to at most 128 in magnitude, which is what the limit "pairs" keeps.
"""

import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.formats import FP8_LARGEST, FP8_NAME
from quantkit.numerics.qparams import SMALLEST_SCALE, Limit, as_fp8

PAIR_SUM = 128
# About the largest quantized value of a row that keeps to that limit.
PAIR_LIMITED_LEVELS = 100.0
# The correlation that is assumed between neighbouring positions of a feature map.
_NEIGHBOUR_CORRELATION = 0.8


def largest_qvalue(limit: Limit) -> int:
    return {"7-bit": 63, "fp8": FP8_LARGEST}.get(limit, 127)


def qvalue_type(limit: Limit) -> np.dtype[np.generic]:
    return np.dtype(FP8_NAME if limit == "fp8" else np.int8)


def fit_scales(matrix: Array, limit: Limit) -> Array:
    """Each row's smallest scale that clips nothing."""
    scales = _peak(matrix) / np.float32(largest_qvalue(limit))
    if limit == "pairs" and matrix.shape[-1] > 1:
        scales = np.maximum(scales, _peak(matrix[..., :-1:2] + matrix[..., 1::2]) / np.float32(PAIR_SUM))
    floored: Array = np.maximum(scales, np.float32(SMALLEST_SCALE))
    return floored


def _peak(matrix: Array) -> Array:
    peak: Array = np.maximum(matrix.max(-1), -matrix.min(-1))
    return peak


def round_nearest(matrix: Array, scales: Array, limit: Limit) -> Array:
    qvalues = matrix / scales[:, None]
    return as_fp8(qvalues).astype(np.float32) if limit == "fp8" else keep_limit(np.rint(qvalues, out=qvalues), limit)


def keep_limit(qvalues: Array, limit: Limit) -> Array:
    """Clip whole numbers in place. A pair over the limit gives up its excess in equal parts."""
    most = largest_qvalue(limit)
    np.clip(qvalues, -most, most, out=qvalues)
    if limit == "pairs":
        first, second = qvalues[:, :-1:2], qvalues[:, 1::2]
        sums = first + second
        over = np.divmod(np.flatnonzero(np.abs(sums) > PAIR_SUM), max(sums.shape[1], 1))
        excess = sums[over] - np.sign(sums[over]) * PAIR_SUM
        first[over] -= np.trunc(excess / 2)
        second[over] -= excess - np.trunc(excess / 2)
    return qvalues


def search_scales(matrix: Array, scales: Array, limit: Limit, kernel: tuple[int, ...], factors: Array) -> Array:
    """For each row, the multiple of its scale that rounds with the least error."""
    trials = (scales * factors[:, None]).astype(np.float32).reshape(-1)
    tiled = np.tile(matrix, (len(factors), 1))
    qvalues = round_across_kernel(tiled, trials, limit, kernel) if kernel else round_nearest(tiled, trials, limit)
    error = (qvalues - tiled / trials[:, None]).reshape(len(tiled), int(np.prod(kernel)), -1)
    cost = np.einsum("rtc,rtc->r", np.einsum("st,rtc->rsc", tap_correlation(kernel), error), error)
    best: Array = trials.reshape(len(factors), -1)[
        np.argmin(cost.reshape(len(factors), -1) * factors[:, None] ** 2, 0), np.arange(len(matrix))
    ]
    return best


def tap_correlation(kernel: tuple[int, ...]) -> Array:
    positions = np.indices(kernel or (1,)).reshape(max(len(kernel), 1), -1).T
    correlation: Array = _NEIGHBOUR_CORRELATION ** np.linalg.norm(positions[:, None] - positions, axis=-1)
    return correlation.astype(np.float32)


def round_across_kernel(matrix: Array, scales: Array, limit: Limit, kernel: tuple[int, ...]) -> Array:
    """Round a convolution so that the errors within each kernel window cancel.

    Neighbouring positions see nearly the same value, so the next tap can make one's error good. No data is needed.
    """
    feedback = error_feedback(tap_correlation(kernel))
    exact = np.ascontiguousarray((matrix / scales[:, None]).reshape(len(matrix), len(feedback), -1).transpose(1, 0, 2))
    qvalues, most = np.empty_like(exact), largest_qvalue(limit)
    for tap in range(len(feedback)):
        owed = np.einsum("t,trc->rc", feedback[tap, :tap], exact[:tap])
        qvalues[tap] = as_fp8(exact[tap] + owed) if limit == "fp8" else np.clip(np.rint(exact[tap] + owed), -most, most)
        exact[tap] -= qvalues[tap]  # from here on, this tap's error
    return keep_limit(qvalues.transpose(1, 0, 2).reshape(matrix.shape), limit)


def error_feedback(covariance: Array) -> Array:
    """F, such that column k should be rounded after adding the sum of F[k, j] x error[j] over the columns j before it.

    This is the LDL form of GPTQ, which needs no inverse.
    """
    lower = np.linalg.cholesky(covariance[..., ::-1, ::-1])
    lower /= np.diagonal(lower, axis1=-2, axis2=-1)[..., None, :].copy()
    return np.ascontiguousarray(np.swapaxes(lower[..., ::-1, ::-1], -1, -2))
