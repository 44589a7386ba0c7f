"""Detections from the YOLO output layouts, and their mean average precision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from quantkit.core.types import Array

DetectorLayout = Literal["yolov5", "yolov8", "end-to-end"]
CONFIDENT = 0.25
_LEAST_SCORE, _NMS_OVERLAP, _MOST_CANDIDATES, _MOST_DETECTIONS = 0.001, 0.6, 3000, 100
_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Boxes:
    """Corners as x1, y1, x2, y2."""

    corners: Array
    classes: Array
    scores: Array

    def select(self, index: Array) -> "Boxes":
        return Boxes(self.corners[index], self.classes[index], self.scores[index])

    def confident(self) -> "Boxes":
        return self.select(self.scores >= CONFIDENT)


def to_corners(centred: Array) -> Array:
    half = centred[:, 2:4] / 2
    return np.concatenate([centred[:, :2] - half, centred[:, :2] + half], axis=1)


def candidates(output: Array, layout: DetectorLayout, class_count: int | None) -> Boxes:
    """Every row of one image's output as a box."""
    rows = (output.T if layout == "yolov8" else output).astype(np.float32, copy=False)
    if layout == "end-to-end":
        # RT-DETR gives centres and sizes in the same six columns.
        cornered = (rows[:, 2:4] >= rows[:, :2]).mean() > 0.9 or rows[:, :4].max(initial=0) > 2
        return Boxes(rows[:, :4] if cornered else to_corners(rows), np.rint(rows[:, 5]).astype(int), rows[:, 4])
    scores = rows[:, 4 if layout == "yolov8" else 5 :][:, :class_count]
    classes = scores.argmax(1)
    best = scores[np.arange(len(rows)), classes]
    return Boxes(to_corners(rows), classes, best if layout == "yolov8" else best * rows[:, 4])


def detect(output: Array, layout: DetectorLayout, class_count: int | None) -> Boxes:
    """The best boxes of one image, by falling score, after suppression within each class."""
    boxes = candidates(output, layout, class_count)
    likely = np.flatnonzero(boxes.scores > _LEAST_SCORE)
    boxes = boxes.select(likely[np.argsort(-boxes.scores[likely], kind="stable")[:_MOST_CANDIDATES]])
    alive, kept = np.ones(len(boxes.scores), bool), list[int]()
    while alive.any() and len(kept) < _MOST_DETECTIONS:
        kept.append(best := int(alive.argmax()))
        if layout != "end-to-end":
            rivals = np.flatnonzero(alive & (boxes.classes == boxes.classes[best]))
            alive[rivals] = overlaps(boxes.corners[best : best + 1], boxes.corners[rivals])[0] < _NMS_OVERLAP
        alive[best] = False
    return boxes.select(np.array(kept, int))


def overlaps(a: Array, b: Array) -> Array:
    """Intersection over union, for each pair."""
    width, height = (
        np.maximum(np.minimum.outer(a[:, side + 2], b[:, side + 2]) - np.maximum.outer(a[:, side], b[:, side]), 0)
        for side in (0, 1)
    )
    area_a, area_b = ((each[:, 2] - each[:, 0]) * (each[:, 3] - each[:, 1]) for each in (a, b))
    ratio: Array = width * height / (np.add.outer(area_a, area_b) - width * height + 1e-9)
    return ratio


def _hits(found: Boxes, truth: Boxes) -> Array:
    """For each detection and overlap threshold, whether it claims a true box that is still free."""
    hits = np.zeros((len(found.scores), len(_THRESHOLDS)), bool)
    if not len(truth.classes):
        return hits
    overlap = overlaps(found.corners, truth.corners) * (found.classes[:, None] == truth.classes)
    free, levels = np.ones((len(_THRESHOLDS), len(truth.classes)), bool), np.arange(len(_THRESHOLDS))
    for index in np.flatnonzero(overlap.max(1) >= _THRESHOLDS[0]):
        offered = overlap[index] * free
        choice = offered.argmax(1)
        hits[index] = offered[levels, choice] >= _THRESHOLDS
        free[levels, choice] &= ~hits[index]
    return hits


class AveragePrecision:
    """mAP over overlaps 0.50 to 0.95, with 101 recall points. Matching is done once, so resampling is cheap."""

    def __init__(self, found: Sequence[Boxes], truth: Sequence[Boxes]) -> None:
        self.images = len(found)
        hits = np.concatenate([_hits(*pair) for pair in zip(found, truth, strict=True)])
        scores, classes = (np.concatenate([getattr(each, part) for each in found]) for part in ("scores", "classes"))
        image_of, true_image_of = (
            np.repeat(np.arange(self.images), [len(each.classes) for each in side]) for side in (found, truth)
        )
        true_classes, order = np.concatenate([each.classes for each in truth]), np.argsort(-scores, kind="stable")
        self._classes = []
        for label in np.unique(true_classes):
            own = order[classes[order] == label]
            self._classes.append((hits[own], image_of[own], true_image_of[true_classes == label]))

    def percent(self, weights: Array | None = None) -> float | None:
        """With each image counted as often as its weight says. None where there is nothing to find."""
        weights = np.ones(self.images) if weights is None else weights
        precisions = []
        for hits, images, true_images in self._classes:
            if not (wanted := weights[true_images].sum()):
                continue
            right = np.cumsum(hits * weights[images, None], axis=0)
            precision = np.vstack(
                [right / np.maximum(np.cumsum(weights[images]), 1)[:, None], np.zeros(len(_THRESHOLDS))]
            )
            best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
            precisions += [
                best_from_here[np.searchsorted(recall, _RECALLS), level].mean()
                for level, recall in enumerate(right.T / wanted)
            ]
        return 100 * float(np.mean(precisions)) if precisions else None
