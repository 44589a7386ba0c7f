"""Clips of audio, as a raw waveform or as Whisper's log-mel spectrogram."""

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
    """Prepares clips as the model's preprocessor_config.json says."""

    def __init__(self, model: ModelFacts) -> None:
        try:
            import soundfile
            import soxr
        except ImportError as error:
            raise QuantkitError("Audio needs the `audio` extra. Run `pip install soundfile soxr`.") from error
        self._open, self._resample, self._specs = soundfile.SoundFile, soxr.resample, model.specs
        self._config = config = model.processor()[1]
        kind = str(config.get("feature_extractor_type"))
        self._is_spectrogram = kind.startswith("Whisper")
        if not kind.startswith(("Whisper", "Wav2Vec2Feature")):
            found = (
                f"its feature extractor, {kind}, is not one that quantkit has"
                if config
                else "no preprocessor_config.json lies beside it"
            )
            raise QuantkitError(f"The model does not take audio as it is: {found}. Prepare the clips in a --reader.")
        self._rate = int(config.get("sampling_rate", 16000))
        self._signal = signal = next((spec for spec in model.specs if spec.dtype.kind == "f"), model.specs[0])
        shape = self.features(np.zeros(self._rate, np.float32))[None].shape
        if not signal.fits((signal.batch, *shape[1:])):
            raise QuantkitError(
                f"preprocessor_config.json gives features of {shape_text(shape)}, but the input {signal.name!r} takes "
                f"{shape_text(signal.shape)}. Use the config that was exported with this model."
            )
        self.unreadable = Unreadable("clip")

    def read(self, path: Path) -> Feed | None:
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
        if len(sound) < rate // 20 or not np.isfinite(sound).all():
            self.unreadable.skip(path, "it holds next to no sound, or values that are not finite")
            return None
        return self.feed(sound if rate == self._rate else self._resample(sound, rate, self._rate))

    def feed(self, sound: Array) -> Feed:
        features = self.features(sound)[None]
        mask = np.ones((1, features.shape[-1]), np.int64)
        return {spec.name: features if spec is self._signal else mask for spec in self._specs}

    def features(self, sound: Array) -> Array:
        config = self._config
        if self._is_spectrogram:
            length = config.get("n_samples", config.get("chunk_length", 30) * self._rate)
            return log_mel(
                _fitted(sound, length),
                self._rate,
                config.get("feature_size", 80),
                config.get("n_fft", 400),
                config.get("hop_length", 160),
            )
        if config.get("do_normalize", True):
            sound = (sound - sound.mean()) / np.sqrt(sound.var() + 1e-7)
        return _fitted(sound, (self._signal.shape or (None,))[-1] or len(sound))


def _fitted(sound: Array, length: int) -> Array:
    return np.pad(sound[:length], (0, max(length - len(sound), 0)))


def log_mel(sound: Array, rate: int, bands: int, window: int, hop: int) -> Array:
    """[bands, frames], limited to 80 dB below its peak and scaled to about -1..1."""
    centred = np.pad(sound.astype(np.float64), window // 2, "reflect")
    frames = centred[np.arange(len(sound) // hop)[:, None] * hop + np.arange(window)]
    spectrum = np.fft.rfft(frames * np.sin(np.pi * np.arange(window) / window) ** 2)
    bels = np.log10(np.maximum(_mel_filters(rate, bands, window) @ (spectrum.real**2 + spectrum.imag**2).T, 1e-10))
    scaled: Array = (np.maximum(bels, bels.max() - 8) / 4 + 1).astype(np.float32)
    return scaled


def _mel_filters(rate: int, bands: int, window: int) -> Array:
    """Triangles of equal area up to 8 kHz, on Slaney's scale: linear to 1 kHz, then 27 steps for each factor of 6.4."""
    step = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(8) / step, bands + 2)
    corners = np.where(mels > 15, 1000 * np.exp((mels - 15) * step), mels * 1000 / 15)[:, None]
    left, peak, right, hertz = corners[:-2], corners[1:-1], corners[2:], np.fft.rfftfreq(window, 1 / rate)
    filters: Array = (
        np.maximum(np.minimum((hertz - left) / (peak - left), (right - hertz) / (right - peak)), 0) * 2 / (right - left)
    )
    return filters
