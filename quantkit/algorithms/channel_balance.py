"""Equalization and SmoothQuant multiply each channel by a smoothing scale, so that one quantizer suits them all.

A scale above 1 lifts a quiet channel out of the quantization noise, but the weights that read the channel
shrink and round worse. Both noises follow from per-channel statistics, so candidates are cheap to compare.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array
from quantkit.numerics.rounding import PAIR_LIMITED_LEVELS

# A channel that is this many times quieter than the loudest is as good as dead.
_LARGEST_SCALE = 4096.0
# Rounding across the kernel and bias correction make a row's error that of half again as many levels.
_WEIGHT_LEVELS = 1.5 * PAIR_LIMITED_LEVELS
# The candidates lift each channel by these powers of its headroom, like SmoothQuant's migration strength.
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
# Other candidates follow the weights, and are sized so that the median channel uses this share of its headroom.
_HEADROOM_SHARES = (0.125, 0.25, 0.5, 0.7, 1.0, 1.4)


@dataclass(frozen=True)
class Activation:
    """An activation is a tensor that is quantized with one range. The arrays have an entry for each channel."""

    # The index of the smoothing scale that applies to each channel.
    scale_indices: Array
    low: Array
    high: Array
    # The share of each channel's values that are not exactly zero, and so get rounded.
    nonzero_share: Array


@dataclass(frozen=True)
class Reader:
    """A reader is a layer that reads the channels, and undoes their scales in its weights."""

    scale_indices: Array
    # The largest magnitude over the kernel, as [groups, rows, channels of the group].
    peaks: Array
    # Each channel's sum of squared weights.
    energy: Array
    # The variance of each input channel.
    variance: Array
    # The number of positions in the kernel.
    taps: int
    # Whether each row of the weights has a quantization scale of its own.
    per_channel: bool


@dataclass(frozen=True)
class Exit:
    """An exit is a tensor that something other than a layer reads, so that no weights can undo its scales."""

    scale_indices: Array
    variance: Array


@dataclass(frozen=True)
class Balance:
    """A balance holds the chosen smoothing scales, and the noise that is predicted without and with them."""

    scales: Array
    # Noise power at the readers' outputs, as a share of their signal power.
    noise_before: float
    noise_after: float
    # The activation noise that each scale removes.
    saved: Array


class _NoiseModel:
    """The model predicts the quantization noise for any smoothing scales. Rounding has a variance of step**2 / 12."""

    def __init__(
        self,
        activations: Sequence[Activation],
        readers: Sequence[Reader],
        exits: Sequence[Exit],
        scale_count: int,
        levels: int,
    ) -> None:
        self._activations = activations
        self._levels = levels
        self._readers = readers
        self._signal_powers = [float(reader.energy @ reader.variance) + 1e-100 for reader in readers]
        # A unit of noise in a channel adds this much relative noise downstream.
        self.importance = np.zeros(scale_count)
        self.variance = np.zeros(scale_count)
        for reader, signal_power in zip(readers, self._signal_powers, strict=True):
            np.add.at(self.importance, reader.scale_indices, reader.energy / signal_power)
            np.maximum.at(self.variance, reader.scale_indices, reader.variance)
        has_no_reader = self.importance == 0
        for tensor in exits:
            indices = tensor.scale_indices
            # With no weights to tell what a channel is worth, its noise counts against its own variance.
            # The floor keeps a nearly constant channel from outweighing all the others.
            floored_variance = tensor.variance + 0.01 * tensor.variance.mean()
            importance = 1 / (len(indices) * floored_variance + 1e-100)
            np.add.at(self.importance, indices, importance * has_no_reader[indices])
            np.maximum.at(self.variance, indices, tensor.variance * has_no_reader[indices])

    def activation_noise(self, scales: Array) -> Array:
        """Return the noise from quantizing the activations, split by the scale whose channels it arises in."""
        noise = np.zeros(len(scales))
        for tensor in self._activations:
            channel_scales = scales[tensor.scale_indices]
            high = max((channel_scales * tensor.high).max(), 0)
            low = min((channel_scales * tensor.low).min(), 0)
            step = (high - low) / self._levels
            channel_noise = tensor.nonzero_share * (step / channel_scales) ** 2
            noise += np.bincount(tensor.scale_indices, channel_noise, len(scales))
        return noise * self.importance / 12

    def total_noise(self, scales: Array) -> float:
        """Return the noise from quantizing both the activations and the readers' weights."""
        noise = float(self.activation_noise(scales).sum())
        for reader, signal_power in zip(self._readers, self._signal_powers, strict=True):
            groups = len(reader.peaks)
            channel_scales = scales[reader.scale_indices].reshape(groups, 1, -1)
            row_peaks = (reader.peaks * (1 / channel_scales).astype(np.float32)).max(-1)
            steps = row_peaks.astype(np.float64) / _WEIGHT_LEVELS
            if not reader.per_channel:
                steps = np.full_like(steps, steps.max())
            input_power = (channel_scales[:, 0] ** 2 * reader.variance.reshape(groups, -1)).sum(-1)
            noise += reader.taps * float(np.square(steps).sum(-1) @ input_power) / signal_power / 12
        return noise


def balance(
    activations: Sequence[Activation], readers: Sequence[Reader], exits: Sequence[Exit], ceiling: Array, levels: int
) -> Balance:
    """Choose the smoothing scales, each between 1 and its ceiling, with the least noise. All are 1 if nothing helps."""
    scale_count = len(ceiling)
    model = _NoiseModel(activations, readers, exits, scale_count, levels)
    used_range = _used_range(activations, scale_count)
    # A channel that never moved may yet wake up, at a size that nothing here can tell.
    is_alive = (used_range > 0) & (model.variance > 0)
    # The headroom is the scale at which a channel becomes as loud as the loudest one.
    headroom = np.where(is_alive, 1 / np.maximum(used_range, 1 / _LARGEST_SCALE), 1.0)
    ceiling = np.maximum(np.minimum(ceiling, headroom), 1)

    candidates = [headroom**strength for strength in _STRENGTHS]
    if readers and is_alive.any():
        # The weights round best with scales that follow their size, and go against the channel's standard deviation.
        best_for_weights = np.where(is_alive, model.importance / np.maximum(model.variance, 1e-100), 0) ** 0.25
        median_share = float(np.median(best_for_weights[is_alive] / headroom[is_alive])) + 1e-100
        candidates += [best_for_weights / median_share * share for share in _HEADROOM_SHARES]

    unchanged = np.ones(scale_count)
    noise_before = model.total_noise(unchanged)
    best_scales = unchanged
    least_noise = noise_before
    for candidate in candidates:
        scales = np.clip(candidate, 1, ceiling)
        noise = model.total_noise(scales)
        if noise < least_noise:
            best_scales = scales
            least_noise = noise
    saved = model.activation_noise(unchanged) - model.activation_noise(best_scales)
    return Balance(best_scales, noise_before, least_noise, saved)


def _used_range(activations: Sequence[Activation], scale_count: int) -> Array:
    """Return, for each scale, the largest share of a tensor's peak that one of its channels reaches."""
    used = np.zeros(scale_count)
    for tensor in activations:
        peaks = np.maximum(tensor.high, -tensor.low)
        np.maximum.at(used, tensor.scale_indices, peaks / max(peaks.max(), 1e-30))
    return used
