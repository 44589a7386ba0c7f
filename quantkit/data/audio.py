"""This module prepares clips of audio, as a raw waveform or as Whisper's log-mel spectrogram."""

import math
from pathlib import Path

import numpy as np

from quantkit.core.errors import QuantkitError, one_line
from quantkit.core.events import note
from quantkit.core.types import Array, Feed
from quantkit.data.facts import ModelFacts
from quantkit.data.unreadable import Unreadable
from quantkit.report.figures import shape_text

# A file in one of these formats is often kept beside its copy in a common one. soundfile cannot read the last four,
# and such a clip counts as unreadable, so that it is not passed over unseen.
RARE_AUDIO_SUFFIXES = (".aif", ".aiff", ".au", ".caf", ".oga", ".sph", ".m4a", ".aac", ".wma", ".amr")
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", *RARE_AUDIO_SUFFIXES)
# Attention over a longer waveform takes more memory than calibration needs.
_LONGEST_SECONDS = 30


class AudioReader:
    """The reader prepares clips as the model's preprocessor_config.json says."""

    def __init__(self, model: ModelFacts) -> None:
        try:
            import soundfile
            import soxr
        except ImportError as error:
            raise QuantkitError("Audio needs the `audio` extra. Run `pip install soundfile soxr`.") from error
        self._open = soundfile.SoundFile
        self._resample = soxr.resample
        self._specs = model.specs
        _, config = model.processor()
        self._config = config
        kind = str(config.get("feature_extractor_type"))
        self._is_spectrogram = kind.startswith("Whisper")
        if not kind.startswith(("Whisper", "Wav2Vec2Feature")):
            if config:
                reason = f"its feature extractor, {kind}, is not one that quantkit has"
            else:
                reason = "no preprocessor_config.json lies beside it"
            raise QuantkitError(f"The model does not take audio as it is: {reason}. Prepare the clips in a --reader.")
        self._rate = int(config.get("sampling_rate", 16000))
        signal = next((spec for spec in model.specs if spec.dtype.kind == "f"), model.specs[0])
        self._signal = signal
        # A second of silence shows whether the config fits the model, before any clip is read.
        shape = self.features(np.zeros(self._rate, np.float32))[None].shape
        if not signal.fits((signal.batch, *shape[1:])):
            raise QuantkitError(
                f"preprocessor_config.json gives features of {shape_text(shape)}, but the input {signal.name!r} takes "
                f"{shape_text(signal.shape)}. Use the config that was exported with this model."
            )
        self.unreadable = Unreadable("clip")

    def read(self, path: Path) -> Feed | None:
        """Return the feed for a clip, mixed to mono and resampled. If it is unreadable, warn and return None."""
        try:
            with self._open(path) as file:
                # After each read soundfile seeks, which fails in a streamed FLAC that has no stored length.
                file.seekable = lambda: False
                rate = file.samplerate
                sound = file.read(_LONGEST_SECONDS * rate, "float32", always_2d=True).mean(1)
                if len(file.read(1)):
                    note(f"Of a clip that is longer than {_LONGEST_SECONDS} seconds, only that much is used.")
        except (RuntimeError, OSError, ValueError) as error:
            self.unreadable.skip(path, one_line(Exception(getattr(error, "error_string", error)), 100))
            return None
        # A clip of under 50 ms gives a model next to no frames.
        if len(sound) < rate // 20 or not np.isfinite(sound).all():
            self.unreadable.skip(path, "it holds next to no sound, or values that are not finite")
            return None
        if rate != self._rate:
            sound = self._resample(sound, rate, self._rate)
        return self.feed(sound)

    def feed(self, sound: Array) -> Feed:
        """Return the feed for a waveform. Every input but the signal is taken to be a mask, and gets ones."""
        features = self.features(sound)[None]
        mask = np.ones((1, features.shape[-1]), np.int64)
        return {spec.name: features if spec is self._signal else mask for spec in self._specs}

    def features(self, sound: Array) -> Array:
        """Return Whisper's spectrogram or Wav2Vec2's normalised waveform. The defaults are those of transformers."""
        config = self._config
        if self._is_spectrogram:
            length = config.get("n_samples", config.get("chunk_length", 30) * self._rate)
            return log_mel(
                _pad_or_trim(sound, length),
                self._rate,
                config.get("feature_size", 80),
                config.get("n_fft", 400),
                config.get("hop_length", 160),
            )
        if config.get("do_normalize", True):
            sound = (sound - sound.mean()) / np.sqrt(sound.var() + 1e-7)
        fixed_length = self._signal.shape[-1] if self._signal.shape else None
        return _pad_or_trim(sound, fixed_length or len(sound))


def _pad_or_trim(sound: Array, length: int) -> Array:
    return np.pad(sound[:length], (0, max(length - len(sound), 0)))


def log_mel(sound: Array, rate: int, bands: int, window: int, hop: int) -> Array:
    """Return Whisper's log-mel spectrogram, [bands, frames], floored 80 dB below its peak and scaled to about -1..1."""
    padded = np.pad(sound.astype(np.float64), window // 2, "reflect")
    frame_starts = np.arange(len(sound) // hop) * hop
    frames = padded[frame_starts[:, None] + np.arange(window)]
    hann_window = np.sin(np.pi * np.arange(window) / window) ** 2
    spectrum = np.fft.rfft(frames * hann_window)
    power = spectrum.real**2 + spectrum.imag**2
    mel_power = _mel_filters(rate, bands, window) @ power.T
    log_power = np.log10(np.maximum(mel_power, 1e-10))
    floored = np.maximum(log_power, log_power.max() - 8)
    scaled: Array = (floored / 4 + 1).astype(np.float32)
    return scaled


def _mel_filters(rate: int, bands: int, window: int) -> Array:
    """Return [bands, frequencies] of triangular filters with equal areas, from 0 to 8 kHz.

    They are evenly spaced on Slaney's mel scale, which is linear up to 15 mels at 1 kHz, and then has 27 mels for
    each factor of 6.4.
    """
    log_step = math.log(6.4) / 27
    highest_mel = 15 + math.log(8) / log_step
    mels = np.linspace(0, highest_mel, bands + 2)
    corners = np.where(mels > 15, 1000 * np.exp((mels - 15) * log_step), mels * 1000 / 15)[:, None]
    left = corners[:-2]
    peak = corners[1:-1]
    right = corners[2:]
    frequencies = np.fft.rfftfreq(window, 1 / rate)
    rising = (frequencies - left) / (peak - left)
    falling = (right - frequencies) / (right - peak)
    filters: Array = np.maximum(np.minimum(rising, falling), 0) * 2 / (right - left)
    return filters
