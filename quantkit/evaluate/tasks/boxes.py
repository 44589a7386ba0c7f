"""Boxes, their overlaps, and mean average precision."""

from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array

CONFIDENT = 0.25
# As detectors are validated: nearly every box counts, since mAP ranks them by score.
_LEAST_SCORE = 0.001
_NMS_OVERLAP = 0.6
_SAME_PLACE = 0.75
_MOST_CANDIDATES = 3000
# pycocotools keeps this many for each class of an image.
_MOST_OF_A_CLASS = 100
_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Boxes:
    """Corners as x1, y1, x2, y2. An oriented box is then turned about its centre, by an angle in radians."""

    corners: Array
    classes: Array
    scores: Array
    angles: Array | None = None
    # Of labels: regions of many objects, in which a detection is neither right nor wrong.
    crowds: "Boxes | None" = None

    def select(self, index: Array) -> "Boxes":
        angles = None if self.angles is None else self.angles[index]
        return Boxes(self.corners[index], self.classes[index], self.scores[index], angles)

    def confident(self) -> "Boxes":
        return self.select(self.scores >= CONFIDENT)


def to_corners(centred: Array) -> Array:
    half = centred[:, 2:4] / 2
    return np.concatenate([centred[:, :2] - half, centred[:, :2] + half], axis=1)


def best_boxes(boxes: Boxes, suppress: bool) -> Boxes:
    """By falling score, and if asked after suppression within each class."""
    likely = np.flatnonzero((boxes.scores > _LEAST_SCORE) & np.isfinite(boxes.corners).all(1))
    boxes = boxes.select(likely[np.argsort(-boxes.scores[likely], kind="stable")[:_MOST_CANDIDATES]])
    kept: list[int] = []
    for label in np.unique(boxes.classes):
        own = np.flatnonzero(boxes.classes == label)
        kept.extend(own[_survivors(boxes.select(own))] if suppress else own[:_MOST_OF_A_CLASS])
    return boxes.select(np.array(sorted(kept), int))


def _survivors(boxes: Boxes) -> list[int]:
    """Of one class's boxes, by falling score, those that no better one overlaps."""
    kept: list[int] = []
    alive = np.arange(len(boxes.scores))
    while len(alive) and len(kept) < _MOST_OF_A_CLASS:
        # A batch of the best at a time, since a call for each box would take most of the time.
        rows = alive[:_MOST_OF_A_CLASS]
        is_clear = overlaps(boxes.select(rows), boxes.select(alive)) < _NMS_OVERLAP
        is_alive = np.ones(len(alive), bool)
        for place, index in enumerate(rows):
            if is_alive[place]:
                kept.append(index)
                is_alive &= is_clear[place]
        alive = alive[len(rows) :][is_alive[len(rows) :]]
    return kept[:_MOST_OF_A_CLASS]


def overlaps(first: Boxes, second: Boxes, of_first: bool = False) -> Array:
    """Intersection over union, or over the first box's area, for each pair."""
    if first.angles is not None and second.angles is not None:
        return _gaussian_overlaps(first, second)
    a, b = first.corners, second.corners
    width, height = (
        np.maximum(np.minimum.outer(a[:, side + 2], b[:, side + 2]) - np.maximum.outer(a[:, side], b[:, side]), 0)
        for side in (0, 1)
    )
    area_a, area_b = ((each[:, 2] - each[:, 0]) * (each[:, 3] - each[:, 1]) for each in (a, b))
    whole = area_a[:, None] if of_first else np.add.outer(area_a, area_b) - width * height
    ratio: Array = width * height / (whole + 1e-9)
    return ratio


def _gaussian_overlaps(first: Boxes, second: Boxes) -> Array:
    """ProbIoU, by which oriented detectors are scored: 1 less the Hellinger distance of the boxes as Gaussians."""

    def gaussians(boxes: Boxes) -> tuple[Array, Array]:
        assert boxes.angles is not None
        low, high = boxes.corners[:, :2].astype(np.float64), boxes.corners[:, 2:]
        cos, sin = np.cos(boxes.angles, dtype=np.float64), np.sin(boxes.angles, dtype=np.float64)
        axes = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1) * np.maximum(high - low, 1e-3)[:, None, :]
        return (low + high) / 2, axes @ axes.swapaxes(1, 2) / 12

    (centre_a, spread_a), (centre_b, spread_b) = gaussians(first), gaussians(second)
    mean, apart = (spread_a[:, None] + spread_b) / 2, (centre_a[:, None] - centre_b)[..., None]
    sizes = np.sqrt(np.outer(np.linalg.det(spread_a), np.linalg.det(spread_b)))
    distance = (apart * np.linalg.solve(mean, apart)).sum((2, 3)) / 8 + np.log(np.linalg.det(mean) / sizes) / 2
    ratio: Array = 1 - np.sqrt(-np.expm1(-np.maximum(distance, 0)))
    return ratio


