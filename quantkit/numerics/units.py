"""This module chooses a shift and a gain for each feature, which bring features in different units to one size.

A feature of large numbers has small weights. One scale for the tensor then rounds the small features to nothing,
and one scale for a row of weights does the same to the weights of the large ones.
Throughout, `weight_norms` holds the norm of the weights that read each feature.
"""

from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.rounding import PAIR_LIMITED_LEVELS

# Features of one unit have an imbalance of 1 to 2. This one costs 12 dB of the 42 that 8 bits give.
_TOLERATED_IMBALANCE = 4.0
# This share of rounding noise is an SQNR of 33 dB. Pixels and standardised features have far less.
_TOLERATED_NOISE = 5e-4
# Standardising adds two nodes to the graph, which is worth it only if it divides the noise by this.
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
    """Each array holds one statistic for each feature, over the calibration samples."""

    low: Array
    high: Array
    mean: Array
    variance: Array

    def widened(self) -> "FeatureStats":
        """Return the ranges to expect on samples that were not seen. A feature that was never negative stays so."""
        reach = _DEVIATIONS * np.sqrt(self.variance)
        below = self.mean - self.low
        above = self.high - self.mean
        # The longer tail gets the larger margin.
        skew = np.divide(above, below, out=np.ones_like(above), where=(above > 0) & (below > 0))
        low = self.mean - np.maximum(np.clip(1 / skew, _MARGIN, _TAIL_MARGIN) * below, reach)
        high = self.mean + np.maximum(np.clip(skew, _MARGIN, _TAIL_MARGIN) * above, reach)
        low = np.where(self.low >= 0, np.maximum(low, 0), low)
        return FeatureStats(low, high, self.mean, self.variance)


def imbalance(weight_norms: Array) -> float:
    """Return by what factor one shared scale raises the features' relative rounding error.

    This is the root mean square of the largest norm over each norm, so it is 1 where all are equal. A large
    factor shows that a layer's input features have different units, and need standardising.
    """
    norms = weight_norms[weight_norms > 0].astype(np.float64)
    if not norms.size:
        return 1.0
    return float(np.sqrt(np.mean(np.square(norms.max() / norms))))


def are_alike_in_most_rows(weights: Array) -> bool:
    """Return whether features look alike once each row counts the same. The axes are groups, rows, taps and features.

    Each row has a scale of its own, so a few huge ones, as a folded batch norm leaves, say nothing about units.
    """
    energy = np.einsum("grtf,grtf->grf", weights, weights, dtype=np.float64)
    shares = energy / np.maximum(energy.sum(2, keepdims=True), np.finfo(np.float64).tiny)
    return imbalance(np.sqrt(shares.sum(1)).reshape(-1)) <= _TOLERATED_IMBALANCE


def standardise_by_weights(
    weight_norms: Array, means: Array | None, tolerated: float = _TOLERATED_IMBALANCE
) -> Standardisation | None:
    """Choose gains without data, taking a feature with small weights to have large values.

    The gains make all weight norms equal. Return None if the imbalance is tolerable and there are no means to remove.
    """
    is_read = weight_norms > 0
    if not is_read.any() or (means is None and imbalance(weight_norms) <= tolerated):
        return None
    relative = weight_norms / np.median(weight_norms[is_read])
    # A feature that no weight reads may hold anything, so it is kept out of the tensor's range.
    gains = np.where(is_read, relative, relative[is_read].min() * np.finfo(np.float32).eps)
    shift = np.zeros(len(weight_norms)) if means is None else -means
    return Standardisation(gains, shift)


