"""This module quantizes weights to 4 or 8 bits in blocks, for kernels that keep activations in float."""

import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.formats import TensorFormat
from quantkit.numerics.gptq import HessianFactor, sweep
from quantkit.numerics.qparams import SMALLEST_SCALE, BlockWeight

# These shares of a block's range are tried. With 4 bits, clipping the extremes can cost less than the finer step
# gains. With 8 bits, the step is fine enough as it is.
_CLIP_RATIOS = {4: (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81), 8: (1.0,)}


def quantize_blocks(matrix: Array, form: TensorFormat, hessian: HessianFactor | None = None) -> BlockWeight:
    """Quantize with a scale and a zero point for each block of a row.

    In a symmetric format, every zero point is the middle of the range, so that the integers can be stored signed.
    The weights are rounded by GPTQ if a Hessian is given, and to nearest otherwise. The last block is zero-padded.
    """
    bits = form.type.bits
    block_size = form.block_size
    rows, columns = matrix.shape
    blocks = np.pad(matrix, ((0, 0), (0, -columns % block_size))).reshape(rows, -1, block_size)
    qmax = (1 << bits) - 1
    if form.signed_scales:
        signs = np.where(blocks.max(-1) > -blocks.min(-1), np.float32(-1), np.float32(1))
        scales, zero_points = _search_qparams(blocks * signs[..., None], qmax, _CLIP_RATIOS[bits], form.symmetric)
        scales *= signs
    else:
        scales, zero_points = _search_qparams(blocks, qmax, _CLIP_RATIOS[bits], form.symmetric)
    qvalues = np.clip(np.rint(blocks / scales[..., None]) + zero_points[..., None], 0, qmax)
    if hessian is not None:
        # GPTQ reads one block's parameters for all rows at a time, so these copies keep them contiguous.
        block_scales = scales.T.copy()
        block_zero_points = zero_points.T.copy()

        def quantize_column(column: int, values: Array) -> Array:
            block, position = divmod(column, block_size)
            scale = block_scales[block]
            zero_point = block_zero_points[block]
            rounded = np.clip(np.rint(values[0] / scale) + zero_point, 0, qmax)
            qvalues[:, block, position] = rounded
            dequantized: Array = (rounded - zero_point) * scale
            return dequantized

        sweep(matrix[None], hessian, quantize_column)
    return BlockWeight(qvalues.astype(np.uint8), scales, zero_points.astype(np.uint8), bits)


def _search_qparams(blocks: Array, qmax: int, clip_ratios: tuple[float, ...], symmetric: bool) -> tuple[Array, Array]:
    """Return each block's scale and zero point, at the clip ratio that gives it the least squared error."""
    low = np.minimum(blocks.min(-1), 0)
    high = np.maximum(blocks.max(-1), 0)
    if symmetric:
        # The range is widened until zero lies at its middle integer, which has one step more below it than above.
        middle = (qmax + 1) // 2
        step = np.maximum(-low / middle, high / (qmax - middle))
        low = -step * middle
        high = step * (qmax - middle)
    best_error = np.full(low.shape, np.inf, np.float32)
    best_scales = np.ones_like(low)
    best_zero_points = np.zeros_like(low)
    for ratio in clip_ratios:
        scales = np.maximum((high - low) * np.float32(ratio / qmax), np.float32(SMALLEST_SCALE))
        # The zero point centres the clipped range on the block's own, so that both ends lose alike.
        zero_points = np.clip(np.rint(qmax / 2 - (high + low) / (2 * scales)), 0, qmax)
        if symmetric:
            zero_points[:] = middle
        error_in_steps = blocks / scales[..., None] + zero_points[..., None]
        error_in_steps -= np.clip(np.rint(error_in_steps), 0, qmax)
        error = np.einsum("rbk,rbk->rb", error_in_steps, error_in_steps) * np.square(scales)
        is_better = error < best_error
        best_error[is_better] = error[is_better]
        best_scales[is_better] = scales[is_better]
        best_zero_points[is_better] = zero_points[is_better]
    return best_scales, best_zero_points
