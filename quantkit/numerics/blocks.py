"""Block-wise weights of 4 or 8 bits, for kernels that keep activations in float."""

import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.gptq import HessianFactor, sweep
from quantkit.numerics.qparams import SMALLEST_SCALE, BlockWeight

_SHRINK = {4: (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81), 8: (1.0,)}


def quantize_blocks(matrix: Array, bits: int, block_size: int, feedback: HessianFactor | None = None) -> BlockWeight:
    rows, size = matrix.shape
    blocks = np.pad(matrix, ((0, 0), (0, -size % block_size))).reshape(rows, -1, block_size)
    top = (1 << bits) - 1
    scales, zero_points = _fit_blocks(blocks, top, _SHRINK[bits])
    qvalues = np.clip(np.rint(blocks / scales[..., None]) + zero_points[..., None], 0, top)
    if feedback is not None:
        block_scales, block_zeros = scales.T.copy(), zero_points.T.copy()

        def snap(column: int, wanted: Array) -> Array:
            block, position = divmod(column, block_size)
            code = np.clip(np.rint(wanted[0] / block_scales[block]) + block_zeros[block], 0, top)
            qvalues[:, block, position] = code
            kept: Array = (code - block_zeros[block]) * block_scales[block]
            return kept

        sweep(matrix[None], feedback, snap)
    return BlockWeight(qvalues.astype(np.uint8), scales, zero_points.astype(np.uint8), bits)


def _fit_blocks(blocks: Array, top: int, shrink: tuple[float, ...]) -> tuple[Array, Array]:
    """Each block's scale and zero point of least squared error."""
    low, high = np.minimum(blocks.min(-1), 0), np.maximum(blocks.max(-1), 0)
    best_error = np.full(low.shape, np.inf, np.float32)
    best_scales, best_zeros = np.ones_like(low), np.zeros_like(low)
    for factor in shrink:
        scales = np.maximum((high - low) * np.float32(factor / top), np.float32(SMALLEST_SCALE))
        zeros = np.clip(np.rint(top / 2 - (high + low) / (2 * scales)), 0, top)
        exact = blocks / scales[..., None] + zeros[..., None]
        exact -= np.clip(np.rint(exact), 0, top)
        error = np.einsum("rbk,rbk->rb", exact, exact) * np.square(scales)
        better = error < best_error
        best_error[better], best_scales[better], best_zeros[better] = error[better], scales[better], zeros[better]
    return best_scales, best_zeros