def means_from_bias(matrix: Array, bias: Array) -> Array | None:
    """Recover the features' means, where a standardisation was folded into the layer.

    Folding subtracts weights @ means from the bias. Where the outputs outnumber the features whose means count, no
    other bias has that form.
    """
    outputs, features = matrix.shape
    if features > _MOST_CENTRED_FEATURES or not bias.any():
        return None
    weight_norms = np.linalg.norm(matrix.astype(np.float64), axis=0)
    weight_norms[weight_norms == 0] = 1
    unit_columns = matrix / weight_norms
    # Any bias can be fitted with as many features as outputs, so a fit is evidence only with outputs to spare.
    if outputs >= 1.25 * features + 4:
        shift: Array = np.linalg.lstsq(unit_columns, bias, rcond=_WEAKEST_DIRECTION)[0]
        # The root is the share of a random bias's norm that the fit would leave unexplained.
        tolerated = _UNEXPLAINED_BIAS * np.sqrt(1 - features / outputs)
    else:
        shift = _matching_pursuit(unit_columns, bias, min(outputs // 4, _MOST_FAR_FEATURES))
        tolerated = _UNEXPLAINED_BY_FEW
    means: Array = -shift / weight_norms
    unexplained = np.linalg.norm(bias - unit_columns @ shift)
    return means if unexplained < tolerated * np.linalg.norm(bias) else None


def _matching_pursuit(columns: Array, target: Array, count: int) -> Array:
    """Return coefficients that fit the target with at most `count` unit columns, by orthogonal matching pursuit."""
    coefficients = np.zeros(columns.shape[1])
    chosen: list[int] = []
    for _ in range(min(count, columns.shape[1])):
        residual = target - columns @ coefficients
        correlation = np.abs(residual @ columns)
        correlation[chosen] = -1
        chosen.append(int(correlation.argmax()))
        coefficients[chosen] = np.linalg.lstsq(columns[:, chosen], target, rcond=_WEAKEST_DIRECTION)[0]
    return coefficients


def far_means(rows: Array, weight_norms: Array) -> Array | None:
    """Return the features' means if any lies so far from zero that it wastes the tensor's range, or else None.

    Means and deviations are multiplied by the weight norms, so that features in different units can be compared.
    """
    means: Array = rows.mean(0, dtype=np.float64)
    typical_deviation = np.sqrt(np.mean(np.square(weight_norms) * rows.var(0, dtype=np.float64)))
    largest_offset = np.abs(means * weight_norms).max()
    return means if largest_offset > _DEVIATIONS * typical_deviation else None


def standardise_by_statistics(
    seen: FeatureStats, weight_norms: Array, may_shift: bool, levels: int
) -> Standardisation | None:
    """Choose the gains and shifts with the least predicted noise, from the features' measured statistics.

    `levels` is the number of steps in the activation's type. Return None if the features share a scale well enough as
    they are, or if the improvement is small.
    """
    unchanged = Standardisation(np.ones(len(weight_norms)), np.zeros(len(weight_norms)))
    noise_before = _noise(seen, weight_norms, unchanged, levels)
    if noise_before <= _TOLERATED_NOISE:
        return None
    expected = seen.widened()
    shift = -(expected.low + expected.high) / 2 if may_shift else np.zeros(len(weight_norms))
    reach = np.maximum(expected.high + shift, -(expected.low + shift))
    # A feature's reach times the size of its weights is what it can add to an output.
    largest_effect = float((reach * weight_norms).max())
    if not largest_effect > 0:
        return None
    # A feature that never moved is expected to matter as much as any other, once it does.
    reach = np.where(reach > 0, reach, largest_effect / np.where(weight_norms > 0, weight_norms, largest_effect))
    even_ranges = 1 / reach
    even_weights = np.where(weight_norms > 0, weight_norms / largest_effect, even_ranges)
    # The strength is SmoothQuant's alpha. At 0 the weights' norms become equal, and at 1 the features' ranges do.
    candidates = [
        Standardisation(even_ranges**strength * even_weights ** (1 - strength), shift) for strength in (0, 0.5, 1)
    ]
    best = min(candidates, key=lambda candidate: _noise(expected, weight_norms, candidate, levels))
    noise_after = _noise(expected, weight_norms, best, levels)
    return best if _LEAST_IMPROVEMENT * noise_after < noise_before else None


def _noise(features: FeatureStats, weight_norms: Array, change: Standardisation, levels: int) -> float:
    """Estimate the noise of rounding the features and their weights, as a share of the outputs' variance."""
    low = (features.low + change.shift) * change.gains
    high = (features.high + change.shift) * change.gains
    scaled_norms = weight_norms / change.gains
    activation_step = (max(high.max(), 0) - min(low.min(), 0)) / levels
    activation_noise = activation_step**2 / 12 * np.square(scaled_norms).sum()
    # A row's largest weight is about twice the root mean square of its largest feature's.
    weight_step = 2 * scaled_norms.max() / PAIR_LIMITED_LEVELS
    weight_noise = weight_step**2 / 12 * (features.variance * change.gains**2).sum()
    signal = np.square(weight_norms) @ features.variance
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
    # A row's peak sets its step, so this ratio says how coarse the steps are for what the columns hold.
    peak_ratio = np.sqrt(np.mean(peak_power / np.square(signal[signal > 0])))
    if peak_ratio <= _TOLERATED_PEAK_RATIO:
        return None
    centres = np.median(table, axis=0).astype(np.float64)
    reach = np.maximum(high - centres, centres - low)
    return Standardisation(1 / np.where(reach > 0, reach, 1), -centres)
