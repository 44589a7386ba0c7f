"""This module tells apart the layouts in which detectors put out their boxes, by metadata, shapes and values.

The sources are `Detect`, `OBB`, `RTDETRDecoder` and `NMSModel` in Ultralytics, `YOLOXHead.decode_outputs`, and
`post_process_object_detection` of DETR and RT-DETR in transformers.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from quantkit.core.types import Array, Feed
from quantkit.data.generated import is_cache
from quantkit.evaluate.tasks.boxes import Boxes, to_corners
from quantkit.evaluate.tasks.statistics import are_probabilities, log_softmax
from quantkit.evaluate.tasks.task import Evidence

# YOLOX has three feature maps with these strides, and its larger variants four.
_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
# Coordinates up to this are shares of the image, and not pixels.
_LARGEST_SHARE = 2
# A property of boxes must hold for this share of the values, since a few candidates are always odd.
_NEARLY_ALL = 0.9
# Unlike four of a row of probabilities, the four shares of a box often sum past 1, and so past this.
_LARGEST_PROBABILITY_SUM = 1.2
# Most classes are absent from any one box, so the median score lies below this.
_LARGEST_USUAL_SCORE = 0.1


@dataclass(frozen=True)
class BoxLayout:
    """A layout says which outputs hold a detector's boxes, and how to read them."""

    name: str
    outputs: tuple[str, ...]
    # This returns every candidate of one image, from its rows of those outputs and the input's height and width.
    read: Callable[[Sequence[Array], tuple[int, int]], Boxes]
    # In a final layout each object comes once, in rows that a top-k or NMS may have sorted.
    is_final: bool = False


def image_shape(feed: Feed) -> tuple[int, ...] | None:
    """Return the shape of the input that could be a batch of images, as a cache cannot."""
    shapes = (array.shape for name, array in feed.items() if array.ndim == 4 and array.size and not is_cache(name))
    return next(shapes, None)


def image_size(feed: Feed) -> tuple[int, int]:
    """Return the height and width of the image input, or ones where there is none."""
    shape = image_shape(feed) or (1, 1, 1, 1)
    has_channels_last = shape[3] in (1, 3) and shape[1] not in (1, 3)
    return (shape[1], shape[2]) if has_channels_last else (shape[2], shape[3])


def find_layout(evidence: Evidence) -> BoxLayout | None:
    """Return the layout of the model's boxes, or None if it is no detector that is known."""
    if layout := _named_lists(evidence) or _logits_and_boxes(evidence):
        return layout
    name, output = next(iter(evidence.arrays.items()), ("", np.zeros(0)))
    if output.ndim != 3 or output.dtype.kind != "f" or (output.size and are_probabilities(evidence.rows(name))):
        return None
    _, rows, columns = output.shape
    # As a row, a candidate has a box and at least two more values. As a column, it has a box and at least one score.
    if columns >= 6 and (layout := _end_to_end(evidence, name) or _rows_of_scores(evidence, name)):
        return layout
    return _columns_of_scores(evidence, name) if columns > rows >= 5 else None


def _are_scores(values: Array) -> bool:
    """Return whether all the values lie between 0 and 1, but for rounding."""
    return bool(values.size and values.min() >= -1e-3 and values.max() <= 1.001)


def _are_shares(boxes: Array) -> bool:
    """Return whether nearly all coordinates lie between 0 and 1. RF-DETR has no sigmoid, so a few do not."""
    return bool(boxes.size and np.mean((boxes >= -1e-3) & (boxes <= 1.001)) > _NEARLY_ALL)


def _named_lists(evidence: Evidence) -> BoxLayout | None:
    """Recognise the outputs `boxes`, `labels` and `scores`, as the authors of RT-DETR and D-FINE export them."""
    names = ("boxes", "labels", "scores")
    arrays = evidence.arrays
    if not arrays.keys() >= set(names) or [arrays[name].ndim for name in names] != [3, 2, 2]:
        return None

    def read(parts: Sequence[Array], size: tuple[int, int]) -> Boxes:
        corners, labels, scores = parts
        return Boxes(corners, labels.astype(int), scores)

    return BoxLayout("listed", names, read, is_final=True)


