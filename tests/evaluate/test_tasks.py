"""Each task's figures, against a naive computation."""

import functools
from pathlib import Path

import nets
import numpy as np
import onnx
import pytest
from nets import passing_on
from PIL import Image

import quantkit
from quantkit.evaluate.tasks.statistics import edit_distance

RNG = np.random.default_rng(0)


def noisy(shape, size=1.0):
    noise = size * np.random.default_rng(1).standard_normal(shape[1:])
    return passing_on(shape, lambda net, x: net.Add(x, noise)), noise


def judged(shape, arrays, size=1.0, **options):
    """The check, the float outputs and the disturbed ones."""
    model, noise = noisy(shape, size)
    report = quantkit.compare(passing_on(shape), model, data=[{"x": each} for each in arrays], **options).report
    return report["check"], np.concatenate(arrays), np.concatenate(arrays) + noise


def naive_edits(a, b):
    @functools.cache
    def cost(i, j):
        if not i or not j:
            return i + j
        return min(cost(i - 1, j) + 1, cost(i, j - 1) + 1, cost(i - 1, j - 1) + (a[i - 1] != b[j - 1]))

    return cost(len(a), len(b))


@pytest.mark.parametrize(("shape", "size"), [((1, 512), 1), ((1, 8, 6, 6), 1), ((1, 40, 30), 1), ((1, 3, 32, 32), 0.2)])
def test_outputs_that_show_no_task_get_no_agreement(shape, size):
    check, *_ = judged(shape, np.abs(size * RNG.standard_normal((4, *shape), "f")))
    assert (check["task"], check["agreement"]) == ("none", None)


def test_tokens_are_compared_without_their_padding():
    def tagger(noise):
        net = nets.Net()
        ids, _ = (net.input(name, [1, 6], nets.INT64) for name in ("input_ids", "attention_mask"))
        return net.model(net.Gather(np.eye(5) * 4 + noise, ids, out="logits"))

    swapped = np.zeros((5, 5))
    swapped[[0, 4], 1] = 9
    feed = {"input_ids": np.array([[1, 2, 3, 4, 0, 0]]), "attention_mask": np.array([[1, 1, 1, 1, 0, 0]])}
    check = quantkit.compare(tagger(0), tagger(swapped), data=[feed]).report["check"]
    assert (check["task"], check["agreement"]["percent"], check["agreement"]["count"]) == ("tag", 75, 4)


def test_cosine_and_neighbours():
    vectors = RNG.standard_normal((40, 1, 16), "f")
    check, *sides = judged((1, 16), vectors / np.linalg.norm(vectors, axis=2, keepdims=True), 0.1)
    a, b = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in sides)
    near = [[set(sorted(range(40), key=lambda j: -side[i] @ side[j])[1:11]) for i in range(40)] for side in (a, b)]
    assert check["task"] == "embed" and check["agreement"]["percent"] == pytest.approx(
        100 * (a * b).sum(1).mean(), abs=1e-3
    )
    assert check["agreement"]["neighbours_percent"] == pytest.approx(
        10 * np.mean([len(x & y) for x, y in zip(*near, strict=True)])
    )


def test_mean_iou():
    check, *sides = judged((1, 4, 16, 16), RNG.standard_normal((3, 1, 4, 16, 16), "f"), task="segment")
    a, b = (each.argmax(1) for each in sides)
    naive = np.mean([((a == label) & (b == label)).sum() / ((a == label) | (b == label)).sum() for label in range(4)])
    assert check["agreement"]["percent"] == pytest.approx(100 * naive)


def test_masks_follow_their_images_through_the_letterbox(cli):
    onnx.save(passing_on([1, 1, 32, 32]), "m.onnx")
    for folder, right in (("images", 32), ("masks", 48)):
        Path(folder).mkdir()
        image = Image.new("L", (64, 32))
        image.paste(255, (0, 0, right, 32))
        image.save(f"{folder}/a.png")
    steps = "--scale 1/255 --resize letterbox --pad-side bottom-right --pad-value 0 --interpolation nearest"
    report = cli(f"compare m.onnx m.onnx --data images --labels masks {steps} --json").json
    assert report["accuracy"]["float"]["mean_iou"]["percent"] == pytest.approx(100 * (2 / 3 + 1 / 2) / 2)


def test_edit_distance():
    for a, b in (("".join(RNG.choice(list("abc"), RNG.integers(9))) for _ in "ab") for _ in range(200)):
        assert edit_distance(a, b) == naive_edits(a, b)


def test_ctc_text_against_float_and_the_truth(cli):
    steps = np.eye(6, dtype="f")[[1, 1, 0, 1, 2, 0, 0, 5, 3, 4, 0, 0]]
    onnx.save(passing_on([1, 12, 6], character="a\nb\nc\nd"), "m.onnx")
    onnx.save(passing_on([1, 12, 6], lambda net, x: net.Gather(x, [0, 1, 2, 4, 3, 5], axis=2)), "q.onnx")
    Path("lines").mkdir()
    np.save("lines/one.npy", steps[None])
    Path("truth.txt").write_text("one.npy\taab cdd\n")
    report = cli("compare m.onnx q.onnx --data lines --labels truth.txt --html page.html --json").json
    assert report["check"]["agreement"]["percent"] == pytest.approx(100 - 100 * naive_edits("aab cd", "aab dc") / 6)
    scores = [side["characters"]["percent"] for side in report["accuracy"].values()]
    assert scores == pytest.approx([100 - 100 * naive_edits("aab cdd", each) / 7 for each in ("aab cd", "aab dc")])
    assert "<td>aab <mark>cd</mark></td><td>aab <mark>dc</mark></td>" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("task", "body", "code"), [("detect", "[[0, 0, 9, 9, 0.9, 3]]", 0), ("ctc", "'text'", 0), ("detect", "[[1, 2]]", 1)]
)
def test_a_users_decoder(cli, project, task, body, code):
    Path("mine.py").write_text(f"def decode(outputs):\n    assert outputs['y'].shape == (1, 10)\n    return {body}\n")
    line = f"compare model.onnx model.onnx --data samples.npy --task {task} --postprocess mine.py:decode"
    assert ("standard form" in cli(line, "--min-agreement", 100, code=code).err) == bool(code)


def test_judging_keeps_only_a_few_numbers_a_sample():
    import tracemalloc

    def peak(count):
        feeds = ({"x": RNG.standard_normal((1, 4, 96, 96), "f")} for _ in range(count))
        tracemalloc.start()
        quantkit.compare(passing_on([1, 4, 96, 96]), noisy((1, 4, 96, 96))[0], data=feeds, task="segment")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    few = peak(20)
    assert peak(220) - few < 200 * 4096
