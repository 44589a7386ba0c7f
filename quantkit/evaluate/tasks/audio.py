"""This task compares sound from synthesis, enhancement or a vocoder. The standard form is the waveform.

A shift of phase or of a few frames ruins a waveform's SQNR and cannot be heard. So the log-mel spectrograms are
compared, after dynamic time warping.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np

from quantkit.core.types import Array, Feed, Outputs
from quantkit.evaluate.tasks.task import ASKED, POSTPROCESSED, Decoder, Evidence, Task
from quantkit.report.verdict import Agreement, Measure

# This rate is assumed where the model gives none. A wrong rate only moves the bands a little.
_USUAL_RATE = 22050
# Vocoders are trained on windows of about 46 ms, a quarter of a window apart, in bands up to 8 kHz.
_HIGHEST_HERTZ = 8000
_WINDOW_SECONDS = 0.046
_BANDS = 64
# What lies this far below a clip's peak is silence.
_RANGE_DB = 60
# Warping looks this many frames to each side of the diagonal, which is three seconds. That keeps its time linear.
_REACH = 256


@dataclass(frozen=True)
class Clip:
    sound: Array
    rate: int

    @cached_property
    def levels(self) -> Array:
        """Return the log-mel spectrogram in dB, as [frames, bands]."""
        window = 1 << round(math.log2(self.rate * _WINDOW_SECONDS))
        padding = max(window - len(self.sound), 0)
        sound = np.pad(np.nan_to_num(self.sound).astype(np.float32), (0, padding))
        frames = np.lib.stride_tricks.sliding_window_view(sound, window)[:: window // 4]
        power = np.square(np.abs(np.fft.rfft(frames * np.hanning(window).astype(np.float32))))
        levels: Array = 10 * np.log10(power @ _mel_bank(self.rate, window).T + 1e-10)
        np.maximum(levels, levels.max() - _RANGE_DB, out=levels)
        return levels


@cache
def _mel_bank(rate: int, window: int) -> Array:
    """Return triangular filters as [bands, frequencies], evenly spaced on HTK's mel scale, log(1 + hertz / 700)."""
    highest_mel = math.log1p(min(_HIGHEST_HERTZ, rate / 2) / 700)
    corners = 700 * np.expm1(np.linspace(0, highest_mel, _BANDS + 2))
    hertz = np.fft.rfftfreq(window, 1 / rate)
    return np.array([np.interp(hertz, corners[band : band + 3], (0, 1, 0)) for band in range(_BANDS)], np.float32)


def mel_distance(wanted: Clip, got: Clip) -> float:
    """Return the mean difference in dB between two clips' spectrograms, after dynamic time warping.

    For each frame of one clip, the path moves on by none, one or two frames of the other.
    """
    first = wanted.levels
    second = got.levels
    if len(second) > 2 * len(first) - 1:
        # The path could not reach the end of a clip that is this much longer.
        first, second = second, first
    # costs[i] is the cost of the best path so far that ends at the frame costs_start + i of the second clip.
    costs = np.zeros(1)
    costs_start = 0
    for index, frame in enumerate(first):
        diagonal = index * (len(second) - 1) // max(len(first) - 1, 1)
        low = max(diagonal - _REACH, 0)
        high = min(diagonal + _REACH + 1, len(second))
        # Lay the earlier costs over the frames from low - 2 to high, from which a step can arrive.
        previous = np.full(high - low + 2, np.inf)
        in_reach = costs[max(low - 2 - costs_start, 0) :]
        offset = max(costs_start - low + 2, 0)
        previous[offset : offset + len(in_reach)] = in_reach
        cheapest_step = np.minimum(np.minimum(previous[2:], previous[1:-1]), previous[:-2])
        costs = cheapest_step + np.abs(second[low:high] - frame).mean(1)
        costs_start = low
    return float(costs[-1]) / len(first)


def error_share(distance_db: float) -> float:
    """Return the power, relative to the signal's, of an error that changes each band's level by that much."""
    return float((10 ** (min(distance_db, _RANGE_DB) / 20) - 1) ** 2)


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    """Return the task if the first output is a waveform. If it is asked for, any waveform or float output will do."""
    name = next((name for name in evidence.arrays if evidence.is_waveform(name)), None)
    is_first = name is not None and name == next(iter(evidence.arrays)) and not evidence.head("Classification")
    name = name or (evidence.first(1, 2, 3, 4) if asked else None)
    if name is None or not (asked or is_first):
        return None

    def sounds(outputs: Outputs, feed: Feed) -> list[Any]:
        return [outputs[name]]

    return _task(evidence, ASKED if asked else f"{name!r} is a waveform", sounds)


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    return replace(_task(evidence, POSTPROCESSED, results), error=None)


def _task(evidence: Evidence, why: str, sounds: Decoder) -> Task:
    """Build the task around a decoder that gives waveforms."""
    rate = evidence.sample_rate or _USUAL_RATE

    def decode(outputs: Outputs, feed: Feed) -> list[Clip]:
        # Rows and channels follow each other, as the frames of a stream do.
        return [Clip(np.ravel(sound), rate) for sound in sounds(outputs, feed)]

    def error(expected: Outputs, actual: Outputs) -> float:
        return error_share(mel_distance(decode(expected, {})[0], decode(actual, {})[0]))

    assumed = "" if evidence.sample_rate else f", taken to be of {rate:,} Hz"
    return Task("audio", why + assumed, decode, _Tally, error=error)


class _Tally:
    """The tally averages the clips' mel distances, and the shares by which their lengths changed."""

    def __init__(self) -> None:
        self._clips = 0
        self._distance = 0.0
        self._length_change = 0.0
        self._has_sound = False

    def add(self, expected: Clip, actual: Clip, label: None) -> float:
        distance = mel_distance(expected, actual)
        self._clips += 1
        self._distance += distance
        self._length_change += abs(len(actual.sound) - len(expected.sound)) / max(len(expected.sound), 1)
        self._has_sound |= bool(expected.sound.any())
        return distance

    def agreement(self) -> Agreement:
        """Return the usual ratio of the quieter band's amplitude to the louder's, less the change of length."""
        if not self._has_sound:
            return Agreement(Measure.AUDIO, None)
        distance = self._distance / self._clips
        length_change = self._length_change / self._clips
        percent = 100 * 10 ** (-distance / 20) * max(1 - length_change, 0)
        return Agreement(Measure.AUDIO, percent, mel_distance_db=distance, length_change_percent=100 * length_change)

    def accuracy(self) -> None:
        return None