def _are_pixels(rows: Array) -> bool:
    """Return whether the first four columns could be the centre, width and height of boxes, in pixels."""
    return bool(rows[:, :4].max() > _LARGEST_SHARE and (rows[:, 2:4] >= 0).mean() > _NEARLY_ALL)


def _best_class(corners: Array, scores: Array, angles: Array | None = None) -> Boxes:
    """Return the boxes, each with the class that it scores highest."""
    return Boxes(corners, scores.argmax(1), scores.max(1), angles)


def _from_shares(centred: Array, size: tuple[int, int]) -> Array:
    """Return corners in pixels, from centres and sizes that are shares of the image."""
    corners: Array = to_corners(centred) * np.tile(size[::-1], 2)
    return corners


def _class_count(evidence: Evidence, after_boxes: Array) -> int:
    """Count the leading columns that are class scores. Mask coefficients, keypoints or an angle may follow them."""
    if evidence.class_names:
        return len(evidence.class_names)
    mask_coefficients = next((output.shape[1] for output in evidence.arrays.values() if output.ndim == 4), 0)
    count = 0
    for column in after_boxes.T[: after_boxes.shape[1] - mask_coefficients]:
        if not _are_scores(column):
            break
        count += 1
    return count


def _has_score_and_class(evidence: Evidence, name: str, rows: Array) -> bool:
    """Return whether the two columns after the box are a score and a class number."""
    scores = rows[:, 4]
    classes = rows[:, 5]
    if not (np.array_equal(classes, np.rint(classes)) and classes.min(initial=0) >= 0):
        return False
    metadata = evidence.metadata
    is_declared = metadata.get("end2end") == "True" or "'nms': True" in metadata.get("args", "")
    if not rows.size:
        return is_declared
    # A column of scores that are exactly 0 is whole too, so a wider row needs metadata or falling scores.
    is_sorted = bool((np.diff(evidence.arrays[name][..., 4]) <= 0).all()) and len(np.unique(scores)) > 2
    return _are_scores(scores) and (is_declared or is_sorted or rows.shape[1] == 6)


def _end_to_end(evidence: Evidence, name: str) -> BoxLayout | None:
    """Recognise rows of box, score and class, as an end-to-end head or an NMS gives them."""
    rows = evidence.rows(name)
    if not _has_score_and_class(evidence, name, rows):
        return None
    has_corners = not rows.size or (rows[:, 2:4] >= rows[:, :2]).mean() > _NEARLY_ALL
    has_shares = not has_corners and rows[:, :4].max() <= _LARGEST_SHARE
    # An oriented box is a centre and a size in pixels, with its angle in a seventh column.
    is_centred_in_pixels = not (has_corners or has_shares)
    is_oriented = rows.shape[1] == 7 and (evidence.metadata.get("task") == "obb" or is_centred_in_pixels)

    def read(parts: Sequence[Array], size: tuple[int, int]) -> Boxes:
        [detections] = parts
        if has_shares:
            corners = _from_shares(detections, size)
        elif is_oriented:
            corners = to_corners(detections)
        else:
            corners = detections[:, :4]
        classes = np.rint(np.nan_to_num(detections[:, 5])).astype(int)
        angles = detections[:, 6] if is_oriented else None
        return Boxes(corners, classes, detections[:, 4], angles)

    return BoxLayout("end-to-end", (name,), read, is_final=True)


