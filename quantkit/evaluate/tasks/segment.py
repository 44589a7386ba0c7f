"""A class or a probability for each pixel. The standard form is [height, width] of classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.core.types import Array, Feed, Outputs
from quantkit.data.image_labels import IGNORED
from quantkit.evaluate.tasks.box_layouts import image_shape, image_size
from quantkit.evaluate.tasks.statistics import are_probabilities, resampled_score
from quantkit.evaluate.tasks.task import ASKED, POSTPROCESSED, Decoder, Evidence, LabelKind, Task
from quantkit.report.verdict import Agreement, Measure, Score, Sides

_SMALLEST_SIDE = 8
# Nearly all of a map of probabilities lies this near to 0 or 1, which a picture's pixels do not.
_DECIDED, _DECIDED_SHARE = 0.1, 0.85


@dataclass(frozen=True)
class Mask:
    classes: Array
    # Whether it came from one probability, so that any label above zero is the object.
    is_binary: bool = False


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    name, output = next(iter(evidence.arrays.items()), ("", np.zeros(0)))
    if output.ndim not in (3, 4) or image_shape(evidence.feed) is None:
        return None
    height, width = image_size(evidence.feed)

    def as_maps(batch: Array) -> Array:
        """As [batch, classes, height, width]."""
        if batch.ndim == 3:
            return batch[:, None]
        return np.moveaxis(batch, 3, 1) if output.shape[1:3] == (height, width) != output.shape[2:] else batch

    classes, rows, columns = as_maps(output).shape[1:]
    if min(rows, columns) < _SMALLEST_SIDE or abs(rows / columns * width / height - 1) > 0.15:
        return None
    pixels = np.concatenate(
        [np.moveaxis(as_maps(each[name]), 1, -1).reshape(-1, classes)[::7] for _, each in evidence.runs]
    )
    listed, bounded = output.dtype.kind != "f", pixels.min() >= -1e-3 and pixels.max() <= 1.001
    why = evidence.head("SemanticSegmentation")
    if not why and classes == 1 and listed:
        why = "it puts out a class for each pixel"
    elif not why and classes == 1 and bounded and np.mean(np.abs(pixels - 0.5) > 0.5 - _DECIDED) >= _DECIDED_SHARE:
        why = "it puts out a probability for each pixel"
    elif not why and classes > 1 and not listed and are_probabilities(pixels):
        why = f"each pixel's {classes} outputs sum to 1"
    if not why and not asked:
        return None

    def mask(maps: Array) -> Mask:
        if classes > 1 or listed:
            return Mask(maps.argmax(0) if classes > 1 else maps[0].astype(int))
        return Mask((maps[0] > (0.5 if bounded else 0)).astype(int), is_binary=True)

    def decode(outputs: Outputs, feed: Feed) -> list[Mask]:
        return list(map(mask, as_maps(outputs[name])))

    return Task("segment", why or ASKED, decode, _Tally, LabelKind.MASK, outputs=(name,))


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    def mask(result: Any) -> Mask:
        classes = np.squeeze(result)
        if classes.ndim != 2 or classes.dtype.kind not in "biu":
            raise ValueError("it must be [height, width] of whole numbers or booleans")
        return Mask(classes.astype(int), classes.dtype.kind == "b")

    return Task(
        "segment", POSTPROCESSED, lambda outputs, feed: list(map(mask, results(outputs, feed))), _Tally, LabelKind.MASK
    )


def resized(classes: Array, shape: tuple[int, ...]) -> Array:
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(classes.shape, shape, strict=True)
    )
    nearest: Array = classes[rows[:, None], columns]
    return nearest


class _MeanIou:
    """Over the classes that occur, each pooled over the samples."""

    def __init__(self) -> None:
        # For each sample, rows of class, intersection and union.
        self._samples: list[Array] = []

    def add(self, found: Array, truth: Array) -> float:
        counts = truth != IGNORED
        found, truth = resized(found, truth.shape)[counts], truth[counts]
        size = max(found.max(initial=0), truth.max(initial=0)) + 1
        both = np.bincount(truth[found == truth], minlength=size)
        either = np.bincount(truth, minlength=size) + np.bincount(found, minlength=size) - both
        self._samples.append(rows := np.c_[np.arange(size), both, either][either > 0])
        return float(np.mean(rows[:, 1] / rows[:, 2])) if len(rows) else 1.0

    def percent(self, weights: Array) -> float | None:
        rows, each = np.concatenate(self._samples), np.repeat(weights, list(map(len, self._samples)))
        both, either = (np.bincount(rows[:, 0], rows[:, column] * each) for column in (1, 2))
        return 100 * float(np.mean(both[either > 0] / either[either > 0])) if either.any() else None


class _Tally:
    def __init__(self) -> None:
        self._samples, self._labelled, self._found_any = 0, 0, False
        self._against_float, self._against_labels = _MeanIou(), (_MeanIou(), _MeanIou())

    def add(self, expected: Mask, actual: Mask, label: Array | None) -> float:
        self._samples, self._found_any = self._samples + 1, self._found_any or bool(expected.classes.any())
        if label is not None:
            self._labelled += 1
            truth = np.minimum(label, 1) if expected.is_binary else np.where(label == 255, IGNORED, label)
            for score, mask in zip(self._against_labels, (expected, actual), strict=True):
                score.add(mask.classes, truth)
        return 1 - self._against_float.add(actual.classes, expected.classes)

    def agreement(self) -> Agreement:
        return Agreement(
            Measure.MASKS, self._against_float.percent(np.ones(self._samples)) if self._found_any else None
        )

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        if not self._labelled:
            return None
        return Sides(*(resampled_score("mean_iou", each.percent, self._labelled) for each in self._against_labels))
