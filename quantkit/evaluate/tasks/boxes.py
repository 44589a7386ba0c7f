"""This module holds boxes, and computes their overlaps and mean average precision."""

from dataclasses import dataclass

import numpy as np

from quantkit.core.types import Array

# Ultralytics shows a user the boxes from this score up.
CONFIDENT = 0.25
# These two follow how detectors are validated. Nearly every box counts, since mAP ranks them by score.
_LEAST_SCORE = 0.001
_NMS_OVERLAP = 0.6
# Two boxes are the same detection from this IoU, which is COCO's strict threshold.
_SAME_PLACE = 0.75
# This bounds the time that NMS takes on one image.
_MOST_CANDIDATES = 3000
# pycocotools keeps this many for each class of an image.
_MOST_OF_A_CLASS = 100
# COCO averages precision over these thresholds of IoU and these levels of recall.
_THRESHOLDS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Boxes:
    """Boxes have corners x1, y1, x2, y2. An oriented one is then turned about its centre, by an angle in radians."""

    corners: Array
    classes: Array
    scores: Array
    angles: Array | None = None
    # Labels may mark regions of many objects, in which a detection is neither right nor wrong.
    crowds: "Boxes | None" = None

    def select(self, index: Array) -> "Boxes":
        angles = None if self.angles is None else self.angles[index]
        return Boxes(self.corners[index], self.classes[index], self.scores[index], angles)

    def confident(self) -> "Boxes":
        return self.select(self.scores >= CONFIDENT)


def to_corners(centred: Array) -> Array:
    """Return x1, y1, x2, y2 for rows that start with a centre, a width and a height."""
    half = centred[:, 2:4] / 2
    return np.concatenate([centred[:, :2] - half, centred[:, :2] + half], axis=1)


def best_boxes(boxes: Boxes, suppress: bool) -> Boxes:
    """Return the best boxes of each class by falling score, after non-maximum suppression if `suppress` is set."""
    likely = np.flatnonzero((boxes.scores > _LEAST_SCORE) & np.isfinite(boxes.corners).all(1))
    by_score = likely[np.argsort(-boxes.scores[likely], kind="stable")]
    boxes = boxes.select(by_score[:_MOST_CANDIDATES])
    kept: list[int] = []
    for label in np.unique(boxes.classes):
        of_class = np.flatnonzero(boxes.classes == label)
        if suppress:
            kept.extend(of_class[_survivors(boxes.select(of_class))])
        else:
            kept.extend(of_class[:_MOST_OF_A_CLASS])
    return boxes.select(np.array(sorted(kept), int))


def _survivors(boxes: Boxes) -> list[int]:
    """Return the indices that greedy NMS keeps, of one class's boxes in order of falling score."""
    kept: list[int] = []
    alive = np.arange(len(boxes.scores))
    while len(alive) and len(kept) < _MOST_OF_A_CLASS:
        # Take a batch of the best at a time, since a call for each box would take most of the time.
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
    """Return the IoU of each pair as [first, second]. With `of_first`, divide by the first box's area instead."""
    if first.angles is not None and second.angles is not None:
        return _gaussian_overlaps(first, second)
    width = _shared_length(first.corners, second.corners, axis=0)
    height = _shared_length(first.corners, second.corners, axis=1)
    intersection = width * height
    whole = _areas(first)[:, None] if of_first else np.add.outer(_areas(first), _areas(second)) - intersection
    ratio: Array = intersection / (whole + 1e-9)
    return ratio


def _shared_length(first: Array, second: Array, axis: int) -> Array:
    """Return the length that each pair of boxes has in common along x (axis 0) or y (axis 1)."""
    start = np.maximum.outer(first[:, axis], second[:, axis])
    end = np.minimum.outer(first[:, axis + 2], second[:, axis + 2])
    length: Array = np.maximum(end - start, 0)
    return length


def _areas(boxes: Boxes) -> Array:
    x1, y1, x2, y2 = boxes.corners.T
    areas: Array = (x2 - x1) * (y2 - y1)
    return areas


def _as_gaussians(boxes: Boxes) -> tuple[Array, Array]:
    """Return the mean and the covariance of a uniform distribution over each oriented box."""
    assert boxes.angles is not None
    low = boxes.corners[:, :2].astype(np.float64)
    high = boxes.corners[:, 2:]
    cos = np.cos(boxes.angles, dtype=np.float64)
    sin = np.sin(boxes.angles, dtype=np.float64)
    rotations = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    # A side of zero would make the covariance singular.
    sides = rotations * np.maximum(high - low, 1e-3)[:, None, :]
    # A uniform distribution over a length has a twelfth of its square as variance.
    return (low + high) / 2, sides @ sides.swapaxes(1, 2) / 12


def _gaussian_overlaps(first: Boxes, second: Boxes) -> Array:
    """Return ProbIoU, by which oriented detectors are scored: 1 less the Hellinger distance of boxes as Gaussians."""
    first_centres, first_covariances = _as_gaussians(first)
    second_centres, second_covariances = _as_gaussians(second)
    mean_covariance = (first_covariances[:, None] + second_covariances) / 2
    offset = (first_centres[:, None] - second_centres)[..., None]
    mean_determinant = np.sqrt(np.outer(np.linalg.det(first_covariances), np.linalg.det(second_covariances)))
    position_term = (offset * np.linalg.solve(mean_covariance, offset)).sum((2, 3)) / 8
    shape_term = np.log(np.linalg.det(mean_covariance) / mean_determinant) / 2
    bhattacharyya = np.maximum(position_term + shape_term, 0)
    ratio: Array = 1 - np.sqrt(-np.expm1(-bhattacharyya))
    return ratio


