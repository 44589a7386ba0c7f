"""GPTQ rounds a column at a time, and the columns that are not yet rounded compensate for each one's error.

Arrays have a leading axis of convolution groups. Weights are [groups, rows, K], with a row for each output channel.
Hessians, which are the second moments of a layer's input, are [groups, K, K].
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.qparams import Limit, as_fp8
from quantkit.numerics.rounding import PAIR_SUM, error_feedback, largest_qvalue, tap_correlation

# Errors pass on a column at a time within a block, and in one matrix product between blocks.
_BLOCK = 16
# The errors of all earlier columns reach this many columns at once, since a product with few rows is slow.
_PANEL = 128
# This many rows of a Hessian are factored at a time, so that most of the work is in matrix products.
_BAND = 64
# This many columns of a regression share a shrinkage factor, since one column gives too noisy an estimate of it.
_REGRESSION_BLOCK = 64
# The estimate of a regression's noise is itself noisy, so it is overweighted. A block of pure noise then shrinks to 0.
_NOISE_PENALTY = 1.5
# Hessian damping is a share of the diagonal. It grows when there are few samples for each column.
_MIN_DAMPING = 0.005
_DAMPING_PER_COLUMN = 0.5
# This share of the mean diagonal keeps the Hessian positive definite despite float32's rounding.
_RIDGE = 1e-4


@dataclass(frozen=True)
class HessianFactor:
    """A damped Hessian H, with its columns reordered, is held as the factors of H = F' D F."""

    # The columns are rounded in this order, which is that of falling diagonal (GPTQ's "act-order").
    order: Array
    # F is unit lower triangular. F[k, j] is how much of column j's error is added to column k before it is rounded.
    matrix: Array
    # D is each column's variance given the later ones, and so the cost of an error that they have compensated.
    residual: Array


def factor(hessian: Array, samples: int, kernel: tuple[int, ...] = ()) -> HessianFactor:
    """Damp a Hessian in place, sort its columns by falling diagonal, and factor it.

    `samples` is how many input vectors it was estimated from. `kernel` is the kernel shape of a convolution.
    """
    _damp(hessian, samples, kernel)
    diagonal = np.arange(hessian.shape[1])
    order = np.argsort(-hessian[:, diagonal, diagonal].sum(0), kind="stable")
    # The taps of a kernel are damped as if correlated, which leaves too small an eigenvalue for float32.
    matrix = hessian.take(order, 1).take(order, 2).astype(np.float64 if kernel else np.float32, copy=False)
    residual = _decompose(matrix)
    return HessianFactor(order, matrix.astype(np.float32, copy=False), residual.astype(np.float32))


def _damp(hessian: Array, samples: int, kernel: tuple[int, ...]) -> None:
    """Add damping in place, the more the fewer samples there are for each column.

    Plain GPTQ adds a multiple of the identity. Here each channel is damped in proportion to its own power, and the
    taps of a convolution's kernel are assumed to be correlated, as neighbouring pixels are.
    """
    groups, columns, _ = hessian.shape
    correlation = tap_correlation(kernel)
    taps = len(correlation)
    diagonal = np.arange(columns)
    channel_power = np.maximum(hessian[:, diagonal, diagonal], 0).reshape(groups, taps, -1).mean(1)
    # A channel that was quiet in the samples may not stay so, and must not become the place where errors are put.
    # So each is damped at least as a typical one is. The loudest tenth are capped, or outliers would set that level.
    power_cap = np.percentile(channel_power, 90, axis=1, keepdims=True)
    typical_power = np.minimum(channel_power, power_cap).mean(1, keepdims=True)
    damping_share = _MIN_DAMPING + _DAMPING_PER_COLUMN * columns / samples
    damping = damping_share * np.maximum(channel_power, typical_power)

    channels = np.arange(channel_power.shape[1])
    by_tap = hessian.reshape(groups, taps, len(channels), taps, len(channels))
    # This index selects each channel's block of taps, as [channels, groups, taps, taps].
    by_tap[:, :, channels, :, channels] += damping.T[:, :, None, None] * correlation
    hessian[:, diagonal, diagonal] += _RIDGE * channel_power.mean(1, keepdims=True) + 1e-30


def _decompose(matrix: Array) -> Array:
    """Factor a Hessian as F' D F. Overwrite it with the unit lower triangular F, and return the diagonal of D.

    This is a blocked LDL decomposition. It takes a band of rows at a time, from the bottom up, so that nearly all
    the work is in matrix products. Those have the type of `matrix`, but each band is solved in float64.
    """
    residual = np.empty(matrix.shape[:2], matrix.dtype)
    for stop in range(matrix.shape[1], 0, -_BAND):
        band = slice(max(stop - _BAND, 0), stop)
        # Removing what the finished rows below account for leaves the band's rows of the Schur complement.
        finished = matrix[:, stop:, band] * residual[:, stop:, None]
        band_rows = matrix[:, band, :stop] - finished.swapaxes(1, 2) @ matrix[:, stop:, :stop]
        band_rows = band_rows.astype(np.float64, copy=False)
        diagonal_block = error_feedback(band_rows[:, :, band])
        # Solving with the diagonal block of F turns them into the band's rows of D F.
        band_rows = np.linalg.inv(diagonal_block).swapaxes(1, 2) @ band_rows
        residual[:, band] = np.diagonal(band_rows[:, :, band], axis1=1, axis2=2)
        matrix[:, band, :stop] = band_rows / residual[:, band, None]
        matrix[:, band, band] = diagonal_block
        matrix[:, band, stop:] = 0
    return residual


