"""A shift and a gain for each feature, which bring features in different units to one size.

A feature of large numbers has small weights. One scale for the tensor then rounds the small features to nothing,
and one scale for a row of weights does the same to the weights of the large ones.
"""

from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.rounding import PAIR_LIMITED_LEVELS

# Features of one unit have an imbalance of 1 to 2. This one costs 12 dB of the 42 that 8 bits give.
_TOLERATED_IMBALANCE = 4.0
# Rounding noise as a share of the signal's power: 33 dB. Pixels and standardised features have far less.
_TOLERATED_NOISE = 5e-4
# Two more nodes must divide the noise by this.
_LEAST_IMPROVEMENT = 3.0
# Few samples show less than a feature's range, so it reaches this many standard deviations, and this far past its ends.
_DEVIATIONS = 4.0
_MARGIN = 1.15
# A skewed feature, such as an income, has a long tail, of which the samples show only the start.
_TAIL_MARGIN = 3.0
# The features' means are read from a bias only if they explain all but this share of it.
_UNEXPLAINED_BIAS = 0.2
# A narrow layer can show the means of only a few features. Choosing those fits more by chance, so less may be left.
_MOST_FAR_FEATURES = 16
_UNEXPLAINED_BY_FEW = 0.1
# The means are fitted by least squares, whose time grows with the square of this.
_MOST_CENTRED_FEATURES = 512
# The least squares fit leaves out directions that the weights see this much more weakly than the strongest.
_WEAKEST_DIRECTION = 1e-2
# A table of normal values has peaks of 2 to 4 standard deviations. This ratio leaves a column 33 dB.
_TOLERATED_PEAK_RATIO = 10.0


@dataclass(frozen=True)
class Standardisation:
    """Each feature becomes (feature + shift) * gain."""

    gains: Array
    shift: Array


@dataclass(frozen=True)
class FeatureStats:
    low: Array
    high: Array
    mean: Array
    variance: Array

    def widened(self) -> "FeatureStats":
        """Return the ranges to expect on samples that were not seen. A feature that was never negative stays so."""
        reach = _DEVIATIONS * np.sqrt(self.variance)
        below = self.mean - self.low
        above = self.high - self.mean
        skew = np.divide(above, below, out=np.ones_like(above), where=(above > 0) & (below > 0))
        low = self.mean - np.maximum(np.clip(1 / skew, _MARGIN, _TAIL_MARGIN) * below, reach)
        high = self.mean + np.maximum(np.clip(skew, _MARGIN, _TAIL_MARGIN) * above, reach)
        return FeatureStats(np.where(self.low >= 0, np.maximum(low, 0), low), high, self.mean, self.variance)


def imbalance(sizes: Array) -> float:
    """Return how many times the rounding error grows, if the features are as unlike as these sizes of their weights."""
    alive = sizes[sizes > 0].astype(np.float64)
    if not alive.size:
        return 1.0
    return float(np.sqrt(np.mean(np.square(alive.max() / alive))))


def are_alike_in_most_rows(weights: Array) -> bool:
    """Return whether features look alike once each row counts the same. The axes are groups, rows, taps and features.

    Each row has a scale of its own, so a few huge ones, as a folded batch norm leaves, say nothing about units.
    """
    energy = np.einsum("grtf,grtf->grf", weights, weights, dtype=np.float64)
    shares = energy / np.maximum(energy.sum(2, keepdims=True), np.finfo(np.float64).tiny)
    return imbalance(np.sqrt(shares.sum(1)).reshape(-1)) <= _TOLERATED_IMBALANCE


def standardise_by_weights(
    sizes: Array, means: Array | None, tolerated: float = _TOLERATED_IMBALANCE
) -> Standardisation | None:
    """Guess the units from the norm of each feature's weights, or return None if they look alike and are centred."""
    alive = sizes > 0
    if not alive.any() or (means is None and imbalance(sizes) <= tolerated):
        return None
    relative = sizes / np.median(sizes[alive])
    # A feature that no weight reads may hold anything, so it is kept out of the tensor's range.
    gains = np.where(alive, relative, relative[alive].min() * np.finfo(np.float32).eps)
    return Standardisation(gains, np.zeros(len(sizes)) if means is None else -means)


