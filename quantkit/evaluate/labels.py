"""The labels and the user's metric, in the form that a task needs."""

import math
import re
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path

import numpy as np

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import track, warn
from quantkit.core.hooks import user_callable
from quantkit.core.options import StrPath
from quantkit.core.text import read_json, read_text
from quantkit.core.types import Array, Outputs, Runner, rows_of
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.facts import ModelFacts
from quantkit.data.image_labels import IGNORED, label_files, read_mask, read_outlines
from quantkit.data.labels import as_class, class_labels, is_class, text_labels
from quantkit.evaluate.comparison import Labels
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.tasks.boxes import Boxes, to_corners
from quantkit.evaluate.tasks.task import Evidence, LabelKind, Task


def open_labels(
    task: Task | None, evidence: Evidence, dataset: Dataset, config: EvaluationConfig, model: ModelFacts
) -> Labels | None:
    """From --labels, or else from the table that the texts came in."""
    kind, table = task.label_kind if task else None, dataset.texts.labels if dataset.texts else {}
    path = Path(config.labels) if config.labels else None
    if path is None and not (table and kind is LabelKind.CLASS):
        return None
    if task is None or kind is None:
        has = f"the task {task.name} has no score against labels" if task else "this model has no known task"
        raise UsageError(f"--labels cannot be used, because {has}. Name another with --task, or use --metric.")
    if path is not None and not path.exists():
        raise QuantkitError(f"{path}: no such file or folder. Check the path.")
    column = config.label_column
    classes = evidence.class_names
    if kind is LabelKind.CLASS:
        if path is None or (table and dataset.texts and path.samefile(dataset.texts.path)):
            if (
                path is None
                and config.gates.max_drop is None
                and not all(is_class(each, classes) for each in table.values())
            ):
                warn("The table's labels are not all classes of this model, so they are not used.")
                return None
            labels = {name: as_class(f"The table's {name}", table[name], classes) for name in dataset.names}
        else:
            labels = class_labels(path, dataset.names, classes, column)
        count = len(task.decode(evidence.runs[0][1], evidence.feed)[0])
        if (largest := max(labels.values())) >= count:
            raise QuantkitError(
                f"{path or 'The table'}: has the class {largest}, but the model's classes are 0 to {count - 1}. "
                f"Number them from 0."
            )
        return labels.__getitem__
    assert path is not None
    if kind is LabelKind.TEXT:
        return text_labels(path, dataset.names, column).__getitem__
    if kind is LabelKind.MASK:
        processor = model.settings("preprocessor_config.json")
        return _masks(path, dataset, bool(processor.get("do_reduce_labels", processor.get("reduce_labels"))))
    return _boxes(path, dataset, kind)


def _masks(folder: Path, dataset: Dataset, reduces: bool) -> Labels:
    """Where labels are reduced, as for ADE20K, 0 is unlabelled and the classes count from 1."""
    found, recipe = label_files(folder, dataset, (".png", ".bmp", ".tif", ".tiff", ".gif", ".pgm")), dataset.recipe
    files = {name: file for name, file in found.items() if file}
    if missing := next((name for name in found if name not in files), None):
        raise QuantkitError(f"{folder}: has no mask for {missing!r}. Give each image one under its own name.")
    assert recipe is not None

    def read(name: str) -> Array:
        mask = read_mask(files[name], recipe)
        return np.where((mask > 0) & (mask != 255), mask - 1, IGNORED) if reduces else mask

    return read


def _boxes(folder: Path, dataset: Dataset, kind: LabelKind) -> Labels:
    files, recipe = label_files(folder, dataset, (".txt",)), dataset.recipe
    assert recipe is not None

    def read(name: str) -> Boxes:
        objects = read_outlines(files[name], dataset.files[name], recipe, kind is LabelKind.POSES)
        classes, sure = np.array([label for label, _ in objects], int), np.ones(len(objects))
        if kind is not LabelKind.ORIENTED_BOXES:
            return Boxes(np.reshape([[*each.min(0), *each.max(0)] for _, each in objects], (-1, 4)), classes, sure)
        rows = np.reshape([_turned_box(points) for _, points in objects], (-1, 5))
        return Boxes(to_corners(rows), classes, sure, rows[:, 4])

    return read


def _turned_box(corners: Array) -> list[float]:
    along, across = corners[1] - corners[0], corners[2] - corners[1]
    return [*corners.mean(0), math.hypot(*along), math.hypot(*across), math.atan2(along[1], along[0])]


def read_vocabulary(given: StrPath | None, model: ModelFacts) -> list[str]:
    """A CTC model's symbols, in the order of its classes. PaddleOCR's exports carry theirs."""
    if given:
        path = Path(given)
    elif "character" in model.metadata:
        return model.metadata["character"].splitlines()
    elif any(str(name).endswith("CTC") for name in model.settings("config.json").get("architectures") or ()) and (
        found := model.beside("vocab.json")
    ):
        path = found
    else:
        return []
    if path.suffix.lower() != ".json":
        return read_text(path).rstrip("\n").split("\n")
    numbers = read_json(path)
    if not isinstance(numbers, dict) or not all(isinstance(each, int) for each in numbers.values()):
        raise QuantkitError(f"{path}: is not a vocabulary. It must map each symbol to its class.")
    # wav2vec2 writes a space as a bar, and has marks such as <unk> that are no text.
    return [
        re.sub(r"^<.+>$|^\[.+\]$", "", symbol).replace("|", " ") for symbol in sorted(numbers, key=numbers.__getitem__)
    ]


def user_metric(spec: str, runner: Runner, dataset: Dataset) -> dict[str, float]:
    def results() -> Iterator[tuple[str, Outputs]]:
        for sample, feed in feeds(track(dataset.samples, "Scoring", len(dataset.samples))):
            outputs = runner.run(feed)
            whole = len(sample.names) == 1 and not sample.padded
            yield from zip(sample.names, [outputs] if whole else rows_of(outputs, len(sample.names)), strict=True)

    value = user_callable(spec)(results())
    figures = value if isinstance(value, Mapping) else {spec.rpartition(":")[2]: value}
    if not all(isinstance(each, Real | np.number | np.bool_) for each in figures.values()):
        raise QuantkitError(f"{spec}: returned {value!r:.80}. A metric returns a number, or a dict of numbers.")
    return {str(name): float(each) for name, each in figures.items()}
