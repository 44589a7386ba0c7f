"""GPTQ's arithmetic: each column's rounding error is made good by the columns that are still free.

Arrays carry a leading axis of convolution groups: weights are [groups, rows, K] and covariances [groups, K, K].
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.qparams import Limit, as_fp8
from quantkit.numerics.rounding import PAIR_SUM, error_feedback, largest_qvalue, tap_correlation

# Errors pass on a column at a time within a block, and in one matrix product between blocks.
_BLOCK = 32
# The rows of a covariance that are factored at a time.
_BAND = 128
# The parts of a regression that are trusted or not as one.
_REGRESSION_BLOCK = 64
# How much of the halves' disagreement counts against a part of a regression.
_CAUTION = 1.5
# The weight of what is assumed without data: at the least, and for each column that a sample has to account for.
_LEAST_PRIOR = 0.005
_PRIOR_PER_COLUMN = 0.5


@dataclass(frozen=True)
class HessianFactor:
    """A covariance in factored form: its columns by falling variance, and how errors pass along them."""

    order: Array
    matrix: Array
    # Each column's variance given the later ones: what an error in it costs once they have made up for it.
    residual: Array


def factor(covariance: Array, samples: int, kernel: tuple[int, ...] = ()) -> HessianFactor:
    """Factor a covariance, which is overwritten. Where samples are few it leans on what is assumed without data."""
    groups, size, _ = covariance.shape
    taps, diagonal = tap_correlation(kernel), np.arange(size)
    spread = np.maximum(covariance[:, diagonal, diagonal], 0).reshape(groups, len(taps), -1).mean(1)
    # A channel that was quiet in the samples may not stay so, and must not become the place where errors are put.
    typical = np.minimum(spread, np.percentile(spread, 90, axis=1, keepdims=True)).mean(1, keepdims=True)
    prior = (_LEAST_PRIOR + _PRIOR_PER_COLUMN * size / samples) * np.maximum(spread, typical)
    channels = np.arange(spread.shape[1])
    by_tap = covariance.reshape(groups, len(taps), len(channels), len(taps), len(channels))
    by_tap[:, :, channels, :, channels] += prior.T[:, :, None, None] * taps
    covariance[:, diagonal, diagonal] += 1e-4 * spread.mean(1, keepdims=True) + 1e-30
    order = np.argsort(-covariance[:, diagonal, diagonal].sum(0), kind="stable")
    matrix = covariance.take(order, 1).take(order, 2).astype(np.float64)
    residual = _decompose(matrix)
    return HessianFactor(order, matrix.astype(np.float32), residual.astype(np.float32))


def _decompose(matrix: Array) -> Array:
    """Overwrite a covariance F' D F with its `error_feedback` F, and return D.

    A band of rows at a time, from the bottom up, so that nearly all the work is in matrix products.
    """
    residual = np.empty(matrix.shape[:2])
    for stop in range(matrix.shape[1], 0, -_BAND):
        band = slice(max(stop - _BAND, 0), stop)
        later = matrix[:, stop:, band] * residual[:, stop:, None]
        rest = matrix[:, band, :stop] - later.swapaxes(1, 2) @ matrix[:, stop:, :stop]
        corner = error_feedback(rest[:, :, band])
        rest = np.linalg.inv(corner).swapaxes(1, 2) @ rest
        residual[:, band] = np.diagonal(rest[:, :, band], axis1=1, axis2=2)
        matrix[:, band, :stop] = rest / residual[:, band, None]
        matrix[:, band, band], matrix[:, band, stop:] = corner, 0
    return residual


def regress(feedback: HessianFactor, halves: Array) -> Array:
    """Regression weights [groups, K, rows], from the cross-covariances [2, groups, K, rows] of two halves of the data.

    With about as many samples as columns, a plain fit adds more noise than it removes. So each part of the
    whitened solution is kept only as far as the two halves agree on it.
    """
    lower, size, rows = feedback.matrix, halves.shape[2], halves.shape[3]
    x = np.concatenate(halves[:, :, feedback.order], axis=-1).astype(np.float32)
    blocks = [slice(start, min(start + _REGRESSION_BLOCK, size)) for start in range(0, size, _REGRESSION_BLOCK)]
    inverses = [np.linalg.inv(lower[:, block, block]) for block in blocks]
    for block, inverse in zip(blocks[::-1], inverses[::-1], strict=True):
        later = lower[:, block.stop :, block].swapaxes(1, 2) @ x[:, block.stop :]
        x[:, block] = inverse.swapaxes(1, 2) @ (x[:, block] - later)
    x, discord = x[..., :rows] + x[..., rows:], x[..., :rows] - x[..., rows:]
    for block, inverse in zip(blocks, inverses, strict=True):
        residual = feedback.residual[:, block, None]
        total, noise = (
            (np.square(each[:, block], dtype=np.float64) / residual).sum((1, 2), keepdims=True) for each in (x, discord)
        )
        trust = np.clip(1 - _CAUTION * noise / (total + 1e-200), 0, 1).astype(np.float32)
        x[:, block] = inverse @ (trust * x[:, block] / residual - lower[:, block, : block.start] @ x[:, : block.start])
    solution: Array = x[:, np.argsort(feedback.order)]
    return solution


def sweep(weights: Array, feedback: HessianFactor, snap: Callable[[int, Array], Array]) -> Array:
    """Visit the columns in order; `snap(column, wanted)` returns what is kept. The result is each row's final error."""
    errors = np.ascontiguousarray(weights.swapaxes(1, 2)[:, feedback.order], np.float32)
    cost = np.zeros(weights.shape[:2], np.float32)
    for start in range(0, len(feedback.order), _BLOCK):
        stop = min(start + _BLOCK, len(feedback.order))
        wanted = errors[:, start:stop] + feedback.matrix[:, start:stop, :start] @ errors[:, :start]
        for step in range(start, stop):
            value = wanted[:, step - start]
            value += (feedback.matrix[:, step : step + 1, start:step] @ errors[:, start:step])[:, 0]
            kept = snap(int(feedback.order[step]), value)
            errors[:, step] -= kept
            value -= kept
        cost += np.einsum("gkr,gk->gr", np.square(wanted), feedback.residual[:, start:stop])
    return cost


def gptq_round(weights: Array, scales: Array, limit: Limit, feedback: HessianFactor) -> tuple[Array, Array]:
    """Integers within the limit, and each row's expected squared output error."""
    size, most = weights.shape[-1], largest_qvalue(limit)
    qvalues = np.zeros((size + 1, *weights.shape[:2]), np.float32)

    def snap(column: int, wanted: Array) -> Array:
        code = np.rint(wanted, out=qvalues[column])
        if limit == "fp8":
            code[:] = as_fp8(wanted)
        elif limit == "pairs":
            partner = qvalues[column ^ 1]  # zero until it has been rounded
            np.minimum(code, PAIR_SUM - partner, out=code)
            np.maximum(code, -PAIR_SUM - partner, out=code)
        np.minimum(code, most, out=code)
        np.maximum(code, -most, out=code)
        kept: Array = qvalues[column]
        return kept

    cost = sweep(weights / scales[..., None], feedback, snap)
    return qvalues[:size].transpose(1, 2, 0), cost * np.square(scales.astype(np.float64))
