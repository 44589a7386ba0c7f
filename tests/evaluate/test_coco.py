"""Detections against COCO's JSON, and classes that are matched by name."""

import json
from pathlib import Path

import nets
import numpy as np
import onnx
import pytest
from PIL import Image

from quantkit.evaluate.tasks.boxes import AveragePrecision, Boxes

# In the model's 64 by 64 input: corners, score and class.
FOUND = np.float32([[8, 8, 24, 32, 0.9, 2], [40, 16, 56, 48, 0.8, 0], [2, 50, 8, 60, 0.95, 0]])
LINE = "compare model.onnx model.onnx --data photos --scale 1 --resize stretch --json --labels"


@pytest.fixture(autouse=True)
def scene(tmp_path):
    """A model as RT-DETR's authors export it, and a photo of 128 by 32."""
    net = nets.Net()
    nothing = net.Mul(net.ReduceMean(net.input("images", [1, 3, 64, 64]), keepdims=0), 0.0)
    sides = net.Cast(net.Tile(net.input("orig_target_sizes", [1, 2], nets.INT64), [1, 2]), to=nets.FLOAT)
    outputs = [
        nets.info(net.Identity(np.int64(FOUND[None, :, 5]), out="labels"), [1, 3], nets.INT64),
        net.Mul(FOUND[None, :, :4] / 64, sides, out="boxes"),
        net.Add(FOUND[None, :, 4], nothing, out="scores"),
    ]
    onnx.save(net.model(*outputs), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {0: "traffic light", 1: "cat", 2: "dog"}}))
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (128, 32)).save(tmp_path / "photos/a.jpg")


def mean_precision(cli, *more):
    return cli(LINE, *more).json["accuracy"]["float"]["map"]["percent"]


@pytest.mark.parametrize(("has_crowd", "expected"), [(True, 100), (False, 75)])
def test_categories_are_matched_by_name_and_a_crowd_excuses_what_lies_in_it(cli, has_crowd, expected):
    objects = [{"bbox": [16, 4, 32, 12], "category_id": 18}, {"bbox": [80, 8, 32, 16], "category_id": 10}]
    objects += [{"bbox": [0, 20, 40, 12], "category_id": 10, "iscrowd": 1}] * has_crowd
    content = {
        "images": [{"id": 7, "file_name": "val/a.jpg"}],
        "categories": [{"id": 10, "name": "Traffic_Light"}, {"id": 18, "name": "dog"}],
        "annotations": [each | {"image_id": 7} for each in objects],
    }
    Path("coco.json").write_text(json.dumps(content))
    assert mean_precision(cli, "coco.json") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("names.txt", "dog\ntraffic light\nno\n"),
        ("data.yaml", "nc: 3\nnames: [dog, traffic light, no]\n"),
        ("data.yaml", "names:\n  0: dog  # first\n  1: traffic light\n  2: no\n"),
    ],
)
def test_yolo_labels_are_renumbered_by_their_names(cli, name, content):
    Path("labels").mkdir()
    Path("labels/a.txt").write_text("0 0.25 0.3125 0.25 0.375\n1 0.75 0.5 0.25 0.5\n2 0.5 0.5 0.1 0.1\n")
    Path(name).write_text(content)
    assert mean_precision(cli, "labels", "--class-names", name) == pytest.approx(75)
    assert mean_precision(cli, "labels") == 0


def test_a_crowd_of_another_class_excuses_nothing():
    def boxes(rows, **more):
        return Boxes(rows[:, :4], rows[:, 5].astype(int), rows[:, 4], **more)

    precision = AveragePrecision()
    precision.add(boxes(FOUND[[2, 1]]), boxes(FOUND[1:2], crowds=boxes(np.float32([[0, 0, 64, 64, 1, 1]]))))
    assert precision.percent() == pytest.approx(50)
