"""Rows of a tensor that matrix products read, and the rounding noise that they predict."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantkit.core.types import Array, Range

# SmoothQuant's alpha: how much of a channel's size moves into the weights.
_STRENGTHS = (0.0, 0.25, 0.5, 0.7)
# A channel that was silent in the samples would otherwise get any gain.
_LARGEST_GAIN = 64.0
_GOLDEN = 0.6180339887
# Compensated rounding leaves about this share of plain rounding's error.
_LEFT_BY_GPTQ = 0.5
# A row's range is never more lopsided than these, so a row that leans the other way loses at most three bits.
_SKEWS = (1.0, 2 / 3, 3 / 2, 1 / 2, 2.0, 1 / 3, 3.0, 1 / 5, 5.0, 1 / 8, 8.0)
# A fixed range is this much wider than the samples and the stress prompt needed.
_RANGE_MARGIN = 1.1


@dataclass(frozen=True)
class Rows:
    """Tokens as [tokens, channels]."""

    values: Array
    # The lowest and the highest value that each channel should ever take, as two rows. None if there is no telling.
    extremes: Array | None = None

    def fixed_range(self) -> Range | None:
        """Return a range that other texts should stay within."""
        if self.extremes is None:
            return None
        return _RANGE_MARGIN * min(float(self.extremes.min()), 0), _RANGE_MARGIN * max(float(self.extremes.max()), 0)

    def best_skew(self) -> float:
        """Return how far below zero each row's range should go for each unit that it goes above."""
        lows = self.values.min(1)
        highs = self.values.max(1)

        def noise(skew: float) -> float:
            spans = np.maximum(highs, -lows / skew) * (1 + skew)
            return float(self.worth @ np.square(spans))

        return min(_SKEWS, key=noise)

    def transformed(self, shift: Array, gains: Array) -> "Rows":
        values = self.values + shift
        values *= gains
        return Rows(values, None if self.extremes is None else (self.extremes + shift) * gains)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        return parts[0] if len(parts) == 1 else cls(np.concatenate([part.values for part in parts]))

    @cached_property
    def worth(self) -> Array:
        """What each token's squared error counts for, in sum 1.

        A few tokens, such as a text's first, are far larger than the rest. Each counts as one usual token.
        """
        energy = np.einsum("tc,tc->t", self.values, self.values)
        each = 1 / np.maximum(energy, max(float(np.median(energy)), 1e-20))
        shares: Array = (each / each.sum()).astype(np.float32)
        return shares

    def second_moments(self, columns: slice) -> Array:
        weighted = self.values[:, columns] * np.sqrt(self.worth)[:, None]
        moments: Array = weighted.T @ weighted
        return moments

    def subsample(self, count: int) -> "Rows":
        """At most this many, from all over, and with the largest: that one sets a scale which all tokens share."""
        if len(self.values) <= count:
            return self
        # An even stride could fall on the same place of every text.
        places = np.arange(count - 1) * _GOLDEN % 1 + np.arange(count - 1)
        largest = np.einsum("tc,tc->t", self.values, self.values).argmax()
        chosen = np.union1d((places * len(self.values) / (count - 1)).astype(int), [largest])
        return Rows(self.values[chosen], self.extremes)


# Rows stay on disk until they are needed.
RowSource = Callable[[], Rows]


@dataclass(frozen=True)
class Smoothing:
    """The tensor is to become (x + shift) * gains. Noise is a share of the signal's power."""

    gains: Array
    shift: Array
    noise: float
    # For each source, the noise that a scale for each token removes. It is infinite where no fixed range is known.
    saved_by_tokens: Sequence[float]


def smoothings(sources: Sequence[Rows], weights: Array, block: int, levels: float) -> Iterator[Smoothing]:
    """Gains of rising strength, first without and then with centring, for tensors that the same weights read.

    `block` is zero for a scale a row.
    """
    pooled = Rows.joined(sources)
    worth = pooled.worth
    mean = worth @ pooled.values
    centred = pooled.values - mean
    variance = worth @ np.square(centred)
    energy, sizes = np.square(weights).sum(0), np.abs(weights)
    signal = float(energy @ variance) + 1e-30
    edges = np.arange(0, len(mean), block or len(mean))
    ends = np.cumsum([len(each.values) for each in sources])[:-1]
    for values, shift, power in ((pooled.values, np.zeros_like(mean), variance + mean**2), (centred, -mean, variance)):
        # A channel that was quiet in the samples may not stay so. In a bag of words, most channels are silent.
        usual = np.median(power[power > 0]) if power.any() else 0.0
        expected = np.where(power > 0, power, usual) + 0.1 * usual
        wish = np.log(energy + 0.01 * np.median(energy) + 1e-30) - np.log(expected + 1e-30)
        for strength in _STRENGTHS:
            gains = np.exp((wish - np.median(wish)) * strength / 2).clip(1 / _LARGEST_GAIN, _LARGEST_GAIN)
            gains = gains.astype(np.float32)
            steps = np.maximum.reduceat(sizes * (1 / gains), edges, axis=1) / levels
            noise = _LEFT_BY_GPTQ * float(np.square(steps).sum(0) @ np.add.reduceat(power * gains**2, edges)) / 12
            if block:  # the kernel scales each block of each token by itself
                yield Smoothing(gains, shift, noise / signal, [0.0] * len(sources))
                continue
            passed_on = worth * float(energy @ gains**-2) / 12
            by_token = passed_on * _squared_token_steps(values * gains)
            saved = []
            for source, part in zip(sources, np.split(np.arange(len(values)), ends), strict=True):
                by_tensor = _fixed_step(source, shift, gains) ** 2 * float(passed_on[part].sum())
                saved.append((by_tensor - float(by_token[part].sum())) / float(worth[part].sum()) / signal)
            yield Smoothing(gains, shift, (noise + float(by_token.sum())) / signal, saved)


def _squared_token_steps(values: Array) -> Array:
    """Return the square of each token's 8-bit step, in a range of a shape that suits all the tokens.

    Counting on the best skew here would make an outlier look harmless, and cost MiniLM a dB of smoothing.
    """
    lows = np.minimum(values.min(1), 0)
    highs = np.maximum(values.max(1), 0)
    peaks = np.maximum(np.maximum(highs, -lows), 1e-20)
    span = (highs / peaks).max() - (lows / peaks).min()
    squares: Array = np.square(peaks * span / 255)
    return squares


def _fixed_step(source: Rows, shift: Array, gains: Array) -> float:
    """Return the 8-bit step that all tokens share in a fixed range."""
    bounds = replace(source, values=source.values[:0]).transformed(shift, gains).fixed_range()
    return math.inf if bounds is None else (bounds[1] - bounds[0]) / 255
