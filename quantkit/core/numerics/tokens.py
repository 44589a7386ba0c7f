"""Rows of a tensor that matrix products read, and the rounding noise that they predict."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantkit.core.types import Array

# SmoothQuant's alpha: how much of a channel's size moves into the weights.
_STRENGTHS = (0.0, 0.25, 0.5, 0.7)
# A channel that was silent in the samples would otherwise get any gain.
_LARGEST_GAIN = 64.0
_GOLDEN = 0.6180339887
# Compensated rounding leaves about this share of plain rounding's error.
_LEFT_BY_GPTQ = 0.5


@dataclass(frozen=True)
class Rows:
    """Tokens as [tokens, channels]."""

    values: Array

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

    def spread(self, count: int) -> "Rows":
        """At most this many, from all over, and with the largest: that one sets a scale which all tokens share."""
        if len(self.values) <= count:
            return self
        # An even stride could fall on the same place of every text.
        places = np.arange(count - 1) * _GOLDEN % 1 + np.arange(count - 1)
        largest = np.einsum("tc,tc->t", self.values, self.values).argmax()
        return Rows(self.values[np.union1d((places * len(self.values) / (count - 1)).astype(int), [largest])])


# Rows stay on disk until they are needed.
RowSource = Callable[[], Rows]


@dataclass(frozen=True)
class Smoothing:
    """The tensor is to become (x + shift) * gains. Noise is a share of the signal's power."""

    gains: Array
    shift: Array
    noise: float
    # For each source, the noise that a scale for each token removes.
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
            by_token, by_tensor = (passed_on * each for each in _squared_steps(values * gains, ends))
            saved = [
                float(part.sum() / share.sum()) / signal
                for part, share in zip(np.split(by_tensor - by_token, ends), np.split(worth, ends), strict=True)
            ]
            yield Smoothing(gains, shift, (noise + float(by_token.sum())) / signal, saved)


def _squared_steps(values: Array, ends: Array) -> tuple[Array, Array]:
    """Each token's 8-bit step: with a scale for each token, and with one for its tensor.

    A batch may bring any tokens of a tensor together, so the range is that of them all.
    """
    low, high = np.minimum(values.min(1), 0), np.maximum(values.max(1), 0)
    peak = np.maximum(np.maximum(high, -low), 1e-20)
    starts = np.r_[0, ends]

    def step(low: Array, high: Array) -> Array:
        spans: Array = (np.maximum.reduceat(high, starts) - np.minimum.reduceat(low, starts)) / 255
        return np.repeat(spans, np.diff([*starts, len(values)]))

    return np.square(peak * step(low / peak, high / peak)), np.square(step(low, high))
