"""This module calls the user's own --metric."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from inspect import Parameter, signature
from numbers import Real
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.events import track
from quantkit.core.types import Outputs, Runner, Sample, rows_of
from quantkit.data.dataset import Dataset, feeds
from quantkit.evaluate.comparison import Labels
from quantkit.evaluate.tasks.boxes import Boxes
from quantkit.files.hooks import user_callable


def user_metric(spec: str, runner: Runner, dataset: Dataset, labels: Labels | None) -> dict[str, float]:
    """Call the user's function on a model's outputs, and return its figures by name.

    A function with a required parameter `samples` also gets each sample's inputs, text and label, by the sample's name.
    """

    def results() -> Iterator[tuple[str, Outputs]]:
        for sample, feed in feeds(track(dataset.samples, "Scoring", len(dataset.samples))):
            yield from _rows(sample, runner.run(feed))

    function = user_callable(spec)
    further_parameters = list(signature(function).parameters.values())[1:]
    required = [parameter.name for parameter in further_parameters if parameter.default is Parameter.empty]
    wants_samples = "samples" in required
    value = function(results(), samples=_Samples(dataset, labels)) if wants_samples else function(results())
    figures = value if isinstance(value, Mapping) else {spec.rpartition(":")[2]: value}
    if not all(isinstance(figure, Real | np.number | np.bool_) for figure in figures.values()):
        raise QuantkitError(f"{spec}: returned {value!r:.80}. A metric returns a number, or a dict of numbers.")
    return {str(name): float(figure) for name, figure in figures.items()}


def _rows(sample: Sample, arrays: Outputs) -> list[tuple[str, Outputs]]:
    """Split a batch's arrays into those of each named row, without the padding."""
    is_single = len(sample.names) == 1 and not sample.padded
    rows = [arrays] if is_single else rows_of(arrays, len(sample.names))
    return list(zip(sample.names, rows, strict=True))


class _Samples(Mapping[str, dict[str, Any]]):
    """A sample is read when it is asked for, so memory does not grow with their number."""

    def __init__(self, dataset: Dataset, labels: Labels | None) -> None:
        self._texts = dataset.texts
        self._labels = labels
        self._samples: dict[str, Sample] = {}
        for sample in dataset.samples:
            for name in sample.names:
                self._samples[name] = sample

    def __iter__(self) -> Iterator[str]:
        return iter(self._samples)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, name: str) -> dict[str, Any]:
        sample = self._samples[name]
        texts = self._texts.texts.get(name) if self._texts else None
        return {
            "inputs": dict(_rows(sample, sample.load() or {}))[name],
            "text": texts[0] if texts and len(texts) == 1 else texts,
            "label": self._label(name),
        }

    def _label(self, name: str) -> Any:
        """Return a sample's label as plain data, so that the user's function needs none of quantkit's types."""
        if self._texts and name in self._texts.annotations:
            return asdict(self._texts.annotations[name])
        if self._labels is None:
            return self._texts.labels.get(name) if self._texts else None
        label = self._labels(name)
        return {"boxes": label.corners, "classes": label.classes} if isinstance(label, Boxes) else label
