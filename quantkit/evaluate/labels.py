"""The labels, in the form that a task needs."""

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
from quantkit.evaluate.tasks.task import Evidence, LabelKind, Task
from quantkit.evaluate.text_labels import true_answers, word_tags
from quantkit.files.text import read_json, read_text
from quantkit.options.catalog import StrPath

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
    named: Mapping[int, str],
) -> Labels | None:
    """From --labels, or else from the file that the texts came in. `named` is what --class-names holds."""
    kind, table = task.label_kind if task else None, dataset.texts.labels if dataset.texts else {}
    path = Path(config.labels) if config.labels else None
    if path is not None and not path.exists():
        raise QuantkitError(f"{path}: no such file or folder. Check the path.")
    if kind and kind in _IN_THE_TEXTS:
        return _in_the_texts(kind, path, dataset, evidence.class_names, named)
    if path is None and not (table and kind is LabelKind.CLASS):
        return None
    if task is None or kind is None:
        has = f"the task {task.name} has no score against labels" if task else "this model has no known task"
        raise UsageError(f"--labels cannot be used, because {has}. Name another with --task, or use --metric.")
    if kind is LabelKind.CLASS:
        return _classes(path, task, evidence, dataset, config, named)
    assert path is not None
    if kind is LabelKind.TEXT:
        return text_labels(path, dataset.names, config.label_column).__getitem__
    if kind is LabelKind.MASK:
        processor = model.processor()[1]
        return _masks(path, dataset, bool(processor.get("do_reduce_labels", processor.get("reduce_labels"))))
    if path.suffix.lower() == ".json":
        return _coco(path, dataset, evidence.class_names)
    return _boxes(path, dataset, kind, _renumbering(named, evidence, config))


def in_order(named: Mapping[int, str]) -> list[str]:
    return [named.get(number, "") for number in range(max(named, default=-1) + 1)]


def _renumbering(named: Mapping[int, str], evidence: Evidence, config: EvaluationConfig) -> dict[int, int | None]:
    """The model's number for each of the labels' numbers. It is empty where the two count alike."""
    if not (named and evidence.class_names):
        return {}
    return dict.fromkeys(named) | model_numbers(named, evidence.class_names, Path(config.class_names or ""))


def _in_the_texts(
    kind: LabelKind, path: Path | None, dataset: Dataset, classes: Sequence[str], named: Mapping[int, str]
) -> Labels | None:
    (wanted, form), texts = _IN_THE_TEXTS[kind], dataset.texts
    has_them = texts is not None and texts.annotation_kind is wanted
    if path is not None and not (texts and has_them and path.samefile(texts.path)):
        raise UsageError(f"This task's labels come with its texts. In place of --labels, pass {form} as the data.")
    if not (texts and has_them and dataset.tokenizer):
        return None
    if kind is LabelKind.TAGS:
        return word_tags(texts, dataset.tokenizer, classes, named)
    return true_answers(texts, dataset.tokenizer) if kind is LabelKind.ANSWERS else texts.annotations.__getitem__


def _classes(
    path: Path | None,
    task: Task,
    evidence: Evidence,
    dataset: Dataset,
    config: EvaluationConfig,
    named: Mapping[int, str],
) -> Labels | None:
    classes, texts = in_order(named) or evidence.class_names, dataset.texts
    if texts and texts.labels and (path is None or path.samefile(texts.path)):
        is_needed = path is not None or config.gates.max_drop is not None
        if not (is_needed or all(is_class(each, classes) for each in texts.labels.values())):
            warn("The table's labels are not all classes of this model, so they are not used.")
            return None
        labels = {name: as_class(f"The table's {name}", texts.labels[name], classes) for name in dataset.names}
    else:
        assert path is not None
        labels = class_labels(path, dataset.names, classes, config.label_column)
    count = len(task.decode(evidence.runs[0][1], evidence.feed)[0])
    if numbers := _renumbering(named, evidence, config):
        _require_named(set(labels.values()), numbers, path or "The table")
        return lambda name: numbers[labels[name]]
    if (largest := max(labels.values())) >= count:
        raise QuantkitError(
            f"{path or 'The table'}: has the class {largest}, but the model's classes are 0 to {count - 1}. "
            f"Number them from 0."
        )
    return labels.__getitem__


def _require_named(used: set[int], numbers: Mapping[int, int | None], place: object) -> None:
    if unnamed := used - numbers.keys():
        raise QuantkitError(f"{place}: has the class {min(unnamed)}, for which --class-names has no name. Add it.")


def _coco(path: Path, dataset: Dataset, classes: Sequence[str]) -> Labels:
    coco = read_coco(path, dataset)
    if classes:
        numbers = model_numbers(coco.categories, classes, path)
    else:
        numbers = {category: place for place, category in enumerate(sorted(coco.categories))}
        note("The model names no classes, so the categories are counted from 0. --class-names can give their order.")

    def read(name: str) -> Boxes:
        objects = coco.objects[name][np.isin(coco.objects[name][:, 4], list(numbers))]
        own = np.array([numbers[int(each)] for each in objects[:, 4]], int)
        boxes, is_crowd = Boxes(placed_corners(objects, name, dataset), own, np.ones(len(own))), objects[:, 5] > 0
        return replace(boxes.select(~is_crowd), crowds=boxes.select(is_crowd))

    return read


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


def _boxes(folder: Path, dataset: Dataset, kind: LabelKind, numbers: Mapping[int, int | None]) -> Labels:
    files, recipe = label_files(folder, dataset, (".txt",)), dataset.recipe
    assert recipe is not None

    def read(name: str) -> Boxes:
        objects = read_outlines(files[name], dataset.files[name], recipe, kind is LabelKind.POSES)
        if numbers:
            _require_named({label for label, _ in objects}, numbers, files[name])
            objects = [(own, points) for label, points in objects if (own := numbers[label]) is not None]
        classes, sure = np.array([label for label, _ in objects], int), np.ones(len(objects))
        if kind is not LabelKind.ORIENTED_BOXES:
            return Boxes(np.reshape([[*each.min(0), *each.max(0)] for _, each in objects], (-1, 4)), classes, sure)
        rows = np.reshape([_turned_box(points) for _, points in objects], (-1, 5))
        return Boxes(to_corners(rows), classes, sure, rows[:, 4])

    return read


def _turned_box(corners: Array) -> list[float]:
    along, across = corners[1] - corners[0], corners[2] - corners[1]
    return [*corners.mean(0), math.hypot(*along), math.hypot(*across), math.atan2(along[1], along[0])]


def read_vocabulary(given: StrPath | None, model: ModelFacts) -> list[str] | dict[int, str]:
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
        # A line of blanks alone is the space.
        return [line.rstrip(" \t") or line[:1] for line in read_text(path).rstrip("\n").split("\n")]
    numbers = read_json(path)
    if isinstance(numbers, dict):  # MMS has one for each language
        language = model.settings("tokenizer_config.json").get("target_lang")
        numbers = numbers[language] if isinstance(numbers.get(language), dict) else numbers
    if not isinstance(numbers, dict) or not all(isinstance(each, int) for each in numbers.values()):
        raise QuantkitError(f"{path}: is not a vocabulary. It must map each symbol to its class.")
    # wav2vec2 writes a space as a bar, and has marks such as <unk> that are no text.
    return {number: re.sub(r"^<.+>$|^\[.+\]$", "", symbol).replace("|", " ") for symbol, number in numbers.items()}