def regress(hessian: HessianFactor, halves: Array) -> Array:
    """Solve the least-squares problem H W = C with shrinkage, and return W as [groups, K, rows].

    `halves` is [2, groups, K, rows]. It holds what each half of the data adds to C, the cross-covariance of the inputs
    and the targets. With about as many samples as columns, a plain fit adds more noise than it removes. So each block
    of the whitened solution is kept only as far as the two halves agree on it.
    """
    lower = hessian.matrix
    columns, rows = halves.shape[2:]
    blocks = [slice(start, min(start + _REGRESSION_BLOCK, columns)) for start in range(0, columns, _REGRESSION_BLOCK)]
    inverses = [np.linalg.inv(lower[:, block, block]) for block in blocks]

    # Back substitution solves F' Y = C in place, for the two halves side by side.
    solution = np.concatenate(halves[:, :, hessian.order], axis=-1).astype(np.float32)
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        from_later = lower[:, block.stop :, block].swapaxes(1, 2) @ solution[:, block.stop :]
        solution[:, block] = inverse.swapaxes(1, 2) @ (solution[:, block] - from_later)
    # The halves' difference holds only noise, and as much of it as their sum does.
    disagreement = solution[..., :rows] - solution[..., rows:]
    solution = solution[..., :rows] + solution[..., rows:]

    # Forward substitution solves D F W = Y in place, with each block of Y shrunk by its share of noise.
    for block, inverse in zip(blocks, inverses, strict=True):
        variance = hessian.residual[:, block, None]
        total_energy = _whitened_energy(solution[:, block], variance)
        noise_energy = _whitened_energy(disagreement[:, block], variance)
        shrinkage = np.clip(1 - _NOISE_PENALTY * noise_energy / (total_energy + 1e-200), 0, 1).astype(np.float32)
        from_earlier = lower[:, block, : block.start] @ solution[:, : block.start]
        solution[:, block] = inverse @ (shrinkage * solution[:, block] / variance - from_earlier)
    in_original_order: Array = solution[:, np.argsort(hessian.order)]
    return in_original_order


def _whitened_energy(values: Array, variance: Array) -> Array:
    """Return each group's sum of squares, with each column's square divided by that column's variance."""
    energy: Array = (np.square(values, dtype=np.float64) / variance).sum((1, 2), keepdims=True)
    return energy


def sweep(weights: Array, hessian: HessianFactor, quantize_column: Callable[[int, Array], Array]) -> Array:
    """Run GPTQ's loop over the columns, and return each row's expected squared output error.

    `quantize_column(column, values)` gets a column's [groups, rows] values, adjusted for the errors of the columns
    before it. It stores their quantized form itself, and returns that in the units of `weights`.
    """
    columns = len(hessian.order)
    # This is [groups, K, rows]. A column holds its weights until it is quantized, and its error from then on.
    errors = np.ascontiguousarray(weights.swapaxes(1, 2)[:, hessian.order], np.float32)
    output_error = np.zeros(weights.shape[:2], np.float32)
    for start in range(0, columns, _BLOCK):
        stop = min(start + _BLOCK, columns)
        panel_start = start - start % _PANEL
        if start == panel_start:
            panel_columns = slice(panel_start, panel_start + _PANEL)
            panel = hessian.matrix[:, panel_columns, :panel_start] @ errors[:, :panel_start]
            panel += errors[:, panel_columns]
        adjusted = panel[:, start - panel_start : stop - panel_start]
        adjusted += hessian.matrix[:, start:stop, panel_start:start] @ errors[:, panel_start:start]
        for step in range(start, stop):
            values = adjusted[:, step - start]
            values += (hessian.matrix[:, step : step + 1, start:step] @ errors[:, start:step])[:, 0]
            quantized = quantize_column(int(hessian.order[step]), values)
            errors[:, step] -= quantized
            values -= quantized
        # Each `values` was a view, so `adjusted` is left holding the errors that no later column can compensate.
        output_error += np.einsum("gkr,gk->gr", np.square(adjusted), hessian.residual[:, start:stop])
    return output_error


def gptq_round(weights: Array, scales: Array, limit: Limit, hessian: HessianFactor) -> tuple[Array, Array]:
    """Quantize with GPTQ, symmetrically and with the given scale for each row.

    Return the quantized values, which keep to `limit`, and each row's expected squared output error.
    """
    columns = weights.shape[-1]
    largest = largest_qvalue(limit)
    # The extra column stays zero. It completes the last pair where the number of columns is odd.
    qvalues = np.zeros((columns + 1, *weights.shape[:2]), np.float32)

    def quantize_column(column: int, values: Array) -> Array:
        rounded: Array = np.rint(values, out=qvalues[column])
        if limit == "fp8":
            rounded[:] = as_fp8(values)
        elif limit == "pairs":
            # The other column of the pair is zero until it is rounded, so the second of the two keeps the limit.
            partner = qvalues[column ^ 1]
            np.minimum(rounded, PAIR_SUM - partner, out=rounded)
            np.maximum(rounded, -PAIR_SUM - partner, out=rounded)
        np.minimum(rounded, largest, out=rounded)
        np.maximum(rounded, -largest, out=rounded)
        return rounded

    error_in_steps = sweep(weights / scales[..., None], hessian, quantize_column)
    output_error = error_in_steps * np.square(scales.astype(np.float64))
    return qvalues[:columns].transpose(1, 2, 0), output_error