def _hits(found: Boxes, truth: Boxes) -> Array:
    """For each detection and overlap threshold, whether it claims a true box that is still free."""
    hits = np.zeros((len(found.scores), len(_THRESHOLDS)), bool)
    if not len(truth.classes):
        return hits
    overlap = overlaps(found, truth) * (found.classes[:, None] == truth.classes)
    free, levels = np.ones((len(_THRESHOLDS), len(truth.classes)), bool), np.arange(len(_THRESHOLDS))
    for index in np.flatnonzero(overlap.max(1) >= _THRESHOLDS[0]):
        offered = overlap[index] * free
        choice = offered.argmax(1)
        hits[index] = offered[levels, choice] >= _THRESHOLDS
        free[levels, choice] &= ~hits[index]
    return hits


def _in_a_crowd(found: Boxes, crowds: Boxes | None) -> Array:
    inside = np.zeros((len(found.scores), 1))
    if crowds is not None:
        inside = overlaps(found, crowds, of_first=True) * (found.classes[:, None] == crowds.classes)
    each: Array = inside.max(1, initial=0)[:, None] >= _THRESHOLDS
    return each


class AveragePrecision:
    """mAP over overlaps 0.50 to 0.95, with 101 recall points. Of an image, only which detections hit is kept."""

    def __init__(self) -> None:
        self._images: list[tuple[Array, Array, Array, Array]] = []
        self._by_class: list[tuple[Array, Array, Array]] | None = None

    def add(self, found: Boxes, truth: Boxes) -> Array:
        """Returns the image's hits."""
        hits = _hits(found, truth)
        # At each threshold, whether a detection is right, and whether it counts at all.
        marks = np.stack([hits, hits | ~_in_a_crowd(found, truth.crowds)], 1)
        self._images.append((marks, found.scores, found.classes.astype(np.int32), truth.classes))
        self._by_class = None
        return hits

    def _classes(self) -> list[tuple[Array, Array, Array]]:
        if self._by_class is None:
            hits, scores, classes, true_classes = map(np.concatenate, zip(*self._images, strict=True))
            image_of, true_image_of = (
                np.repeat(np.arange(len(self._images)), [len(image[part]) for image in self._images]) for part in (2, 3)
            )
            order = np.argsort(-scores, kind="stable")
            own = {label: order[classes[order] == label] for label in np.unique(true_classes)}
            self._by_class = [
                (hits[each], image_of[each], true_image_of[true_classes == label]) for label, each in own.items()
            ]
        return self._by_class

    def percent(self, weights: Array | None = None) -> float | None:
        """With each image counted as often as its weight says. None where there is nothing to find."""
        weights = np.ones(len(self._images)) if weights is None else weights
        precisions = []
        for marks, images, true_images in self._classes():
            if not (wanted := weights[true_images].sum()):
                continue
            right, counted = np.cumsum(marks * weights[images, None, None], axis=0).swapaxes(0, 1)
            precision = np.vstack([right / np.maximum(counted, 1), np.zeros(len(_THRESHOLDS))])
            best_from_here = np.maximum.accumulate(precision[::-1])[::-1]
            precisions += [
                best_from_here[np.searchsorted(recall, _RECALLS), level].mean()
                for level, recall in enumerate(right.T / wanted)
            ]
        return 100 * float(np.mean(precisions)) if precisions else None


def unmatched(boxes: Boxes, others: Boxes) -> Array:
    """Which boxes have none of their class at about their place among the others."""
    alike = overlaps(boxes, others) * (boxes.classes[:, None] == others.classes)
    found: Array = alike.max(1, initial=0) < _SAME_PLACE
    return found
