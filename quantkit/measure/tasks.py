"""What kind of answer a model gives, told from the shape and the values of its float output."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantkit.core.types import Array
from quantkit.measure.detection import AveragePrecision, Boxes, DetectorLayout, candidates, detect

_BOOTSTRAP_ROUNDS = 200


@dataclass(frozen=True)
class Task:
    output: str
    # None for a classifier.
    layout: DetectorLayout | None = None
    class_count: int | None = None

    @property
    def kind(self) -> str:
        return "top-1" if self.layout is None else "detection"

    def answers(self, outputs: Mapping[str, Any], rows: int | None) -> list[Any]:
        """For each row of the batch that is not padding: its five best classes, or its detections."""
        batch = outputs[self.output][:rows]
        if self.layout is None:
            return list(np.argsort(-batch.reshape(len(batch), -1).astype(np.float32), axis=1, kind="stable")[:, :5])
        return [detect(image, self.layout, self.class_count) for image in batch]

    def agreement(self, expected: Sequence[Any], actual: Sequence[Any]) -> float | None:
        if self.layout is None:
            return 100 * float(np.mean([a[0] == b[0] for a, b in zip(expected, actual, strict=True)]))
        return AveragePrecision(actual, [boxes.confident() for boxes in expected]).percent()

    def disturbance(self, expected: Array, actual: Array) -> float:
        """A smooth stand-in for disagreement, which tells small errors apart where agreement cannot."""
        if self.layout is None:
            return float(
                np.square(actual - expected, dtype=np.float64).mean() / (expected.var(dtype=np.float64) + 1e-30)
            )
        total = 0.0
        for before, after in zip(expected, actual, strict=True):
            a, b = (candidates(each, self.layout, self.class_count) for each in (before, after))
            seen = np.flatnonzero(a.scores > 0.1)
            sides = np.tile(a.corners[seen, 2:] - a.corners[seen, :2], 2) + 1e-6
            total += float(
                np.square((b.corners[seen] - a.corners[seen]) / sides).sum()
                + np.square(b.scores[seen] - a.scores[seen]).sum()
            )
        return total


def class_names(metadata: Mapping[str, str]) -> list[str]:
    """From Ultralytics metadata, where there is any."""
    try:
        names = ast.literal_eval(metadata.get("names", "[]"))
        return [str(name) for name in (names.values() if isinstance(names, dict) else names)]
    except (ValueError, SyntaxError, TypeError):
        return []


def recognise_task(outputs: Mapping[str, Any], metadata: Mapping[str, str]) -> Task | None:
    name, output = next(iter(outputs.items()))
    if not isinstance(output, np.ndarray) or output.dtype.kind != "f" or not output.size:
        return None
    if output.ndim >= 2 and output.shape[1] > 1 and output[0].size == output.shape[1]:
        return Task(name)
    if output.ndim != 3:
        return None
    count = len(class_names(metadata)) or None

    def are_scores(values: Array) -> bool:
        return bool(values.size and values.min() >= -1e-3 and values.max() <= 1.001)

    def are_boxes(values: Array) -> bool:
        # In a row of probabilities, four of them never sum past 1.
        return bool(values.sum(-1).max() > 1.5 and (values[..., 2:] >= 0).mean() > 0.9)

    rows, columns = output.shape[1:]
    listed = columns == 6 and np.array_equal(output[..., 5], np.rint(output[..., 5])) and are_scores(output[..., 4])
    if columns >= 6 and (metadata.get("end2end") == "True" or listed):
        return Task(name, "end-to-end")
    if rows > columns >= 6 and are_scores(output[..., 4:][..., : count and count + 1]) and are_boxes(output[..., :4]):
        return Task(name, "yolov5", count)
    if columns > rows >= 5 and are_scores(output[:, 4:][:, :count]) and are_boxes(output[:, :4].swapaxes(1, 2)):
        return Task(name, "yolov8", count)
    return None


def accuracy(task: Task, answers: Sequence[Any], labels: Sequence[int | Boxes]) -> dict[str, dict[str, Any]]:
    """Each metric in percent, with its 95% confidence interval."""
    if task.layout is None:
        hits = {
            name: [label in best[:top] for best, label in zip(answers, labels, strict=True)]
            for name, top in (("top1", 1), ("top5", 5))
        }
        return {
            name: {"percent": 100 * float(np.mean(each)), "interval": _wilson(sum(each), len(each))}
            for name, each in hits.items()
        }
    precision = AveragePrecision(answers, [label for label in labels if isinstance(label, Boxes)])
    figure = precision.percent()
    if figure is None:
        return {}
    generator, images = np.random.default_rng(0), precision.images
    rounds = [
        precision.percent(np.bincount(generator.integers(images, size=images), minlength=images))
        for _ in range(_BOOTSTRAP_ROUNDS)
    ]
    # Resampling drops rare classes, which shifts mAP; its spread is what carries over.
    margin = 1.96 * float(np.std([each for each in rounds if each is not None]))
    return {"map": {"percent": figure, "interval": [max(figure - margin, 0.0), min(figure + margin, 100.0)]}}


def _wilson(hits: int, total: int) -> list[float]:
    z = 1.96
    centre = (hits + z**2 / 2) / (total + z**2)
    margin = z * (hits * (total - hits) / total + z**2 / 4) ** 0.5 / (total + z**2)
    return [100 * max(centre - margin, 0), 100 * min(centre + margin, 1)]
