"""Sound is judged by its aligned spectrogram, and what decides its length is protected."""

import nets
import numpy as np
import pytest
import streams
from nets import passing_on

import quantkit
from quantkit.evaluate.tasks.audio import Clip, mel_distance


def sweep(seconds, pace=1.0, phase=0.0):
    time = np.arange(int(seconds * 22050 / pace)) / 22050 * pace
    return np.float32(np.sin(2 * np.pi * (150 * time + 300 * time**2 / seconds) / pace + phase))


def naive_distance(first, second):
    costs = np.abs(first[:, None] - second).mean(2)
    best = np.full((len(first), len(second)), np.inf)
    best[0, :3] = costs[0, :3]
    for row in range(1, len(first)):
        for column in range(len(second)):
            best[row, column] = costs[row, column] + best[row - 1, max(column - 2, 0) : column + 1].min()
    return best[-1, -1] / len(first)


@pytest.mark.parametrize(("seconds", "pace"), [(1, 1.0), (1, 1.2), (4, 0.9)])
def test_the_distance_is_that_of_plain_time_warping(seconds, pace):
    wanted, got = Clip(sweep(seconds), 22050), Clip(sweep(seconds, pace, 2.0), 22050)
    assert mel_distance(wanted, got) == pytest.approx(naive_distance(wanted.levels, got.levels), rel=1e-4)


def test_float_passes_a_shift_of_phase_passes_and_speech_backwards_is_ruined(tmp_path):
    data, model = [{"x": sweep(1 + index / 7)[None]} for index in range(4)], passing_on([1, "time"])
    assert quantkit.compare(model, model, data=data, min_agreement=100).report["check"]["task"] == "audio"
    flipped = passing_on([1, "time"], lambda net, x: net.Neg(x))
    assert quantkit.compare(model, flipped, data=data, min_agreement=99).report["ruined"] == []
    backwards = passing_on([1, "time"], lambda net, x: net.Slice(x, [-500], [0], [1], [-1]))
    with pytest.raises(quantkit.GateError) as caught:
        quantkit.compare(model, backwards, data=data, min_agreement=80, html=tmp_path / "page.html")
    assert caught.value.report["check"]["agreement"]["length_change_percent"] == pytest.approx(1.9, abs=0.1)
    assert (tmp_path / "page.html").read_text().count("<audio controls") == 8


def test_the_layers_before_a_rounded_duration_stay_off_integers():
    model = streams.voice()
    report = quantkit.quantize_static(model, data=nets.feeds_for(model, 8), skip=["repair"]).report
    assert [node["mode"] for node in report["nodes"]] == ["stored", "stored", "integer"]
    assert report["check"]["task"] == "audio" and report["check"]["agreement"]["length_change_percent"] < 1
