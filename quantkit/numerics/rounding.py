"""This module chooses scales and 8-bit values for a weight matrix, without data.

A row is an output channel, and the columns are in the order in which the kernel sums them.

Without VNNI, x86 adds two neighbouring uint8 x int8 products in 16 bits, and saturates. That cannot happen
while each aligned pair of integers sums to at most 128 in magnitude, which is what the limit "pairs" keeps.
"""

import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.formats import FP8_LARGEST, FP8_NAME
from quantkit.numerics.qparams import SMALLEST_SCALE, Limit, as_fp8

# 255 x 128 is the largest such product that fits in an int16.
PAIR_SUM = 128
# The largest quantized value of a row that keeps to that limit is about this.
PAIR_LIMITED_LEVELS = 100.0
# Feature maps are smooth, so neighbouring positions are assumed to have this correlation.
_NEIGHBOUR_CORRELATION = 0.8


def largest_qvalue(limit: Limit) -> int:
    """Return the largest magnitude that a quantized weight may have."""
    return {"7-bit": 63, "fp8": FP8_LARGEST}.get(limit, 127)


def qvalue_type(limit: Limit) -> np.dtype[np.generic]:
    return np.dtype(FP8_NAME if limit == "fp8" else np.int8)


def fit_scales(matrix: Array, limit: Limit) -> Array:
    """Return each row's smallest symmetric scale that clips no weight, and no pair's sum if that is limited."""
    scales = _absmax(matrix) / np.float32(largest_qvalue(limit))
    if limit == "pairs" and matrix.shape[-1] > 1:
        largest_pair_sum = _absmax(matrix[..., :-1:2] + matrix[..., 1::2])
        scales = np.maximum(scales, largest_pair_sum / np.float32(PAIR_SUM))
    floored: Array = np.maximum(scales, np.float32(SMALLEST_SCALE))
    return floored


def _absmax(matrix: Array) -> Array:
    """Return each row's largest magnitude, without the copy that `abs` would make."""
    peak: Array = np.maximum(matrix.max(-1), -matrix.min(-1))
    return peak


def round_nearest(matrix: Array, scales: Array, limit: Limit) -> Array:
    """Divide each row by its scale, and round to the nearest values that keep to the limit. They are still floats."""
    qvalues = matrix / scales[:, None]
    if limit == "fp8":
        return as_fp8(qvalues).astype(np.float32)
    np.rint(qvalues, out=qvalues)
    return _clip_to_limit(qvalues, limit)


def _clip_to_limit(qvalues: Array, limit: Limit) -> Array:
    """Clip rounded values in place. A pair whose sum is over the limit gives up its excess in equal parts."""
    largest = largest_qvalue(limit)
    np.clip(qvalues, -largest, largest, out=qvalues)
    if limit == "pairs":
        first = qvalues[:, :-1:2]
        second = qvalues[:, 1::2]
        sums = first + second
        # These are the row and column indices of the pairs that could saturate.
        too_large = np.divmod(np.flatnonzero(np.abs(sums) > PAIR_SUM), max(sums.shape[1], 1))
        excess = sums[too_large] - np.sign(sums[too_large]) * PAIR_SUM
        half = np.trunc(excess / 2)
        first[too_large] -= half
        second[too_large] -= excess - half
    return qvalues


def search_scales(matrix: Array, scales: Array, limit: Limit, kernel: tuple[int, ...], factors: Array) -> Array:
    """Try each row's scale times each of `factors`, and return the scales that give the least output error."""
    # The matrix is repeated for each factor, so that all candidates are rounded in one call.
    candidates = (scales * factors[:, None]).astype(np.float32).reshape(-1)
    tiled = np.tile(matrix, (len(factors), 1))
    if kernel:
        qvalues = round_across_kernel(tiled, candidates, limit, kernel)
    else:
        qvalues = round_nearest(tiled, candidates, limit)
    taps = int(np.prod(kernel))
    error = (qvalues - tiled / candidates[:, None]).reshape(len(tiled), taps, -1)
    # The output error is e' H e, where the taps' assumed correlation takes the place of the Hessian H.
    cost_in_steps = np.einsum("rtc,rtc->r", np.einsum("st,rtc->rsc", tap_correlation(kernel), error), error)
    cost = cost_in_steps.reshape(len(factors), -1) * factors[:, None] ** 2
    best_factor = np.argmin(cost, 0)
    best: Array = candidates.reshape(len(factors), -1)[best_factor, np.arange(len(matrix))]
    return best


def tap_correlation(kernel: tuple[int, ...]) -> Array:
    """Return the assumed correlation between the inputs of each two taps, which are a kernel's spatial positions.

    It falls exponentially with their distance. A matrix product has an empty kernel shape, and one tap.
    """
    positions = np.indices(kernel or (1,)).reshape(max(len(kernel), 1), -1).T
    distances = np.linalg.norm(positions[:, None] - positions, axis=-1)
    correlation: Array = _NEIGHBOUR_CORRELATION**distances
    return correlation.astype(np.float32)


def round_across_kernel(matrix: Array, scales: Array, limit: Limit, kernel: tuple[int, ...]) -> Array:
    """Round a convolution's weights so that the errors within each kernel window cancel.

    Neighbouring positions see nearly the same value, so the next tap can compensate for one's error.
    This is GPTQ over the taps, with their assumed correlation as the Hessian, so it needs no data.
    """
    feedback = error_feedback(tap_correlation(kernel))
    taps = len(feedback)
    largest = largest_qvalue(limit)
    # This is [taps, rows, channels]. A tap holds its weights until it is rounded, and its error from then on.
    errors = np.ascontiguousarray((matrix / scales[:, None]).reshape(len(matrix), taps, -1).transpose(1, 0, 2))
    qvalues = np.empty_like(errors)
    for tap in range(taps):
        compensation = np.einsum("t,trc->rc", feedback[tap, :tap], errors[:tap])
        if limit == "fp8":
            qvalues[tap] = as_fp8(errors[tap] + compensation)
        else:
            qvalues[tap] = np.clip(np.rint(errors[tap] + compensation), -largest, largest)
        errors[tap] -= qvalues[tap]
    return _clip_to_limit(qvalues.transpose(1, 0, 2).reshape(matrix.shape), limit)


def error_feedback(hessian: Array) -> Array:
    """Return the unit lower triangular F of H = F' D F, where D is diagonal.

    Column k should be rounded after adding the sum of F[k, j] x error[j] over the columns j before it.
    This is the LDL form of GPTQ, which needs no inverse of the Hessian.
    """
    # Cholesky gives L L'. Reversing both axes before and after it gives U U', and F is U' with a unit diagonal.
    lower = np.linalg.cholesky(hessian[..., ::-1, ::-1])
    lower /= np.diagonal(lower, axis1=-2, axis2=-1)[..., None, :].copy()
    return np.ascontiguousarray(np.swapaxes(lower[..., ::-1, ::-1], -1, -2))
