"""This module reads the labels in the form that a task needs."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.core.types import Array
from quantkit.data.annotated import Annotation, Question, Relevance, Tagged
from quantkit.data.class_names import model_numbers
from quantkit.data.coco import placed_corners, read_coco
from quantkit.data.dataset import Dataset
from quantkit.data.facts import ModelFacts
from quantkit.data.image_labels import IGNORED, label_files, read_mask, read_outlines
from quantkit.data.labels import as_class, class_labels, is_class, text_labels
from quantkit.evaluate.comparison import Labels
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.tasks.boxes import Boxes, to_corners
from quantkit.evaluate.tasks.segment import UNLABELLED_PIXEL
from quantkit.evaluate.tasks.task import Evidence, LabelKind, Task
from quantkit.evaluate.text_labels import true_answers, word_tags
from quantkit.files.text import read_json, read_text
from quantkit.options.catalog import StrPath

_MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff", ".gif", ".pgm")
# These labels come in the file of the texts. Each has its type of annotation, and the format to ask the user for.
_IN_THE_TEXTS: dict[LabelKind, tuple[type[Annotation], str]] = {
    LabelKind.TAGS: (Tagged, "a CoNLL file, or a table with the columns `tokens` and `tags`"),
    LabelKind.ANSWERS: (Question, "SQuAD's JSON"),
    LabelKind.RELEVANCE: (Relevance, "a table with the columns `query` and `passage`"),
}


def open_labels(
    task: Task | None,
    evidence: Evidence,
    dataset: Dataset,
    config: EvaluationConfig,
    model: ModelFacts,
    label_names: Mapping[int, str],
) -> Labels | None:
    """Return a reader of each sample's label, from --labels or else from the file that the texts came in.

    `label_names` is what --class-names holds.
    """
    kind = task.label_kind if task else None
    table = dataset.texts.labels if dataset.texts else {}
    path = Path(config.labels) if config.labels else None
    if path is not None and not path.exists():
        raise QuantkitError(f"{path}: no such file or folder. Check the path.")
    if kind and kind in _IN_THE_TEXTS:
        return _labels_in_texts(kind, path, dataset, evidence.class_names, label_names)
    if path is None and not (table and kind is LabelKind.CLASS):
        return None
    if task is None or kind is None:
        reason = f"the task {task.name} has no score against labels" if task else "this model has no known task"
        raise UsageError(f"--labels cannot be used, because {reason}. Name another with --task, or use --metric.")
    if kind is LabelKind.CLASS:
        return _class_labels(path, task, evidence, dataset, config, label_names)
    assert path is not None
    if kind is LabelKind.TEXT:
        return text_labels(path, dataset.names, config.label_column).__getitem__
    if kind is LabelKind.MASK:
        processor = model.processor()[1]
        return _mask_labels(path, dataset, bool(processor.get("do_reduce_labels", processor.get("reduce_labels"))))
    if path.suffix.lower() == ".json":
        return _coco_labels(path, dataset, evidence.class_names)
    return _yolo_labels(path, dataset, kind, _renumbering(label_names, evidence, config))


def in_order(label_names: Mapping[int, str]) -> list[str]:
    """Return the names as a list by class number, with an empty name for a number that has none."""
    return [label_names.get(number, "") for number in range(max(label_names, default=-1) + 1)]


def _renumbering(label_names: Mapping[int, str], evidence: Evidence, config: EvaluationConfig) -> dict[int, int | None]:
    """Return the model's number for each of the labels' numbers, or nothing if either side has no names."""
    if not (label_names and evidence.class_names):
        return {}
    return dict.fromkeys(label_names) | model_numbers(label_names, evidence.class_names, Path(config.class_names or ""))


def _labels_in_texts(
    kind: LabelKind, path: Path | None, dataset: Dataset, classes: Sequence[str], label_names: Mapping[int, str]
) -> Labels | None:
    """Return a reader of the tags, answers or relevance grades that came with the texts, if they did."""
    annotation_kind, form = _IN_THE_TEXTS[kind]
    texts = dataset.texts
    has_them = texts is not None and texts.annotation_kind is annotation_kind
    if path is not None and not (texts and has_them and path.samefile(texts.path)):
        raise UsageError(f"This task's labels come with its texts. In place of --labels, pass {form} as the data.")
    if not (texts and has_them and dataset.tokenizer):
        return None
    if kind is LabelKind.TAGS:
        return word_tags(texts, dataset.tokenizer, classes, label_names)
    if kind is LabelKind.ANSWERS:
        return true_answers(texts, dataset.tokenizer)
    return texts.annotations.__getitem__


def _class_labels(
    path: Path | None,
    task: Task,
    evidence: Evidence,
    dataset: Dataset,
    config: EvaluationConfig,
    label_names: Mapping[int, str],
) -> Labels | None:
    """Return a reader of each sample's class, in the model's numbering, from the table of texts or from `path`."""
    classes = in_order(label_names) or evidence.class_names
    texts = dataset.texts
    if texts and texts.labels and (path is None or path.samefile(texts.path)):
        is_needed = path is not None or config.gates.max_drop is not None
        if not (is_needed or all(is_class(label, classes) for label in texts.labels.values())):
            warn("The table's labels are not all classes of this model, so they are not used.")
            return None
        labels = {name: as_class(f"The table's {name}", texts.labels[name], classes) for name in dataset.names}
    else:
        assert path is not None
        labels = class_labels(path, dataset.names, classes, config.label_column)
    count = len(task.decode(evidence.runs[0][1], evidence.feed)[0])
    if numbers := _renumbering(label_names, evidence, config):
        _require_named(set(labels.values()), numbers, path or "The table")
        return lambda name: numbers[labels[name]]
    largest = max(labels.values())
    if largest >= count:
        raise QuantkitError(
            f"{path or 'The table'}: has the class {largest}, but the model's classes are 0 to {count - 1}. "
            f"Number them from 0."
        )
    return labels.__getitem__


def _require_named(used: set[int], numbers: Mapping[int, int | None], place: object) -> None:
    if unnamed := used - numbers.keys():
        raise QuantkitError(f"{place}: has the class {min(unnamed)}, for which --class-names has no name. Add it.")


def _coco_labels(path: Path, dataset: Dataset, classes: Sequence[str]) -> Labels:
    """Return a reader of each image's boxes from COCO's JSON, without the categories that the model lacks."""
    coco = read_coco(path, dataset)
    if classes:
        numbers = model_numbers(coco.categories, classes, path)
    else:
        numbers = {category: place for place, category in enumerate(sorted(coco.categories))}
        note("The model names no classes, so the categories are counted from 0. --class-names can give their order.")

    def read(name: str) -> Boxes:
        # Each row holds a box, its category and whether it is a crowd.
        objects = coco.objects[name]
        objects = objects[np.isin(objects[:, 4], list(numbers))]
        model_classes = np.array([numbers[int(category)] for category in objects[:, 4]], int)
        boxes = Boxes(placed_corners(objects, name, dataset), model_classes, np.ones(len(objects)))
        is_crowd = objects[:, 5] > 0
        return replace(boxes.select(~is_crowd), crowds=boxes.select(is_crowd))

    return read


def _mask_labels(folder: Path, dataset: Dataset, reduces: bool) -> Labels:
    """Return a reader of each image's mask. With `reduces`, as for ADE20K, 0 is unlabelled and classes count from 1."""
    found = label_files(folder, dataset, _MASK_SUFFIXES)
    files = {name: file for name, file in found.items() if file}
    if missing := next((name for name in found if name not in files), None):
        raise QuantkitError(f"{folder}: has no mask for {missing!r}. Give each image one under its own name.")
    preprocessing = dataset.preprocessing
    assert preprocessing is not None

    def read(name: str) -> Array:
        mask = read_mask(files[name], preprocessing)
        if not reduces:
            return mask
        is_labelled = (mask > 0) & (mask != UNLABELLED_PIXEL)
        return np.where(is_labelled, mask - 1, IGNORED)

    return read


