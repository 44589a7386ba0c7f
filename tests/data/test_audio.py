"""Audio, against figures from the feature extractors of transformers 4.57."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from quantkit.core.types import InputSpec
from quantkit.data.audio import AudioReader
from quantkit.data.facts import ModelFacts


def chirp(rate):
    seconds = np.arange(rate) / rate
    return np.float32(0.5 * np.sin(2 * np.pi * (200 + 1500 * seconds) * seconds))


def reader(folder, rank, **config):
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return AudioReader(ModelFacts([InputSpec("x", np.dtype("f"), (None,) * rank)], {}, folder))


@pytest.mark.parametrize(
    ("bands", "figures"),
    [
        (80, [-0.5465, 1.447, 1.2784, 1.4013, 1.3889, -0.28, 0.4402]),
        (128, [-0.4982, 1.496, 1.2507, -0.3774, 1.4092, -0.2808, 0.4079]),
    ],
)
def test_log_mel(tmp_path, bands, figures):
    found = reader(tmp_path, 3, feature_extractor_type="WhisperFeatureExtractor", feature_size=bands).features(
        chirp(16000)
    )
    points = found[5, 0], found[20, 20], found[bands // 2, 50], found[-1, 99]
    assert found.shape == (bands, 3000)
    assert [found.mean(), found.max(), *points, found[:, :100].std()] == pytest.approx(figures, abs=2e-4)


@pytest.mark.parametrize(
    ("suffix", "rate", "channels"), [("wav", 16000, 1), ("flac", 44100, 2), ("ogg", 48000, 2), ("mp3", 22050, 1)]
)
def test_any_format_rate_and_channel_count_gives_the_waveform(tmp_path, suffix, rate, channels):
    soundfile.write(tmp_path / f"a.{suffix}", np.tile(chirp(rate)[:, None], channels), rate)
    [wave] = reader(tmp_path, 2, feature_extractor_type="Wav2Vec2FeatureExtractor").read(tmp_path / f"a.{suffix}")["x"]
    assert len(wave) == 16000 and wave[[10, 5000]] == pytest.approx(
        [1.0026, -0.1397], abs=1e-3 if suffix == "wav" else 0.1
    )


def test_every_clip_is_used_or_named_and_a_cut_is_noted(cli, tmp_path):
    from decoders import save_speech_model

    save_speech_model(tmp_path / "asr")
    line = "calibrate asr/encoder_model.onnx --data clips -o c --json"
    before = cli(line).json
    soundfile.write("clips/long.aiff", np.tile(chirp(8000), 31), 8000)
    Path("clips/memo.m4a").write_bytes(b"\0\0\0\x18ftypM4A ")
    report = cli(line).json
    assert (report["samples"], report["skipped_images"]) == (before["samples"] + 1, 1)
    assert "30 seconds" in " ".join(report["notes"]) and "30 seconds" not in " ".join(before["notes"])


def test_a_clip_that_cannot_be_read_is_skipped_until_a_tenth_are(cli, tmp_path):
    from decoders import save_speech_model

    save_speech_model(tmp_path / "asr")
    Path("clips/bad.mp3").write_bytes(b"no sound")
    assert cli("calibrate asr/encoder_model.onnx --data clips -o c --json").json["skipped_images"] == 1
    Path("clips/worse.wav").touch()
    assert "More than a tenth of the 12 clips" in cli("calibrate asr/encoder_model.onnx --data clips -o c", code=1).err
