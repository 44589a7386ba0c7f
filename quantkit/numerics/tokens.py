"""This module holds samples of a matrix product's input, and predicts from them the noise of SmoothQuant's scales."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from quantkit.core.types import Array, Range

# These values of SmoothQuant's alpha are tried. It says how much of a channel's magnitude moves into the weights.
_ALPHAS = (0.0, 0.25, 0.5, 0.7)
# A channel that was silent in the samples would otherwise get an unbounded smoothing scale.
_LARGEST_SMOOTHING_SCALE = 64.0
# Multiples of the golden ratio fill 0..1 evenly, and have no period.
_GOLDEN = 0.6180339887
# GPTQ leaves about this share of the squared error of rounding to nearest.
_LEFT_BY_GPTQ = 0.5
# A skew is the ratio of a range's negative side to its positive side.
# A row's range is never more lopsided than these, so a row that leans the other way loses at most three bits.
_SKEWS = (1.0, 2 / 3, 3 / 2, 1 / 2, 2.0, 1 / 3, 3.0, 1 / 5, 5.0, 1 / 8, 8.0)
# A fixed range is this much wider than the samples and the stress prompt needed, to leave room for other texts.
_RANGE_MARGIN = 1.1


@dataclass(frozen=True)
class Rows:
    """`values` holds sampled activations as [tokens, channels]."""

    values: Array
    # The lowest and the highest value that each channel should ever take, as two rows. It is None if they are unknown.
    extremes: Array | None = None

    def fixed_range(self) -> Range | None:
        """Return a static range that other texts should stay within, or None if the extremes are unknown."""
        if self.extremes is None:
            return None
        low = min(float(self.extremes.min()), 0)
        high = max(float(self.extremes.max()), 0)
        return _RANGE_MARGIN * low, _RANGE_MARGIN * high

    def best_skew(self) -> float:
        """Return the ratio of negative to positive range that gives per-token quantization the least noise.

        All tokens share a zero point, and so this ratio. Each has the smallest scale that covers its own values.
        """
        lows = self.values.min(1)
        highs = self.values.max(1)

        def noise(skew: float) -> float:
            spans = np.maximum(highs, -lows / skew) * (1 + skew)
            return float(self.worth @ np.square(spans))

        return min(_SKEWS, key=noise)

    def transformed(self, shift: Array, gains: Array) -> "Rows":
        """Return the rows and their extremes as (x + shift) * gains, with a shift and a gain for each channel."""
        values = self.values + shift
        values *= gains
        return Rows(values, None if self.extremes is None else (self.extremes + shift) * gains)

    @classmethod
    def joined(cls, parts: Sequence["Rows"]) -> "Rows":
        """Concatenate the parts' tokens, without their extremes. A single part is returned unchanged."""
        return parts[0] if len(parts) == 1 else cls(np.concatenate([part.values for part in parts]))

    @cached_property
    def worth(self) -> Array:
        """Return the weight of each token in a mean over tokens. The weights sum to 1.

        A few tokens, such as a text's first, are far larger than the rest and would dominate any squared error.
        So a token with more than the median energy is weighted down until it counts as a median one.
        """
        energy = np.einsum("tc,tc->t", self.values, self.values)
        median_energy = max(float(np.median(energy)), 1e-20)
        inverse_energy = 1 / np.maximum(energy, median_energy)
        token_weights: Array = (inverse_energy / inverse_energy.sum()).astype(np.float32)
        return token_weights

    def second_moments(self, columns: slice) -> Array:
        """Return GPTQ's Hessian X' X for these channels, as a weighted mean over the tokens."""
        weighted = self.values[:, columns] * np.sqrt(self.worth)[:, None]
        moments: Array = weighted.T @ weighted
        return moments

    def subsample(self, count: int) -> "Rows":
        """Keep at most `count` tokens from all over the data, and always the largest, which sets any shared scale."""
        if len(self.values) <= count:
            return self
        # One token is taken from each of equal intervals. The offset varies, because an even stride could fall on
        # the same position of every text.
        intervals = np.arange(count - 1)
        offsets = intervals * _GOLDEN % 1
        indices = ((offsets + intervals) * len(self.values) / (count - 1)).astype(int)
        largest = np.einsum("tc,tc->t", self.values, self.values).argmax()
        return Rows(self.values[np.union1d(indices, [largest])], self.extremes)


# Rows stay on disk until they are needed.
RowSource = Callable[[], Rows]


@dataclass(frozen=True)
class Smoothing:
    """A candidate smoothing turns a tensor into (x + shift) * gains, and divides the weights by `gains`.

    The gains are the reciprocals of the paper's smoothing scales. Noise is a share of the power of the layer's output.
    """

    gains: Array
    shift: Array
    noise: float
    # For each source, this is how much less noise per-token scales give than one static scale does.
    # It is infinite where no static range is known, and for block-wise weights.
    saved_by_tokens: Sequence[float]
    # This is the largest such saving against the range of the samples alone. It shows how uneven the tokens still are.
    unevenness: float = 0.0