def _rows_of_scores(evidence: Evidence, name: str) -> BoxLayout | None:
    """Recognise a row of box and scores for each candidate: RT-DETR, YOLOX before its decoding, or YOLOv5."""
    rows = evidence.rows(name)
    candidate_count = evidence.arrays[name].shape[1]
    class_count = _class_count(evidence, rows[:, 5:])
    if not class_count or not _are_scores(rows[:, 4 : 5 + class_count]):
        return None
    if _are_scores(rows):
        if rows[:, :4].sum(1).max() <= _LARGEST_PROBABILITY_SUM or np.median(rows[:, 4:]) > _LARGEST_USUAL_SCORE:
            return None
        return BoxLayout("rt-detr", (name,), _read_rt_detr, is_final=True)
    if candidate_count <= rows.shape[1]:
        return None

    def with_objectness(candidates: Array, centred: Array) -> Boxes:
        objectness = candidates[:, 4:5]
        return _best_class(to_corners(centred), candidates[:, 5 : 5 + class_count] * objectness)

    input_size = image_size(evidence.feed)
    strides = next((strides for strides in _STRIDES if len(_cells(input_size, strides)) == candidate_count), None)
    # YOLOX gives each centre as an offset from its cell, which is small and sometimes negative.
    if strides and np.abs(np.median(rows[:, :2])) < 2 and rows[:, :2].min() < 0:

        def read_yolox(parts: Sequence[Array], size: tuple[int, int]) -> Boxes:
            [candidates] = parts
            cells = _cells(size, strides)
            centres = candidates[:, :2] + cells[:, :2]
            # The sizes are logarithms, which are capped so that they cannot overflow.
            sizes = np.exp(np.minimum(candidates[:, 2:4], 20))
            return with_objectness(candidates, np.hstack([centres, sizes]) * cells[:, 2:])

        return BoxLayout("yolox", (name,), read_yolox)
    if _are_pixels(rows):
        return BoxLayout("yolov5", (name,), lambda parts, size: with_objectness(parts[0], parts[0]))
    return None


def _read_rt_detr(parts: Sequence[Array], size: tuple[int, int]) -> Boxes:
    [candidates] = parts
    return _best_class(_from_shares(candidates, size), candidates[:, 4:])


@cache
def _cells(size: tuple[int, int], strides: tuple[int, ...]) -> Array:
    """Return the column, row and stride of each cell of each feature map."""
    height, width = size
    cells = []
    for stride in strides:
        rows, columns = np.indices((math.ceil(height / stride), math.ceil(width / stride))).reshape(2, -1)
        cells.append(np.c_[columns, rows, np.full(len(columns), stride)])
    return np.vstack(cells)


def _columns_of_scores(evidence: Evidence, name: str) -> BoxLayout | None:
    """Recognise a column of box and scores for each candidate, as YOLOv8 and YOLO11 give them."""
    rows = evidence.rows(name, 1)
    class_count = _class_count(evidence, rows[:, 4:])
    if not (_are_scores(rows[:, 4 : 4 + class_count]) and _are_pixels(rows)):
        return None
    is_oriented = evidence.metadata.get("task") == "obb"

    def read(parts: Sequence[Array], size: tuple[int, int]) -> Boxes:
        candidates = parts[0].T
        angles = candidates[:, -1] if is_oriented else None
        return _best_class(to_corners(candidates), candidates[:, 4 : 4 + class_count], angles)

    return BoxLayout("yolov8", (name,), read)


def _logits_and_boxes(evidence: Evidence) -> BoxLayout | None:
    """Recognise an output of logits beside one of boxes, as DETR and its successors give them."""
    arrays = {name: array for name, array in evidence.arrays.items() if array.ndim == 3 and array.dtype.kind == "f"}
    boxes_name = next((name for name, array in arrays.items() if array.shape[2] == 4 and _are_shares(array)), None)
    if boxes_name is None:
        return None
    queries = arrays[boxes_name].shape[:2]
    logits_name = next(
        (name for name, array in arrays.items() if name != boxes_name and array.shape[:2] == queries), None
    )
    if logits_name is None or _are_scores(arrays[logits_name]):
        return None
    rows = evidence.rows(logits_name)
    # DETR's last class is "no object", and wins most queries. Its successors score each class by itself.
    last_class_wins = (rows.argmax(1) == rows.shape[1] - 1) & (rows[:, -1] > 0)
    has_no_object_class = np.mean(last_class_wins) > 0.5

    def read(parts: Sequence[Array], size: tuple[int, int]) -> Boxes:
        logits, boxes = parts
        scores = np.exp(log_softmax(logits))[:, :-1] if has_no_object_class else _sigmoid(logits)
        return _best_class(_from_shares(boxes, size), scores)

    return BoxLayout("detr" if has_no_object_class else "rt-detr", (logits_name, boxes_name), read, is_final=True)


def _sigmoid(logits: Array) -> Array:
    """Return the sigmoid by way of tanh, which cannot overflow."""
    scores: Array = 0.5 + 0.5 * np.tanh(logits / 2)
    return scores