def _hits(found: Boxes, truth: Boxes) -> Array:
    """Return, for each detection and threshold of IoU, whether it claims a true box that no better one has."""
    hits = np.zeros((len(found.scores), len(_THRESHOLDS)), bool)
    if not len(truth.classes):
        return hits
    overlap = overlaps(found, truth) * (found.classes[:, None] == truth.classes)
    free = np.ones((len(_THRESHOLDS), len(truth.classes)), bool)
    levels = np.arange(len(_THRESHOLDS))
    for index in np.flatnonzero(overlap.max(1) >= _THRESHOLDS[0]):
        offered = overlap[index] * free
        choice = offered.argmax(1)
        hits[index] = offered[levels, choice] >= _THRESHOLDS
        free[levels, choice] &= ~hits[index]
    return hits


def _in_a_crowd(found: Boxes, crowds: Boxes | None) -> Array:
    """Return, for each detection and threshold, whether that much of it lies in a crowd of its class."""
    inside = np.zeros((len(found.scores), 1))
    if crowds is not None:
        inside = overlaps(found, crowds, of_first=True) * (found.classes[:, None] == crowds.classes)
    is_inside: Array = inside.max(1, initial=0)[:, None] >= _THRESHOLDS
    return is_inside


@dataclass(frozen=True)
class _ImageResult:
    """An image's result holds all that mAP needs of its detections and its true boxes."""

    # This says whether each detection is right, and whether it counts, as [detections, 2, thresholds].
    marks: Array
    scores: Array
    classes: Array
    true_classes: Array


@dataclass(frozen=True)
class _ClassResult:
    """A class's result holds its detections in all the images, by falling score."""

    marks: Array
    image_of_detection: Array
    image_of_true_box: Array


class AveragePrecision:
    """This computes COCO's mAP, over IoU 0.50 to 0.95 at 101 levels of recall, without keeping any box."""

    def __init__(self) -> None:
        self._images: list[_ImageResult] = []
        # This is cached, since a bootstrap asks for the figure many times.
        self._by_class: list[_ClassResult] | None = None

    def add(self, found: Boxes, truth: Boxes) -> Array:
        """Add one image, and return which of its detections hit, as [detections, thresholds]."""
        hits = _hits(found, truth)
        is_counted = hits | ~_in_a_crowd(found, truth.crowds)
        marks = np.stack([hits, is_counted], 1)
        self._images.append(_ImageResult(marks, found.scores, found.classes.astype(np.int32), truth.classes))
        self._by_class = None
        return hits

    def _class_results(self) -> list[_ClassResult]:
        """Regroup the images' results by class, for the classes that have a true box."""
        if self._by_class is not None:
            return self._by_class
        marks = np.concatenate([image.marks for image in self._images])
        scores = np.concatenate([image.scores for image in self._images])
        classes = np.concatenate([image.classes for image in self._images])
        true_classes = np.concatenate([image.true_classes for image in self._images])
        image_numbers = np.arange(len(self._images))
        image_of_detection = np.repeat(image_numbers, [len(image.classes) for image in self._images])
        image_of_true_box = np.repeat(image_numbers, [len(image.true_classes) for image in self._images])
        by_score = np.argsort(-scores, kind="stable")
        self._by_class = []
        for label in np.unique(true_classes):
            detections = by_score[classes[by_score] == label]
            true_images = image_of_true_box[true_classes == label]
            self._by_class.append(_ClassResult(marks[detections], image_of_detection[detections], true_images))
        return self._by_class

    def percent(self, weights: Array | None = None) -> float | None:
        """Return the mAP with each image counted as often as its weight says, or None if there is nothing to find."""
        weights = np.ones(len(self._images)) if weights is None else weights
        average_precisions = []
        for result in self._class_results():
            true_boxes = weights[result.image_of_true_box].sum()
            if not true_boxes:
                continue
            weighted_marks = result.marks * weights[result.image_of_detection, None, None]
            right, counted = np.cumsum(weighted_marks, axis=0).swapaxes(0, 1)
            # The last row of zeros is the precision at any recall that is never reached.
            precision = np.vstack([right / np.maximum(counted, 1), np.zeros(len(_THRESHOLDS))])
            # COCO interpolates: the precision at a recall is the best at that recall or any higher one.
            interpolated = np.maximum.accumulate(precision[::-1])[::-1]
            for level, recall in enumerate(right.T / true_boxes):
                average_precisions.append(interpolated[np.searchsorted(recall, _RECALLS), level].mean())
        return 100 * float(np.mean(average_precisions)) if average_precisions else None


def unmatched(boxes: Boxes, others: Boxes) -> Array:
    """Return which boxes have none of their class at about their place among the others."""
    alike = overlaps(boxes, others) * (boxes.classes[:, None] == others.classes)
    found: Array = alike.max(1, initial=0) < _SAME_PLACE
    return found
