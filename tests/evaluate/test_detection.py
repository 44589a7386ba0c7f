"""One scene, written in every layout, decodes to the same boxes."""

import itertools

import nets
import numpy as np
import pytest
from PIL import Image

import quantkit
from quantkit.data.image_labels import read_outlines
from quantkit.data.preprocessing import Preprocessing
from quantkit.evaluate.tasks.boxes import AveragePrecision, Boxes, overlaps, to_corners
from quantkit.evaluate.tasks.choose import choose_task
from quantkit.evaluate.tasks.task import Evidence

SIDE, CLASSES, ROWS = 64, 3, 84
# Centre, size, score and class.
SCENE = np.array([[20, 12, 16, 10, 0.9, 2], [44, 40, 12, 30, 0.7, 0]], "f")
IMAGE = {"images": np.zeros((1, 3, SIDE, SIDE), "f")}
RNG = np.random.default_rng(0)
NAMES = {"names": str(dict(enumerate("abc")))}


def parts():
    centred, scores = np.tile(np.float32([32, 32, 4, 4]), (ROWS, 1)), RNG.uniform(0, 1e-4, (ROWS, CLASSES))
    centred[:2], scores[[0, 1], SCENE[:, 5].astype(int)] = SCENE[:, :4], SCENE[:, 4]
    return centred, scores


