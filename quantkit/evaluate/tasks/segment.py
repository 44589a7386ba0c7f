"""This task gives each pixel a class or a probability. The standard form is [height, width] of classes."""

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

# Pascal VOC and many other data sets give this value to a pixel that has no label.
UNLABELLED_PIXEL = 255
# A smaller map is more likely a backbone's features than a mask.
_SMALLEST_SIDE = 8
# A mask has the image's aspect ratio, but for this share, which allows for the rounding of its sides.
_ASPECT_TOLERANCE = 0.15
# Only every seventh pixel is examined, to save time. An odd step does not keep to the same columns of an even map.
_PIXEL_STEP = 7
# Nearly all of a map of probabilities lies this near to 0 or 1, which a picture's pixels do not.
_DECIDED = 0.1
_DECIDED_SHARE = 0.85


@dataclass(frozen=True)
class Mask:
    classes: Array
    # A binary mask comes from one probability, so any label above zero is the object.
    is_binary: bool = False


def recognise(evidence: Evidence, asked: bool) -> Task | None:
    """Return the task if the first output maps the image to classes or probabilities, or if it is asked for."""
    name, output = next(iter(evidence.arrays.items()), ("", np.zeros(0)))
    if output.ndim not in (3, 4) or image_shape(evidence.feed) is None:
        return None
    height, width = image_size(evidence.feed)
    has_channels_last = output.shape[1:3] == (height, width) and output.shape[2:] != (height, width)

    def as_maps(batch: Array) -> Array:
        """Return an output as [batch, classes, height, width]."""
        if batch.ndim == 3:
            return batch[:, None]
        return np.moveaxis(batch, 3, 1) if has_channels_last else batch

    classes, rows, columns = as_maps(output).shape[1:]
    if min(rows, columns) < _SMALLEST_SIDE or abs(rows / columns * width / height - 1) > _ASPECT_TOLERANCE:
        return None
    pixels_by_run = []
    for _, outputs in evidence.runs:
        pixels_by_run.append(np.moveaxis(as_maps(outputs[name]), 1, -1).reshape(-1, classes)[::_PIXEL_STEP])
    pixels = np.concatenate(pixels_by_run)
    holds_classes = output.dtype.kind != "f"
    is_bounded = bool(pixels.min() >= -1e-3 and pixels.max() <= 1.001)
    why = evidence.head("SemanticSegmentation") or _sign_in_pixels(pixels, holds_classes, is_bounded)
    if not why and not asked:
        return None

    def mask(maps: Array) -> Mask:
        if classes > 1:
            return Mask(maps.argmax(0))
        if holds_classes:
            return Mask(maps[0].astype(int))
        # A probability of a half is a logit of zero.
        threshold = 0.5 if is_bounded else 0
        return Mask((maps[0] > threshold).astype(int), is_binary=True)

    def decode(outputs: Outputs, feed: Feed) -> list[Mask]:
        return list(map(mask, as_maps(outputs[name])))

    return Task("segment", why or ASKED, decode, _Tally, LabelKind.MASK, outputs=(name,))


def _sign_in_pixels(pixels: Array, holds_classes: bool, is_bounded: bool) -> str | None:
    """Return what shows an output's [pixels, classes] to be a mask. `is_bounded` says that all lie from 0 to 1."""
    classes = pixels.shape[1]
    if classes == 1 and holds_classes:
        return "it puts out a class for each pixel"
    if classes == 1 and is_bounded and np.mean(np.abs(pixels - 0.5) > 0.5 - _DECIDED) >= _DECIDED_SHARE:
        return "it puts out a probability for each pixel"
    if classes > 1 and not holds_classes and are_probabilities(pixels):
        return f"each pixel's {classes} outputs sum to 1"
    return None


def from_standard_form(evidence: Evidence, results: Decoder) -> Task:
    def mask(result: Any) -> Mask:
        classes = np.squeeze(result)
        if classes.ndim != 2 or classes.dtype.kind not in "biu":
            raise ValueError("it must be [height, width] of whole numbers or booleans")
        return Mask(classes.astype(int), classes.dtype.kind == "b")

    def decode(outputs: Outputs, feed: Feed) -> list[Mask]:
        return list(map(mask, results(outputs, feed)))

    return Task("segment", POSTPROCESSED, decode, _Tally, LabelKind.MASK)


def resized(classes: Array, shape: tuple[int, ...]) -> Array:
    """Resize a map of classes by taking the pixel that is nearest to each new pixel's centre."""
    old_height, old_width = classes.shape
    height, width = shape
    rows = ((np.arange(height) + 0.5) * old_height / height).astype(int)
    columns = ((np.arange(width) + 0.5) * old_width / width).astype(int)
    nearest: Array = classes[rows[:, None], columns]
    return nearest


class _MeanIou:
    """This computes the mean IoU over the classes that occur, each pooled over the samples."""

    def __init__(self) -> None:
        # Each sample has rows of class, intersection and union.
        self._samples: list[Array] = []

    def add(self, found: Array, truth: Array) -> float:
        """Add one sample's map of classes and the true one, and return that sample's own mean IoU."""
        is_labelled = truth != IGNORED
        found = resized(found, truth.shape)[is_labelled]
        truth = truth[is_labelled]
        class_count = max(found.max(initial=0), truth.max(initial=0)) + 1
        intersection = np.bincount(truth[found == truth], minlength=class_count)
        union = np.bincount(truth, minlength=class_count) + np.bincount(found, minlength=class_count) - intersection
        occurs = union > 0
        self._samples.append(np.c_[np.arange(class_count), intersection, union][occurs])
        return float(np.mean(intersection[occurs] / union[occurs])) if occurs.any() else 1.0

    def percent(self, weights: Array) -> float | None:
        """Return the mean IoU with each sample counted as often as its weight says, or None if no class occurs."""
        classes, intersections, unions = np.concatenate(self._samples).T
        row_weights = np.repeat(weights, list(map(len, self._samples)))
        intersection = np.bincount(classes, intersections * row_weights)
        union = np.bincount(classes, unions * row_weights)
        occurs = union > 0
        return 100 * float(np.mean(intersection[occurs] / union[occurs])) if occurs.any() else None


class _Tally:
    """The tally takes float's masks as the truth for a mean IoU, and also scores both models on the labels."""

    def __init__(self) -> None:
        self._samples = 0
        self._labelled = 0
        self._float_found_any = False
        self._against_float = _MeanIou()
        self._against_labels = (_MeanIou(), _MeanIou())

    def add(self, expected: Mask, actual: Mask, label: Array | None) -> float:
        self._samples += 1
        self._float_found_any = self._float_found_any or bool(expected.classes.any())
        if label is not None:
            self._labelled += 1
            # A binary mask often marks its object with 255, which otherwise means that a pixel has no label.
            truth = np.minimum(label, 1) if expected.is_binary else np.where(label == UNLABELLED_PIXEL, IGNORED, label)
            for score, mask in zip(self._against_labels, (expected, actual), strict=True):
                score.add(mask.classes, truth)
        return 1 - self._against_float.add(actual.classes, expected.classes)

    def agreement(self) -> Agreement:
        if not self._float_found_any:
            return Agreement(Measure.MASKS, None)
        return Agreement(Measure.MASKS, self._against_float.percent(np.ones(self._samples)))

    def accuracy(self) -> Sides[Mapping[str, Score]] | None:
        if not self._labelled:
            return None
        return Sides(*(resampled_score("mean_iou", side.percent, self._labelled) for side in self._against_labels))
