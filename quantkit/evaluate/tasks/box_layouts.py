"""The layouts in which detectors put out their boxes, told apart by metadata, shapes and values.

The sources are `Detect`, `OBB`, `RTDETRDecoder` and `NMSModel` in Ultralytics, `YOLOXHead.decode_outputs`, and
`post_process_object_detection` of DETR and RT-DETR in transformers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from quantkit.core.types import Array, Feed
from quantkit.data.generated import is_cache
from quantkit.evaluate.tasks.boxes import Boxes, to_corners
from quantkit.evaluate.tasks.statistics import are_probabilities, log_softmax
from quantkit.evaluate.tasks.task import Evidence

_STRIDES = ((8, 16, 32), (8, 16, 32, 64))
# Coordinates up to this are shares of the image, and not pixels.
_LARGEST_SHARE = 2


@dataclass(frozen=True)
class BoxLayout:
    name: str
    outputs: tuple[str, ...]
    # Every candidate of one image, from its rows of those outputs and the input's height and width.
    read: Callable[[Sequence[Array], tuple[int, int]], Boxes]
    # Whether each object comes once, in rows that a top-k or NMS may have sorted.
    is_final: bool = False


def image_shape(feed: Feed) -> tuple[int, ...] | None:
    """That of the input that could be a batch of images, as a cache cannot."""
    shapes = (array.shape for name, array in feed.items() if array.ndim == 4 and array.size and not is_cache(name))
    return next(shapes, None)


def image_size(feed: Feed) -> tuple[int, int]:
    """The height and width of the image input, or ones where there is none."""
    shape = image_shape(feed) or (1, 1, 1, 1)
    return (shape[1], shape[2]) if shape[3] in (1, 3) and shape[1] not in (1, 3) else (shape[2], shape[3])


def find_layout(evidence: Evidence) -> BoxLayout | None:
    if several := _named_lists(evidence) or _logits_and_boxes(evidence):
        return several
    name, output = next(iter(evidence.arrays.items()), ("", np.zeros(0)))
    if output.ndim != 3 or output.dtype.kind != "f" or (output.size and are_probabilities(evidence.rows(name))):
        return None
    if output.shape[2] >= 6 and (found := _listed(evidence, name) or _rows_of_scores(evidence, name)):
        return found
    return _columns_of_scores(evidence, name) if output.shape[2] > output.shape[1] >= 5 else None


def _are_scores(values: Array) -> bool:
    return bool(values.size and values.min() >= -1e-3 and values.max() <= 1.001)


def _are_shares(boxes: Array) -> bool:
    """A head with no sigmoid, as RF-DETR's, puts a few boxes past the image's edge."""
    return bool(boxes.size and np.mean((boxes >= -1e-3) & (boxes <= 1.001)) > 0.9)


def _named_lists(evidence: Evidence) -> BoxLayout | None:
    """RT-DETR and D-FINE, as their authors export them."""
    names, arrays = ("boxes", "labels", "scores"), evidence.arrays
    if not arrays.keys() >= set(names) or [arrays[name].ndim for name in names] != [3, 2, 2]:
        return None
    return BoxLayout("listed", names, lambda parts, size: Boxes(parts[0], parts[1].astype(int), parts[2]), True)


def _are_pixels(rows: Array) -> bool:
    return bool(rows[:, :4].max() > _LARGEST_SHARE and (rows[:, 2:4] >= 0).mean() > 0.9)


def _best_class(corners: Array, scores: Array, angles: Array | None = None) -> Boxes:
    return Boxes(corners, scores.argmax(1), scores.max(1), angles)


def _from_shares(centred: Array, size: tuple[int, int]) -> Array:
    corners: Array = to_corners(centred) * np.tile(size[::-1], 2)
    return corners


def _class_count(evidence: Evidence, after_boxes: Array) -> int:
    """Mask coefficients, keypoints or an angle may follow the scores."""
    if evidence.class_names:
        return len(evidence.class_names)
    prototypes = next((each.shape[1] for each in evidence.arrays.values() if each.ndim == 4), 0)
    scores = [_are_scores(column) for column in after_boxes.T[: after_boxes.shape[1] - prototypes]]
    return [*scores, False].index(False)


def _listed(evidence: Evidence, name: str) -> BoxLayout | None:
    """Rows of box, score and class, from an end-to-end head or NMS."""
    rows, oriented = evidence.rows(name), evidence.metadata.get("task") == "obb"
    whole = np.array_equal(rows[:, 5], np.rint(rows[:, 5])) and rows[:, 5].min(initial=0) >= 0
    # Scores of exactly 0 are whole numbers too, so a wide row needs a class above 1, or falling scores, or metadata.
    falling = bool((np.diff(evidence.arrays[name][..., 4]) <= 0).all()) and len(np.unique(rows[:, 4])) > 2
    told = evidence.metadata.get("end2end") == "True" or "'nms': True" in evidence.metadata.get("args", "")
    if not (
        whole
        and (not rows.size or _are_scores(rows[:, 4]))
        and (told or (rows.size and (falling or rows.shape[1] == 6)))
    ):
        return None
    cornered = not rows.size or (rows[:, 2:4] >= rows[:, :2]).mean() > 0.9
    shares = not cornered and rows[:, :4].max() <= _LARGEST_SHARE
    oriented = rows.shape[1] == 7 and (oriented or not (cornered or shares))

    def read(parts: Sequence[Array], size: tuple[int, int]) -> Boxes:
        [own] = parts
        corners = _from_shares(own, size) if shares else to_corners(own) if oriented else own[:, :4]
        return Boxes(corners, np.rint(np.nan_to_num(own[:, 5])).astype(int), own[:, 4], own[:, 6] if oriented else None)

    return BoxLayout("end-to-end", (name,), read, is_final=True)


def _rows_of_scores(evidence: Evidence, name: str) -> BoxLayout | None:
    """A row a candidate: YOLOv5, YOLOX before its decoding, or RT-DETR."""
    rows, candidates = evidence.rows(name), evidence.arrays[name].shape[1]
    count = _class_count(evidence, rows[:, 5:])
    if not count or not _are_scores(rows[:, 4 : 5 + count]):
        return None
    if _are_scores(rows):
        # Unlike four of a row of probabilities, a box often sums past 1.
        if rows[:, :4].sum(1).max() <= 1.2 or np.median(rows[:, 4:]) > 0.1:
            return None
        return BoxLayout(
            "rt-detr", (name,), lambda parts, size: _best_class(_from_shares(parts[0], size), parts[0][:, 4:]), True
        )
    if candidates <= rows.shape[1]:
        return None

    def with_objectness(own: Array, centred: Array) -> Boxes:
        return _best_class(to_corners(centred), own[:, 5 : 5 + count] * own[:, 4:5])

    strides = next((each for each in _STRIDES if len(_cells(image_size(evidence.feed), each)) == candidates), None)
    if strides and np.abs(np.median(rows[:, :2])) < 2 and rows[:, :2].min() < 0:

        def read(parts: Sequence[Array], size: tuple[int, int]) -> Boxes:
            [own], cells = parts, _cells(size, strides)
            return with_objectness(
                own, np.hstack([own[:, :2] + cells[:, :2], np.exp(np.minimum(own[:, 2:4], 20))]) * cells[:, 2:]
            )

        return BoxLayout("yolox", (name,), read)
    return (
        BoxLayout("yolov5", (name,), lambda parts, size: with_objectness(parts[0], parts[0]))
        if _are_pixels(rows)
        else None
    )


@cache
def _cells(size: tuple[int, int], strides: tuple[int, ...]) -> Array:
    """The column, row and stride of each cell of each grid."""
    grids = (np.indices((-(-size[0] // stride), -(-size[1] // stride))).reshape(2, -1) for stride in strides)
    return np.vstack([np.c_[xs, ys, np.full(len(xs), stride)] for (ys, xs), stride in zip(grids, strides, strict=True)])


def _columns_of_scores(evidence: Evidence, name: str) -> BoxLayout | None:
    """A column a candidate: YOLOv8 and 11."""
    rows, oriented = evidence.rows(name, 1), evidence.metadata.get("task") == "obb"
    count = _class_count(evidence, rows[:, 4:])
    if not (_are_scores(rows[:, 4 : 4 + count]) and _are_pixels(rows)):
        return None

    def read(parts: Sequence[Array], size: tuple[int, int]) -> Boxes:
        own = parts[0].T
        return _best_class(to_corners(own), own[:, 4 : 4 + count], own[:, -1] if oriented else None)

    return BoxLayout("yolov8", (name,), read)


def _logits_and_boxes(evidence: Evidence) -> BoxLayout | None:
    """DETR's last class is "no object", and wins most queries. Its successors score each class by itself."""
    arrays = {name: each for name, each in evidence.arrays.items() if each.ndim == 3 and each.dtype.kind == "f"}
    boxes = next((name for name, each in arrays.items() if each.shape[2] == 4 and _are_shares(each)), None)
    alike = (
        name for name, each in arrays.items() if boxes and name != boxes and each.shape[:2] == arrays[boxes].shape[:2]
    )
    if boxes is None or (logits := next(alike, None)) is None or _are_scores(arrays[logits]):
        return None
    rows = evidence.rows(logits)
    has_no_object = np.mean((rows.argmax(1) == rows.shape[1] - 1) & (rows[:, -1] > 0)) > 0.5

    def read(parts: Sequence[Array], size: tuple[int, int]) -> Boxes:
        scores = np.exp(log_softmax(parts[0]))[:, :-1] if has_no_object else 0.5 + 0.5 * np.tanh(parts[0] / 2)
        return _best_class(_from_shares(parts[1], size), scores)

    return BoxLayout("detr" if has_no_object else "rt-detr", (logits, boxes), read, is_final=True)