def layouts():
    centred, scores = parts()
    ones, extras = np.ones((ROWS, 1)), RNG.normal(0, 3, (ROWS, 6))
    listed = np.c_[to_corners(centred), scores.max(1), scores.argmax(1)]
    cells = np.array(
        [(x, y, stride) for stride in (8, 16, 32) for y in range(SIDE // stride) for x in range(SIDE // stride)]
    )
    on_grid = np.c_[cells[:, :2] * cells[:, 2:] + RNG.normal(0, 4, (ROWS, 2)), centred[:, 2:]]
    on_grid[:2] = centred[:2]
    raw = np.c_[on_grid[:, :2] / cells[:, 2:] - cells[:, :2], np.log(on_grid[:, 2:] / cells[:, 2:])]
    prototypes = np.zeros((6, 16, 16))
    return {
        "v5": ("yolov5", [np.c_[centred, ones, scores]], {}),
        "v5 segment": ("yolov5", [np.c_[centred, ones, scores, extras], prototypes], {}),
        "v8": ("yolov8", [np.c_[centred, scores].T], {}),
        "v8 segment": ("yolov8", [np.c_[centred, scores, extras].T, prototypes], {}),
        "v8 pose": ("yolov8", [np.c_[centred, scores, 9 * extras].T], {}),
        "v8 obb": ("yolov8", [np.c_[centred, scores, 0.5 * ones].T], NAMES | {"task": "obb"}),
        "v10": ("end-to-end", [listed], {}),
        "nms pose": ("end-to-end", [np.c_[listed, 9 * extras] * (listed[:, 4:5] > 0.25)], NAMES),
        "26 obb": ("end-to-end", [np.c_[centred, listed[:, 4:], 0.5 * ones]], {"task": "obb", "end2end": "True"}),
        "yolox": ("yolox", [np.c_[raw, ones, scores]], {}),
        "rt-detr": ("rt-detr", [np.c_[centred / SIDE, scores]], {}),
        "rt-detr listed": ("end-to-end", [np.c_[centred / SIDE, listed[:, 4:]]], {}),
        "rt-detr logits": ("rt-detr", [np.log(scores / (1 - scores)), centred / SIDE], {}),
        "detr": ("detr", [5 + np.log(np.c_[scores, 1 - scores.sum(1)]), centred / SIDE], {}),
    }


@pytest.mark.parametrize(("layout", "arrays", "metadata"), layouts().values(), ids=layouts())
def test_layouts(layout, arrays, metadata):
    outputs = {f"output{index}": np.float32(each[None]) for index, each in enumerate(arrays)}
    task = choose_task(Evidence([(IMAGE, outputs)], metadata), "auto", False)
    [boxes] = task.decode(outputs, IMAGE)
    found = boxes.confident()
    assert f" {layout} " in task.evidence and (found.angles is not None) == (metadata.get("task") == "obb")
    np.testing.assert_allclose(
        np.c_[found.corners, found.scores, found.classes], np.c_[to_corners(SCENE), SCENE[:, 4:]], atol=1e-3
    )
    tally = task.tally()
    assert tally.add(boxes, boxes, None) == 0 and tally.agreement().percent == 100


def test_rows_that_changed_places_are_matched():
    listed = np.float32(layouts()["v10"][1][0][None])
    shuffled = nets.passing_on(listed.shape, lambda net, x: net.Gather(x, np.arange(ROWS)[::-1], axis=1))
    report = quantkit.compare(nets.passing_on(listed.shape), shuffled, data=[{"x": listed}]).report
    assert (report["check"]["sqnr_db"], report["check"]["agreement"]["percent"], report["ruined"]) == (200, 100, [])


def test_the_overlap_of_oriented_boxes_is_that_of_their_gaussians_on_a_grid():
    rows = np.array([[0, 0, 8, 3, 0.3], [1, 0.5, 6, 4, -0.4]])
    x, y = np.meshgrid(*[np.linspace(-15, 15, 600)] * 2)
    densities = []
    for left, top, width, height, angle in rows:
        along, across = ((x - left) * np.cos(each) + (y - top) * np.sin(each) for each in (angle, angle + np.pi / 2))
        density = np.exp(-6 * ((along / width) ** 2 + (across / height) ** 2))
        densities.append(density / density.sum())
    boxes = Boxes(to_corners(rows), np.zeros(2), np.ones(2), rows[:, 4])
    assert overlaps(boxes, boxes)[0, 1] == pytest.approx(
        1 - np.sqrt(1 - np.sqrt(np.prod(densities, 0)).sum()), abs=1e-4
    )


@pytest.mark.parametrize(
    ("line", "keypoints"),
    [
        ("0 .5 .5 .2 .4", False),
        ("0 .4 .3 .6 .3 .6 .7 .4 .7", False),
        ("0 .5 .5 .2 .4 .1 .1 2 .9 .9 0", False),
        ("0 .5 .5 .2 .4 .1 .1 .9 .9", True),
    ],
)
def test_boxes_outlines_and_poses_as_labels(tmp_path, line, keypoints):
    Image.new("RGB", (10, 10)).save(tmp_path / "a.png")
    (tmp_path / "a.txt").write_text(line)
    [(_, points)] = read_outlines(tmp_path / "a.txt", tmp_path / "a.png", Preprocessing((100, 100)), keypoints)
    assert [*points.min(0), *points.max(0)] == pytest.approx([40, 30, 60, 70])


def test_when_float_finds_nothing_the_advice_is_the_preprocessing():
    output = np.float32(layouts()["v5"][1][0][None] * [1, 1, 1, 1, 0.1, 1, 1, 1])
    model = nets.passing_on(output.shape)
    with pytest.raises(quantkit.GateError, match=r"finds nothing in these samples. Check the preprocessing"):
        quantkit.compare(model, model, data=[{"x": output}], min_agreement=50)


def test_map_is_that_of_a_naive_count():
    def scene(count):
        return Boxes(
            to_corners(RNG.uniform([18, 18, 16, 16], [22, 22, 24, 24], (count, 4))),
            RNG.integers(2, size=count),
            np.sort(RNG.random(count))[::-1],
        )

    def iou(a, b):
        shared = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
        return shared / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - shared)

    images, precision, naive = [(scene(6), scene(4)) for _ in range(5)], AveragePrecision(), []
    for label, least in itertools.product((0, 1), np.linspace(0.5, 0.95, 10)):
        guesses = []
        for found, truth in images:
            free = list(truth.corners[truth.classes == label])
            for box, score in zip(
                found.corners[found.classes == label], found.scores[found.classes == label], strict=True
            ):
                free.sort(key=lambda other, box=box: iou(box, other))
                guesses.append((score, hit := bool(free) and iou(box, free[-1]) >= least))
                free = free[:-1] if hit else free
        right = np.cumsum([hit for _, hit in sorted(guesses, reverse=True)])
        recalls, precisions = (
            right / sum((truth.classes == label).sum() for _, truth in images),
            right / np.arange(1, len(right) + 1),
        )
        naive += [precisions[recalls >= recall].max(initial=0) for recall in np.linspace(0, 1, 101)]
    for image in images:
        precision.add(*image)
    assert 5 < precision.percent() == pytest.approx(100 * np.mean(naive))