def means_from_bias(matrix: Array, bias: Array) -> Array | None:
    """Recover the features' means, where a standardisation was folded into the layer.

    Folding subtracts weights @ means from the bias. Where the outputs outnumber the features whose means count, no
    other bias has that form.
    """
    outputs, features = matrix.shape
    if features > _MOST_CENTRED_FEATURES or not bias.any():
        return None
    sizes = np.linalg.norm(matrix.astype(np.float64), axis=0)
    sizes[sizes == 0] = 1
    even = matrix / sizes
    if outputs >= 1.25 * features + 4:
        shift: Array = np.linalg.lstsq(even, bias, rcond=_WEAKEST_DIRECTION)[0]
        tolerated = _UNEXPLAINED_BIAS * np.sqrt(1 - features / outputs)
    else:
        shift = _matching_pursuit(even, bias, min(outputs // 4, _MOST_FAR_FEATURES))
        tolerated = _UNEXPLAINED_BY_FEW
    means: Array = -shift / sizes
    return means if np.linalg.norm(bias - even @ shift) < tolerated * np.linalg.norm(bias) else None


def _matching_pursuit(columns: Array, target: Array, count: int) -> Array:
    """Fit the target with this many of the unit columns, each chosen for what the earlier ones leave unexplained."""
    coefficients = np.zeros(columns.shape[1])
    chosen: list[int] = []
    for _ in range(min(count, columns.shape[1])):
        match = np.abs((target - columns @ coefficients) @ columns)
        match[chosen] = -1
        chosen.append(int(match.argmax()))
        coefficients[chosen] = np.linalg.lstsq(columns[:, chosen], target, rcond=_WEAKEST_DIRECTION)[0]
    return coefficients


def far_means(rows: Array, sizes: Array) -> Array | None:
    """Return the means of the rows' features, or None if they would take up little of the tensor's range."""
    means: Array = rows.mean(0, dtype=np.float64)
    spread = np.sqrt(np.mean(np.square(sizes) * rows.var(0, dtype=np.float64)))
    return means if np.abs(means * sizes).max() > _DEVIATIONS * spread else None


def standardise_by_statistics(seen: FeatureStats, sizes: Array, may_shift: bool, levels: int) -> Standardisation | None:
    """Choose from measured features, or return None if they share a scale well enough as they are."""
    unchanged = Standardisation(np.ones(len(sizes)), np.zeros(len(sizes)))
    noise_before = _noise(seen, sizes, unchanged, levels)
    if noise_before <= _TOLERATED_NOISE:
        return None
    expected = seen.widened()
    shift = -(expected.low + expected.high) / 2 if may_shift else np.zeros(len(sizes))
    reach = np.maximum(expected.high + shift, -(expected.low + shift))
    # A feature's reach times the size of its weights is what it can add to an output.
    largest_effect = float((reach * sizes).max())
    if not largest_effect > 0:
        return None
    # A feature that never moved is expected to matter as much as any other, once it does.
    reach = np.where(reach > 0, reach, largest_effect / np.where(sizes > 0, sizes, largest_effect))
    even_ranges = 1 / reach
    even_weights = np.where(sizes > 0, sizes / largest_effect, even_ranges)
    # SmoothQuant's migration strength, from even weights to even ranges.
    candidates = [
        Standardisation(even_ranges**strength * even_weights ** (1 - strength), shift) for strength in (0, 0.5, 1)
    ]
    best = min(candidates, key=lambda each: _noise(expected, sizes, each, levels))
    return best if _LEAST_IMPROVEMENT * _noise(expected, sizes, best, levels) < noise_before else None


def _noise(features: FeatureStats, sizes: Array, change: Standardisation, levels: int) -> float:
    """Estimate the noise of rounding the features and their weights, as a share of the outputs' variance."""
    low = (features.low + change.shift) * change.gains
    high = (features.high + change.shift) * change.gains
    weight_sizes = sizes / change.gains
    activation_step = (max(high.max(), 0) - min(low.min(), 0)) / levels
    activation_noise = activation_step**2 / 12 * np.square(weight_sizes).sum()
    # A row's largest weight is about twice the root mean square of its largest feature's.
    weight_step = 2 * weight_sizes.max() / PAIR_LIMITED_LEVELS
    weight_noise = weight_step**2 / 12 * (features.variance * change.gains**2).sum()
    signal = np.square(sizes) @ features.variance
    return float((activation_noise + weight_noise) / signal) if signal > 0 else 0.0


def standardise_columns(table: Array) -> Standardisation | None:
    """Bring each column of a table to -1..1, or return None if a scale for each row serves them all."""
    low = table.min(0).astype(np.float64)
    high = table.max(0).astype(np.float64)
    # A column that never changes has only its value to lose.
    signal = np.where(high > low, table.std(0, dtype=np.float64), np.abs(high))
    if not signal.any():
        return None
    row_peaks = np.maximum(table.max(1), -table.min(1))
    peak_power = np.square(row_peaks, dtype=np.float64).mean()
    if np.sqrt(np.mean(peak_power / np.square(signal[signal > 0]))) <= _TOLERATED_PEAK_RATIO:
        return None
    centres = np.median(table, axis=0).astype(np.float64)
    reach = np.maximum(high - centres, centres - low)
    return Standardisation(1 / np.where(reach > 0, reach, 1), -centres)