def smoothings(sources: Sequence[Rows], weights: Array, block: int, levels: float) -> Iterator[Smoothing]:
    """Yield a SmoothQuant candidate with its predicted noise for each alpha, first uncentred and then centred.

    `sources` are the tensors that the same [outputs, channels] `weights` read. `block` weights of a row share a scale,
    or the whole row if it is zero. `levels` is the largest magnitude of a quantized weight.
    Rounding with a step of s is modelled as independent noise with a variance of s**2 / 12.
    """
    pooled = Rows.joined(sources)
    token_weights = pooled.worth
    mean = token_weights @ pooled.values
    centred = pooled.values - mean
    variance = token_weights @ np.square(centred)
    weight_energy = np.square(weights).sum(0)
    weight_magnitudes = np.abs(weights)
    signal = float(weight_energy @ variance) + 1e-30
    block_starts = np.arange(0, len(mean), block or len(mean))
    source_ends = np.cumsum([len(source.values) for source in sources])[:-1]

    for is_centred in (False, True):
        if is_centred:
            values = centred
            shift = -mean
            power = variance
        else:
            values = pooled.values
            shift = np.zeros_like(mean)
            power = variance + mean**2
        for gains in _gains_for_each_alpha(weight_energy, power):
            weight_steps = np.maximum.reduceat(weight_magnitudes * (1 / gains), block_starts, axis=1) / levels
            block_power = np.add.reduceat(power * gains**2, block_starts)
            weight_noise = _LEFT_BY_GPTQ * float(np.square(weight_steps).sum(0) @ block_power) / 12
            if block:
                # The kernel scales each block of each token by itself, so the activations' noise is left out.
                # Nothing is then known of what a fixed range would cost a sibling that keeps 8 bits.
                yield Smoothing(gains, shift, weight_noise / signal, [math.inf] * len(sources))
                continue
            # A token's squared step, times this, is the noise that it adds to the output.
            sensitivity = token_weights * float(weight_energy @ gains**-2) / 12
            smoothed = values * gains
            token_noise = sensitivity * _squared_token_steps(smoothed)
            savings = []
            unevenness = 0.0
            for source, tokens in zip(sources, np.split(np.arange(len(values)), source_ends), strict=True):
                own_noise = float(token_noise[tokens].sum())
                own_signal = float(token_weights[tokens].sum()) * signal
                own_values = smoothed[tokens[0] : tokens[-1] + 1]
                sample_step = float(own_values.max(initial=0) - own_values.min(initial=0)) / 255
                sample_noise = sample_step**2 * float(sensitivity[tokens].sum())
                unevenness = max(unevenness, (sample_noise - own_noise) / own_signal)
                static_noise = _fixed_step(source, shift, gains) ** 2 * float(sensitivity[tokens].sum())
                savings.append((static_noise - own_noise) / own_signal)
            total_noise = weight_noise + float(token_noise.sum())
            yield Smoothing(gains, shift, total_noise / signal, savings, unevenness)


def _gains_for_each_alpha(weight_energy: Array, activation_power: Array) -> Iterator[Array]:
    """Yield each channel's (weight RMS / activation RMS) ** alpha, relative to the median channel's."""
    # A channel that was quiet in the samples may not stay so. In a bag of words, most channels are silent.
    is_active = activation_power > 0
    typical_power = np.median(activation_power[is_active]) if activation_power.any() else 0.0
    # Both sides get a floor, so that a channel near zero does not get an extreme ratio.
    expected_power = np.where(is_active, activation_power, typical_power) + 0.1 * typical_power
    floored_energy = weight_energy + 0.01 * np.median(weight_energy)
    log_ratio = np.log(floored_energy + 1e-30) - np.log(expected_power + 1e-30)
    for alpha in _ALPHAS:
        gains = np.exp((log_ratio - np.median(log_ratio)) * alpha / 2)
        yield gains.clip(1 / _LARGEST_SMOOTHING_SCALE, _LARGEST_SMOOTHING_SCALE).astype(np.float32)


def _squared_token_steps(values: Array) -> Array:
    """Return the square of each token's 8-bit step, in a range of a shape that suits all the tokens.

    Counting on the best skew here would make an outlier look harmless, and cost MiniLM a dB of smoothing.
    """
    lows = np.minimum(values.min(1), 0)
    highs = np.maximum(values.max(1), 0)
    peaks = np.maximum(np.maximum(highs, -lows), 1e-20)
    # This is the width, in units of a token's own peak, of a range that holds every token. It is from 1 to 2.
    span = (highs / peaks).max() - (lows / peaks).min()
    squares: Array = np.square(peaks * span / 255)
    return squares


def _fixed_step(source: Rows, shift: Array, gains: Array) -> float:
    """Return the 8-bit step of the smoothed tensor's static range, or infinity if that range is unknown."""
    extremes_only = replace(source, values=source.values[:0])
    bounds = extremes_only.transformed(shift, gains).fixed_range()
    if bounds is None:
        return math.inf
    low, high = bounds
    return (high - low) / 255
