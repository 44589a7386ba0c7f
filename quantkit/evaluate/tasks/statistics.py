"""This module computes probabilities, edit distances and confidence intervals."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from quantkit.core.types import Array
from quantkit.report.verdict import Score

# Only a standard deviation is taken from the resamples, which needs fewer of them than a percentile does.
_BOOTSTRAP_ROUNDS = 200
# A normal variable lies within this many standard deviations of its mean 95% of the time.
_Z_95 = 1.96


def are_probabilities(rows: Array) -> bool:
    """Return whether each row is non-negative and sums to 1, with room for low-precision rounding."""
    return bool(rows.min() >= 0 and np.allclose(rows.sum(-1, dtype=np.float32), 1, atol=0.02))


def log_softmax(scores: Array) -> Array:
    shifted = scores.astype(np.float32) - scores.max(-1, keepdims=True)
    logs: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return logs


def log_probabilities(scores: Array, probabilities: bool) -> Array:
    """Return log-probabilities along the last axis. The scores are logits, unless `probabilities` is set."""
    if probabilities:
        scores = np.log(np.maximum(scores.astype(np.float32), 1e-12))
    return log_softmax(scores)


def divergence(expected: Array, actual: Array) -> Array:
    """Return the KL divergence in nats of each row of log-probabilities. A class that float rules out adds nothing."""
    with np.errstate(invalid="ignore"):
        terms = np.where(np.isneginf(expected), 0, np.exp(expected) * (expected - actual))
    divergences: Array = np.maximum(terms.sum(-1, dtype=np.float64), 0)
    return divergences


def edit_distance(wanted: Sequence[Hashable], got: Sequence[Hashable]) -> int:
    """Return the Levenshtein distance, computing its table a whole row at a time."""
    codes = {symbol: code for code, symbol in enumerate({*wanted, *got})}
    got_codes = np.array([codes[symbol] for symbol in got])
    columns = np.arange(len(got) + 1)
    row = columns
    for length, symbol in enumerate(wanted, 1):
        by_deletion = row[1:] + 1
        by_substitution = row[:-1] + (got_codes != codes[symbol])
        row = np.concatenate([[length], np.minimum(by_deletion, by_substitution)])
        # An insertion costs 1 for each column that it moves right, so a running minimum finds the best of them.
        row = np.minimum.accumulate(row - columns) + columns
    return int(row[-1])


def share_score(hits: int, total: int) -> Score:
    """Return the percentage of hits, with Wilson's 95% interval."""
    centre = (hits + _Z_95**2 / 2) / (total + _Z_95**2)
    margin = _Z_95 * (hits * (total - hits) / total + _Z_95**2 / 4) ** 0.5 / (total + _Z_95**2)
    return Score(100 * hits / total, (100 * max(centre - margin, 0), 100 * min(centre + margin, 1)))


def resampled_score(name: str, percent: Callable[[Array], float | None], samples: int) -> dict[str, Score]:
    """Return a figure by its name, with a 95% bootstrap interval, or nothing if there is no figure.

    `percent` computes the figure with each sample counted as often as its weight says.
    """
    figure = percent(np.ones(samples))
    if figure is None:
        return {}
    generator = np.random.default_rng(0)
    resampled_figures = []
    for _ in range(_BOOTSTRAP_ROUNDS):
        drawn = generator.integers(samples, size=samples)
        resampled = percent(np.bincount(drawn, minlength=samples))
        if resampled is not None:
            resampled_figures.append(resampled)
    # Resampling drops rare classes, which shifts a mean over classes, so only the standard deviation is used.
    margin = _Z_95 * float(np.std(resampled_figures))
    return {name: Score(figure, (max(figure - margin, 0.0), min(figure + margin, 100.0)))}


def ratio_score(name: str, parts: Array, wholes: Array | None = None) -> dict[str, Score]:
    """Return the sum of `parts` over that of `wholes` as a score. Without `wholes`, it is the mean of `parts`."""
    sizes = np.ones(len(parts)) if wholes is None else wholes

    def percent(weights: Array) -> float | None:
        whole = float(sizes @ weights)
        return 100 * float(parts @ weights) / whole if whole else None

    return resampled_score(name, percent, len(parts))
