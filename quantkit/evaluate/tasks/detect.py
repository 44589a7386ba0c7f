"""Boxes around objects. The standard form is rows of x1, y1, x2, y2, score and class, in the input's pixels."""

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
    layout = find_layout(evidence)
    if layout is None:
        return None

    def decode(outputs: Outputs, feed: Feed) -> list[Boxes]:
        return [best_boxes(boxes, not layout.is_final) for boxes in _candidates(layout, outputs, feed)]

    feed, outputs = evidence.runs[0]
    if _candidates(layout, outputs, feed)[0].angles is not None:
        labels = LabelKind.ORIENTED_BOXES
    else:
        labels = LabelKind.POSES if evidence.metadata.get("task") == "pose" else LabelKind.BOXES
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
    batches = (outputs[name].astype(np.float32, copy=False) for name in layout.outputs)
    return [layout.read(parts, image_size(feed)) for parts in zip(*batches, strict=True)]


def _aligned(layout: BoxLayout, expected: Outputs, actual: Outputs, feed: Feed) -> tuple[Outputs, Outputs]:
    """Float's confident rows, or else its best, each beside the nearest row. The tail of a top-k is mere chance."""
    chosen: tuple[list[Array], list[Array]] = [], []
    for before, after in zip(_candidates(layout, expected, feed), _candidates(layout, actual, feed), strict=True):
        if not len(before.scores) or not len(after.scores):
            return expected, actual
        kept = np.flatnonzero(before.scores >= min(CONFIDENT, before.scores.max()))
        apart = np.abs(before.corners[kept, None] - after.corners).sum(-1) / max(np.abs(before.corners).max(), 1e-6)
        apart += np.abs(before.scores[kept, None] - after.scores) + (before.classes[kept, None] != after.classes)
        chosen[0].append(kept)
        chosen[1].append(apart.argmin(1))

    def picked(outputs: Outputs, rows: list[Array]) -> Outputs:
        own = {
            name: np.concatenate([outputs[name][image, each] for image, each in enumerate(rows)])
            for name in layout.outputs
        }
        return {**outputs, **own}

    return picked(expected, chosen[0]), picked(actual, chosen[1])


class _Tally:
    def __init__(self, layout: str) -> None:
        self._layout, self._found, self._labelled = layout, [0, 0], 0
        self._against_float, self._against_labels = AveragePrecision(), (AveragePrecision(), AveragePrecision())

    def add(self, expected: Boxes, actual: Boxes, label: Boxes | None) -> float:
        sure = expected.confident(), actual.confident()
        self._found = [count + len(boxes.scores) for count, boxes in zip(self._found, sure, strict=True)]
        hits = self._against_float.add(actual, sure[0]).mean(1)
        if label is not None:
            self._labelled += 1
            for precision, boxes in zip(self._against_labels, (expected, actual), strict=True):
                precision.add(boxes, label)
        missed, invented = len(sure[0].scores) - hits.sum(), ((hits == 0) & (actual.scores >= CONFIDENT)).sum()
        return float(missed + invented) / (len(sure[0].scores) + 1)

    def agreement(self) -> Agreement:
        return Agreement(
            Measure.DETECTION, self._against_float.percent(), None, None, self._layout, self._found[0], self._found[1]
        )

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        if not self._labelled:
            return None
        return Sides(*(resampled_score("map", each.percent, self._labelled) for each in self._against_labels))