def _yolo_labels(folder: Path, dataset: Dataset, kind: LabelKind, numbers: Mapping[int, int | None]) -> Labels:
    """Return a reader of each image's boxes from YOLO's text files. `numbers` maps their classes to the model's."""
    files = label_files(folder, dataset, (".txt",))
    preprocessing = dataset.preprocessing
    assert preprocessing is not None

    def read(name: str) -> Boxes:
        objects = read_outlines(files[name], dataset.files[name], preprocessing, kind is LabelKind.POSES)
        if numbers:
            _require_named({label for label, _ in objects}, numbers, files[name])
            renumbered = [(numbers[label], points) for label, points in objects]
            objects = [(label, points) for label, points in renumbered if label is not None]
        classes = np.array([label for label, _ in objects], int)
        scores = np.ones(len(objects))
        if kind is not LabelKind.ORIENTED_BOXES:
            corners = [[*points.min(0), *points.max(0)] for _, points in objects]
            return Boxes(np.reshape(corners, (-1, 4)), classes, scores)
        rows = np.reshape([_oriented_box(points) for _, points in objects], (-1, 5))
        return Boxes(to_corners(rows), classes, scores, angles=rows[:, 4])

    return read


def _oriented_box(corners: Array) -> list[float]:
    """Return the centre, width, height and angle of a rectangle, from its four corners in order."""
    along = corners[1] - corners[0]
    across = corners[2] - corners[1]
    return [*corners.mean(0), math.hypot(*along), math.hypot(*across), math.atan2(along[1], along[0])]


def read_vocabulary(given: StrPath | None, model: ModelFacts) -> list[str] | dict[int, str]:
    """Return a CTC model's symbols, in the order of its classes or by their numbers, or none if they are unknown."""
    if not given and "character" in model.metadata:
        # PaddleOCR's exports carry their symbols.
        return model.metadata["character"].splitlines()
    path = Path(given) if given else _vocabulary_beside(model)
    if path is None:
        return []
    if path.suffix.lower() == ".json":
        return _read_json_vocabulary(path, model)
    # A line of blanks alone is the space.
    return [line.rstrip(" \t") or line[:1] for line in read_text(path).rstrip("\n").split("\n")]


def _vocabulary_beside(model: ModelFacts) -> Path | None:
    """Return the vocab.json that came with a CTC model. That of any other model belongs to its tokenizer."""
    architectures = model.settings("config.json").get("architectures") or ()
    if any(str(name).endswith("CTC") for name in architectures):
        return model.beside("vocab.json")
    return None


def _read_json_vocabulary(path: Path, model: ModelFacts) -> dict[int, str]:
    numbers = read_json(path)
    if isinstance(numbers, dict):
        # MMS has a vocabulary for each language.
        language = model.settings("tokenizer_config.json").get("target_lang")
        if isinstance(numbers.get(language), dict):
            numbers = numbers[language]
    if not isinstance(numbers, dict) or not all(isinstance(number, int) for number in numbers.values()):
        raise QuantkitError(f"{path}: is not a vocabulary. It must map each symbol to its class.")
    # wav2vec2 writes a space as a bar, and has marks such as <unk> that are no text.
    return {number: re.sub(r"^<.+>$|^\[.+\]$", "", symbol).replace("|", " ") for symbol, number in numbers.items()}
