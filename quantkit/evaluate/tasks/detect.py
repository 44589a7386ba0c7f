"""This task finds boxes around objects.

The standard form is rows of x1, y1, x2, y2, score and class, in the input's pixels.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from quantkit.core.types import Array, Feed, Outputs
from quantkit.evaluate.tasks.box_layouts import BoxLayout, find_layout, image_size
from quantkit.evaluate.tasks.boxes import CONFIDENT, AveragePrecision, Boxes, best_boxes
from quantkit.evaluate.tasks.statistics import resampled_score
from quantkit.evaluate.tasks.task import POSTPROCESSED, Decoder, Evidence, LabelKind, Task
from quantkit.report.verdict import Agreement, Measure, Score, Sides


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    """Return the task if the outputs have a known detector's layout. Asking for it changes nothing."""
    layout = find_layout(evidence)
    if layout is None:
        return None

    def decode(outputs: Outputs, feed: Feed) -> list[Boxes]:
        return [best_boxes(boxes, not layout.is_final) for boxes in _candidates(layout, outputs, feed)]

    feed, outputs = evidence.runs[0]
    if _candidates(layout, outputs, feed)[0].angles is not None:
        labels = LabelKind.ORIENTED_BOXES
    elif evidence.metadata.get("task") == "pose":
        labels = LabelKind.POSES
    else:
        labels = LabelKind.BOXES
    align = partial(_aligned, layout) if layout.is_final else None
    why = f"its output has the {layout.name} layout"
    return Task("detect", why, decode, partial(_Tally, layout.name), labels, align=align, outputs=layout.outputs)


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    def boxes(result: Any) -> Boxes:
        rows = np.asarray(result, np.float32)
        if rows.size and rows.shape[-1] != 6:
            raise ValueError("each row must be x1, y1, x2, y2, score, class")
        rows = rows.reshape(-1, 6)
        return best_boxes(Boxes(rows[:, :4], rows[:, 5].astype(int), rows[:, 4]), suppress=False)

    def decode(outputs: Outputs, feed: Feed) -> list[Boxes]:
        return list(map(boxes, results(outputs, feed)))

    return Task("detect", POSTPROCESSED, decode, partial(_Tally, "postprocess"), LabelKind.BOXES)


def _candidates(layout: BoxLayout, outputs: Outputs, feed: Feed) -> list[Boxes]:
    """Return all the boxes of each image in a batch, before any are suppressed."""
    batches = (outputs[name].astype(np.float32, copy=False) for name in layout.outputs)
    return [layout.read(parts, image_size(feed)) for parts in zip(*batches, strict=True)]


def _aligned(layout: BoxLayout, expected: Outputs, actual: Outputs, feed: Feed) -> tuple[Outputs, Outputs]:
    """Keep float's confident rows, or else its best, and put the quantized model's nearest row beside each.

    The other rows are left out, because the tail of a top-k is mere chance.
    """
    float_rows = []
    quantized_rows = []
    for before, after in zip(_candidates(layout, expected, feed), _candidates(layout, actual, feed), strict=True):
        if not len(before.scores) or not len(after.scores):
            return expected, actual
        kept = np.flatnonzero(before.scores >= min(CONFIDENT, before.scores.max()))
        # Corners are measured against the largest coordinate, so that they weigh about as much as scores and classes.
        extent = max(np.abs(before.corners).max(), 1e-6)
        distance = np.abs(before.corners[kept, None] - after.corners).sum(-1) / extent
        is_other_class = before.classes[kept, None] != after.classes
        distance += np.abs(before.scores[kept, None] - after.scores) + is_other_class
        float_rows.append(kept)
        quantized_rows.append(distance.argmin(1))
    return _with_rows(layout, expected, float_rows), _with_rows(layout, actual, quantized_rows)


def _with_rows(layout: BoxLayout, outputs: Outputs, rows_by_image: list[Array]) -> Outputs:
    """Return the outputs, with those of the layout cut down to the given rows of each image."""
    selected = dict(outputs)
    for name in layout.outputs:
        selected[name] = np.concatenate([outputs[name][image, rows] for image, rows in enumerate(rows_by_image)])
    return selected


class _Tally:
    """The tally takes float's confident boxes as the truth for an mAP, and also scores both models on the labels."""

    def __init__(self, layout: str) -> None:
        self._layout = layout
        self._float_detections = 0
        self._quantized_detections = 0
        self._labelled = 0
        self._against_float = AveragePrecision()
        self._against_labels = (AveragePrecision(), AveragePrecision())

    def add(self, expected: Boxes, actual: Boxes, label: Boxes | None) -> float:
        truth = expected.confident()
        is_confident = actual.scores >= CONFIDENT
        self._float_detections += len(truth.scores)
        self._quantized_detections += int(is_confident.sum())
        # Each detection gets the share of the thresholds at which it hits.
        hits = self._against_float.add(actual, truth).mean(1)
        if label is not None:
            self._labelled += 1
            for precision, boxes in zip(self._against_labels, (expected, actual), strict=True):
                precision.add(boxes, label)
        missed = len(truth.scores) - hits.sum()
        invented = ((hits == 0) & is_confident).sum()
        return float(missed + invented) / (len(truth.scores) + 1)

    def agreement(self) -> Agreement:
        return Agreement(
            Measure.DETECTION,
            self._against_float.percent(),
            layout=self._layout,
            float_detections=self._float_detections,
            quantized_detections=self._quantized_detections,
        )

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        if not self._labelled:
            return None
        return Sides(*(resampled_score("map", side.percent, self._labelled) for side in self._against_labels))
