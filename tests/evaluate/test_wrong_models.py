"""For each task, float passes the strictest gate against itself, and a wrong model fails."""

import json

import nets
import numpy as np
import onnx
import pytest
from nets import passing_on
from PIL import Image

import quantkit
from quantkit.evaluate.tasks.boxes import AveragePrecision, Boxes, best_boxes

RNG = np.random.default_rng(0)


def detections():
    rows = np.zeros((1, 40, 9), "f")
    rows[0, :, :4] = np.c_[np.arange(40) * 30 + 20, np.full((40, 3), 20)]
    rows[0, :6, 4] = 0.9
    rows[0, np.arange(40), 5 + RNG.integers(4, size=40)] = 0.9
    return rows


def rolled(axis, size, start=0):
    order = np.r_[:start, np.roll(np.arange(start, size), 1)]
    return lambda net, x: net.Gather(x, order, axis=axis)


def speech(length):
    time = np.arange(length) / 16000
    return np.float32(np.sin(2 * np.pi * (120 + 900 * time) * time) * time * 3)[None]


# A sample, and what makes a model wrong on it.
TASKS = {
    "classify": (lambda: RNG.standard_normal((1, 8), "f") * 6, rolled(1, 8)),
    "tag": (lambda: RNG.standard_normal((1, 12, 5), "f") * 6, rolled(2, 5)),
    "ctc": (lambda: RNG.standard_normal((1, 12, 30), "f") * 6, rolled(2, 30)),
    "embed": (lambda: RNG.standard_normal((1, 384), "f"), rolled(1, 384)),
    "segment": (lambda: RNG.standard_normal((1, 4, 16, 16), "f"), rolled(1, 4)),
    "detect": (detections, rolled(2, 9, start=5)),
}


@pytest.mark.parametrize("task", TASKS)
def test_float_passes_and_a_wrong_model_is_ruined(task):
    sample, spoil = TASKS[task]
    data = [{"x": sample()} for _ in range(24)]
    right, wrong = passing_on(data[0]["x"].shape), passing_on(data[0]["x"].shape, spoil)
    assert quantkit.compare(right, right, data=data, task=task, min_agreement=100, min_sqnr=100).report["ruined"] == []
    with pytest.raises(quantkit.GateError) as caught:
        quantkit.compare(right, wrong, data=data, task=task, min_agreement=50)
    assert caught.value.report["ruined"] and not caught.value.report["gates"][0]["passed"]


def test_a_drop_from_nothing_is_not_measured(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([[9, 0, 0]] * 30))
    (tmp_path / "labels.csv").write_text("".join(f"{row},2\n" for row in range(30)))
    (tmp_path / "metric.py").write_text("def score(results):\n    return 0\n")
    model = passing_on(["batch", 3])
    for score in ({"labels": tmp_path / "labels.csv"}, {"metric": f"{tmp_path}/metric.py:score"}):
        with pytest.raises(quantkit.GateError, match=r"cannot be measured for --max-drop 1, because .*float model"):
            quantkit.compare(model, model, data=tmp_path / "x.npy", max_drop=1, **score)


def test_outputs_of_other_lengths_are_said_to_differ():
    backwards = passing_on([1, "time"], lambda net, x: net.Slice(x, [-2], [0], [1], [-1]))
    with pytest.raises(quantkit.GateError, match="differ in length on 2 samples") as caught:
        quantkit.compare(passing_on([1, "time"]), backwards, data=[{"x": speech(200_000)}] * 2, min_sqnr=1, task="none")
    assert caught.value.report["check"]["outputs"][0]["match_percent"] is None


@pytest.mark.parametrize("lengths", [[8000] * 3, [8000, 9000, 7000]])
@pytest.mark.parametrize("loudness", [1, 32767])
def test_a_waveform_is_no_row_of_scores(lengths, loudness):
    model, data = passing_on([1, "time"]), [{"x": speech(length) * loudness} for length in lengths]
    assert quantkit.compare(model, model, data=data).report["check"]["task"] in ("none", "audio")
    with pytest.raises(quantkit.UsageError, match="--max-kl needs probabilities"):
        quantkit.compare(model, model, data=data, max_kl=1)


def test_a_cache_is_no_image():
    net = nets.Net()
    scores = net.Identity(net.input("x", [1, 9, 16]), out="y")
    net.input("state", [1, 2, "past", 16])
    model = net.model(scores)
    data = [{"x": RNG.standard_normal((1, 9, 16), "f"), "state": np.zeros((1, 2, 0, 16), "f")}]
    assert quantkit.compare(model, model, data=data).report["check"]["task"] == "none"


def test_an_image_may_have_a_hundred_boxes_of_each_class():
    left = np.arange(200.0)[:, None] * 20
    truth = Boxes(np.hstack([left, left, left + 10, left + 10]), np.arange(200) % 2, np.linspace(0.9, 0.5, 200))
    precision = AveragePrecision()
    precision.add(best_boxes(truth, suppress=True), truth)
    assert precision.percent() == 100


@pytest.mark.parametrize(("mode", "token"), [("cls_token", 0), ("lasttoken", 3)])
def test_embeddings_are_pooled_as_the_folder_says(tmp_path, mode, token):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True}))
    onnx.save(passing_on([1, 4, 8]), tmp_path / "model.onnx")
    others_flipped = passing_on([1, 4, 8], lambda net, x: net.Mul(x, np.where(np.arange(4) == token, 1.0, -1)[:, None]))
    data = [{"x": RNG.standard_normal((1, 4, 8), "f")} for _ in range(4)]
    report = quantkit.compare(tmp_path / "model.onnx", others_flipped, data=data, task="embed").report
    assert report["check"]["agreement"]["percent"] == 100


def test_masks_are_reduced_where_the_processor_says_so(tmp_path):
    model = passing_on([1, 3, 16, 16])
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "preprocessor_config.json").write_text('{"do_reduce_labels": true, "size": 16, "resample": 0}')
    classes = RNG.integers(3, size=(16, 16))
    for name, pixels in (("images", np.eye(3)[classes] * 255), ("masks", np.tril(classes + 1))):
        (tmp_path / name).mkdir()
        Image.fromarray(np.uint8(pixels)).save(tmp_path / name / "0.png")
    options = {"data": tmp_path / "images", "labels": tmp_path / "masks", "task": "segment"}
    report = quantkit.compare(tmp_path / "model.onnx", model, **options).report
    assert report["accuracy"]["float"]["mean_iou"]["percent"] == 100


def test_the_spread_of_a_gate_is_that_of_its_samples():
    flips = RNG.random(400) < 0.2
    data = [{"x": np.float32([[9, 8 if flip else 1]])} for flip in flips]
    wrong = passing_on([1, 2], lambda net, x: net.Mul(x, [1.0, 1.2]))
    [gate] = quantkit.compare(passing_on([1, 2]), wrong, data=data, min_agreement=50).report["gates"]
    assert gate["spread"] == pytest.approx(100 * flips.std() / 20, rel=0.5)
