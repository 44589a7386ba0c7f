"""Probabilities, edit distances and confidence intervals."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from quantkit.core.types import Array
from quantkit.report.verdict import Score

_BOOTSTRAP_ROUNDS = 200
_Z = 1.96


def are_probabilities(rows: Array) -> bool:
    return bool(rows.min() >= 0 and np.allclose(rows.sum(-1, dtype=np.float32), 1, atol=0.02))


def log_softmax(scores: Array) -> Array:
    shifted = scores.astype(np.float32) - scores.max(-1, keepdims=True)
    logs: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return logs


def log_probabilities(scores: Array, probabilities: bool) -> Array:
    """Along the last axis, of logits or of probabilities."""
    return log_softmax(np.log(np.maximum(scores.astype(np.float32), 1e-12)) if probabilities else scores)


def divergence(expected: Array, actual: Array) -> Array:
    """KL in nats for each row of log-probabilities. A class that float rules out adds nothing."""
    with np.errstate(invalid="ignore"):
        terms = np.where(np.isneginf(expected), 0, np.exp(expected) * (expected - actual))
    each: Array = np.maximum(terms.sum(-1, dtype=np.float64), 0)
    return each


def edit_distance(wanted: Sequence[Hashable], got: Sequence[Hashable]) -> int:
    numbers = {symbol: number for number, symbol in enumerate({*wanted, *got})}
    others, steps = np.array([numbers[symbol] for symbol in got]), np.arange(len(got) + 1)
    row = steps
    for length, symbol in enumerate(wanted, 1):
        row = np.concatenate([[length], np.minimum(row[1:] + 1, row[:-1] + (others != numbers[symbol]))])
        row = np.minimum.accumulate(row - steps) + steps  # insertions
    return int(row[-1])


def share_score(hits: int, total: int) -> Score:
    """With Wilson's 95% interval."""
    centre = (hits + _Z**2 / 2) / (total + _Z**2)
    margin = _Z * (hits * (total - hits) / total + _Z**2 / 4) ** 0.5 / (total + _Z**2)
    return Score(100 * hits / total, (100 * max(centre - margin, 0), 100 * min(centre + margin, 1)))


def resampled_score(name: str, percent: Callable[[Array], float | None], samples: int) -> dict[str, Score]:
    """From a figure that counts each sample as often as its weight says. Empty where there is no figure."""
    figure = percent(np.ones(samples))
    if figure is None:
        return {}
    generator = np.random.default_rng(0)
    rounds = (
        percent(np.bincount(generator.integers(samples, size=samples), minlength=samples))
        for _ in range(_BOOTSTRAP_ROUNDS)
    )
    # Resampling drops rare classes, which shifts a mean over classes; its spread is what carries over.
    margin = _Z * float(np.std([each for each in rounds if each is not None]))
    return {name: Score(figure, (max(figure - margin, 0.0), min(figure + margin, 100.0)))}


def ratio_score(name: str, parts: Array, wholes: Array | None = None) -> dict[str, Score]:
    """One sum over another, where each sample adds to both. Without `wholes`, it is the mean."""
    sizes = np.ones(len(parts)) if wholes is None else wholes

    def percent(weights: Array) -> float | None:
        return 100 * float(parts @ weights) / whole if (whole := float(sizes @ weights)) else None

    return resampled_score(name, percent, len(parts))
