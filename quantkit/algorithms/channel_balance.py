"""Choosing a gain for each channel, so that a shared grid serves them all.

A gain above 1 lifts a quiet channel out of the grid's rounding noise, but the weights that read the channel
shrink and round worse. Both noises follow from per-channel statistics, so candidates are cheap to compare.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.rounding import PAIR_LIMITED_LEVELS

# A channel that is quieter than this share of the loudest is as good as dead.
_LARGEST_GAIN = 4096.0
# Rounding across the kernel and bias correction make a row's error that of half again as many levels.
_WEIGHT_LEVELS = 1.5 * PAIR_LIMITED_LEVELS


@dataclass(frozen=True)
class Activation:
    """A tensor on a grid. `gains` indexes the gain that applies to each of its channels."""

    gains: Array
    low: Array
    high: Array
    # The share of each channel's values that are not exactly zero, and so get rounded.
    rounded: Array


@dataclass(frozen=True)
class Reader:
    """A weighted layer that reads the channels."""

    gains: Array
    # The largest magnitude over the kernel, as [groups, rows, channels of the group].
    peaks: Array
    # Each channel's sum of squared weights.
    energy: Array
    variance: Array
    taps: int
    per_channel: bool


# A tensor that something other than a weighted layer reads: the indices of its gains, and its channels' variance.
Exit = tuple[Array, Array]


@dataclass(frozen=True)
class Balance:
    gains: Array
    # Noise power at the readers' outputs, as a share of their signal power.
    noise_before: float
    noise_after: float
    # The activation noise that each gain removes.
    saved: Array


class _NoiseModel:
    def __init__(
        self,
        activations: Sequence[Activation],
        readers: Sequence[Reader],
        exits: Sequence[Exit],
        count: int,
        levels: int,
    ) -> None:
        self._activations, self._levels = activations, levels
        self._readers = [(reader, float(reader.energy @ reader.variance) + 1e-100) for reader in readers]
        self.importance, self.variance = np.zeros(count), np.zeros(count)
        for reader, signal in self._readers:
            np.add.at(self.importance, reader.gains, reader.energy / signal)
            np.maximum.at(self.variance, reader.gains, reader.variance)
        unread = self.importance == 0
        for gains, variance in exits:
            # With no weights to tell what a channel is worth, each counts against its own spread.
            worth = 1 / (len(gains) * (variance + 0.01 * variance.mean()) + 1e-100)
            np.add.at(self.importance, gains, worth * unread[gains])
            np.maximum.at(self.variance, gains, variance * unread[gains])

    def of_activations(self, gains: Array) -> Array:
        noise = np.zeros(len(gains))
        for tensor in self._activations:
            own = gains[tensor.gains]
            step = (max((own * tensor.high).max(), 0) - min((own * tensor.low).min(), 0)) / self._levels
            noise += np.bincount(tensor.gains, tensor.rounded * (step / own) ** 2, len(gains))
        return noise * self.importance / 12

    def __call__(self, gains: Array) -> float:
        noise = float(self.of_activations(gains).sum())
        for reader, signal in self._readers:
            own = gains[reader.gains].reshape(len(reader.peaks), 1, -1)
            steps = (reader.peaks * (1 / own).astype(np.float32)).max(-1).astype(np.float64) / _WEIGHT_LEVELS
            steps = steps if reader.per_channel else np.full_like(steps, steps.max())
            power = (own[:, 0] ** 2 * reader.variance.reshape(len(own), -1)).sum(-1)
            noise += reader.taps * float(np.square(steps).sum(-1) @ power) / signal / 12
        return noise


def balance(
    activations: Sequence[Activation], readers: Sequence[Reader], exits: Sequence[Exit], ceiling: Array, levels: int
) -> Balance:
    """The gains, each between 1 and its ceiling, with the least noise. All ones if nothing helps."""
    noise = _NoiseModel(activations, readers, exits, len(ceiling), levels)
    share = np.zeros(len(ceiling))
    for tensor in activations:
        reach = np.maximum(tensor.high, -tensor.low)
        np.maximum.at(share, tensor.gains, reach / max(reach.max(), 1e-30))
    # A channel that never moved may yet wake up, at a size that nothing here can tell.
    alive = (share > 0) & (noise.variance > 0)
    headroom = np.where(alive, 1 / np.maximum(share, 1 / _LARGEST_GAIN), 1.0)
    ceiling = np.maximum(np.minimum(ceiling, headroom), 1)
    candidates = [headroom**strength for strength in (0.25, 0.5, 0.75, 1.0)]
    if readers and alive.any():
        # What the weights would like best: gains that follow their size, and go against the channel's spread.
        wish = np.where(alive, noise.importance / np.maximum(noise.variance, 1e-100), 0) ** 0.25
        usual = float(np.median(wish[alive] / headroom[alive])) + 1e-100
        candidates += [wish / usual * level for level in (0.125, 0.25, 0.5, 0.7, 1.0, 1.4)]
    best = unchanged = np.ones(len(ceiling))
    least = before = noise(unchanged)
    for candidate in candidates:
        gains = np.clip(candidate, 1, ceiling)
        if (figure := noise(gains)) < least:
            best, least = gains, figure
    return Balance(best, before, least, noise.of_activations(unchanged) - noise.of_activations(best))
