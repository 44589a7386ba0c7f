"""Choosing a gain for each channel, so that a shared grid serves them all.

A gain above 1 lifts a quiet channel out of the grid's rounding noise, but the weights that read the channel
shrink and round worse. Both noises follow from per-channel statistics, so candidates are cheap to compare.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array

_LARGEST_GAIN = 4096.0
# A pair-limited row's largest code is about this.
_WEIGHT_LEVELS = 100.0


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


@dataclass(frozen=True)
class Balance:
    gains: Array
    # Noise power at the readers' outputs, as a share of their signal power.
    noise_before: float
    noise_after: float


class _NoiseModel:
    def __init__(self, activations: Sequence[Activation], readers: Sequence[Reader], count: int, levels: int) -> None:
        self._activations, self._levels = activations, levels
        self._readers = [(reader, float(reader.energy @ reader.variance) + 1e-300) for reader in readers]
        self.importance, self.variance = np.zeros(count), np.zeros(count)
        for reader, signal in self._readers:
            np.add.at(self.importance, reader.gains, reader.energy / signal)
            np.maximum.at(self.variance, reader.gains, reader.variance)

    def __call__(self, gains: Array) -> float:
        noise = 0.0
        for tensor in self._activations:
            own = gains[tensor.gains]
            step = (max((own * tensor.high).max(), 0) - min((own * tensor.low).min(), 0)) / self._levels
            noise += step**2 * float((self.importance[tensor.gains] * tensor.rounded / own**2).sum())
        for reader, signal in self._readers:
            own = gains[reader.gains].reshape(len(reader.peaks), 1, -1)
            steps = (reader.peaks * (1 / own).astype(np.float32)).max(-1).astype(np.float64) / _WEIGHT_LEVELS
            power = (own[:, 0] ** 2 * reader.variance.reshape(len(own), -1)).sum(-1)
            noise += reader.taps * float(np.square(steps).sum(-1) @ power) / signal
        return noise / 12


def balance(activations: Sequence[Activation], readers: Sequence[Reader], ceiling: Array, levels: int) -> Balance:
    """The gains, each between 1 and its ceiling, with the least noise. All ones if nothing helps."""
    noise = _NoiseModel(activations, readers, len(ceiling), levels)
    share = np.zeros(len(ceiling))
    for tensor in activations:
        reach = np.maximum(tensor.high, -tensor.low)
        np.maximum.at(share, tensor.gains, reach / max(reach.max(), 1e-30))
    alive = (share > 0) & (noise.variance > 0)
    # A channel that never moved may yet wake up, at a size that nothing here can tell.
    headroom = np.where(alive, 1 / np.maximum(share, 1 / _LARGEST_GAIN), 1.0)
    ceiling = np.minimum(ceiling, headroom)
    unchanged = np.ones(len(ceiling))
    before = noise(unchanged)
    if not alive.any():
        return Balance(unchanged, before, before)
    # What the weights would like best: gains that follow their size, and go against the channel's spread.
    wish = np.where(alive, noise.importance / np.maximum(noise.variance, 1e-300), 0) ** 0.25
    usual = float(np.median(wish[alive] / headroom[alive])) + 1e-300
    candidates = [headroom**strength for strength in (0.25, 0.5, 0.75, 1.0)]
    candidates += [wish / usual * level for level in (0.125, 0.25, 0.5, 0.7, 1.0, 1.4)]
    best, least = unchanged, before
    for candidate in candidates:
        gains = np.clip(candidate, 1, np.maximum(ceiling, 1))
        if (figure := noise(gains)) < least:
            best, least = gains, figure
    return Balance(best, before, least)
