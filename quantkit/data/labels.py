"""Ground truth: class folders, a table of file and class, or YOLO's text files."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.events import note
from quantkit.core.text import read_lines, read_text
from quantkit.core.types import Array
from quantkit.data.dataset import Dataset
from quantkit.data.discovery import find_files
from quantkit.data.images import placement, upright_size

_LABEL_HEADINGS = ("label", "class", "target", "category")


def class_labels(path: Path, names: Sequence[str], classes: Sequence[str]) -> list[int]:
    """The class of each named sample. `classes` are the model's own class names, if it has any."""
    if not path.exists():
        raise QuantkitError(f"{path}: no such file or folder. Check the path.")
    known = _from_folders(path, classes) if path.is_dir() else _from_table(path, names, classes)
    short: dict[str, set[int]] = {}
    for key, label in known.items():
        for form in _forms(key):
            short.setdefault(form, set()).add(label)
    labels: list[int] = []
    for name in names:
        found = next((short[form] for form in _forms(name) if form in short), set())
        if len(found) != 1:
            problem = "different labels" if found else "no label"
            raise QuantkitError(
                f"{path}: has {problem} for {name!r}. Give each sample one, under its path within the data folder."
            )
        labels += found
    return labels


def _forms(name: str) -> list[str]:
    """The ways of naming a sample, most exact first. A row of a stacked array also goes by its number."""
    if row := re.search(r"\[(\d+)\]$|^(?:sample|line) (\d+)$", name):
        return [name, row[1] or row[2]]
    path = PurePosixPath(name.replace("\\", "/"))
    return [*("/".join(path.parts[start:]) for start in range(len(path.parts))), path.stem]


def _from_folders(root: Path, classes: Sequence[str]) -> dict[str, int]:
    folders = sorted(
        entry.name for entry in root.iterdir() if entry.is_dir() and not entry.name.startswith((".", "__"))
    )
    if not folders:
        raise QuantkitError(
            f"{root}: has no class folders. Pass a folder with one for each class, or a CSV of file and class."
        )
    if all(name in classes for name in folders):
        numbers = [classes.index(name) for name in folders]
    elif all(name.isdecimal() for name in folders):
        numbers = list(map(int, folders))
    else:
        numbers = list(range(len(folders)))
        note(
            "Classes are numbered by their folders' sorted names, "
            f"{folders[0]!r} as 0 to {folders[-1]!r} as {numbers[-1]}."
        )
    return {
        f"{folder}/{name}": number
        for folder, number in zip(folders, numbers, strict=True)
        for name in find_files(root / folder)
    }


def _class_number(cell: str, classes: Sequence[str]) -> int | None:
    if cell in classes:
        return classes.index(cell)
    # Spreadsheets write 7 as 7.0, 7,00 or '7.
    whole = re.fullmatch(r"['+]?(\d+)(?:[.,](?:0{1,2}|0{4,}))?", cell)
    if whole:
        return int(whole[1])
    # And numpy's savetxt as 7.000000000000000000e+00.
    scientific = re.fullmatch(r"\d(\.\d+)?[eE]\+0?\d", cell)
    return int(float(cell)) if scientific and float(cell).is_integer() else None


def _from_table(path: Path, names: Sequence[str], classes: Sequence[str]) -> dict[str, int]:
    """The column that names the samples is found by its contents, and so is the separator."""
    text, wanted = read_text(path), {form for name in names for form in _forms(name)}
    best: tuple[int, list[list[str]], int] = 0, [], 0
    for separator in ",;\t| ":
        try:
            reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
            rows = [[cell.strip().strip("\u200b") for cell in row] for row in reader]
        except csv.Error:
            continue
        for column in range(min(max(map(len, rows), default=0), 64)):
            found = {
                row[column]
                for row in rows
                if len(row) > max(column, 1) and row[column] and wanted & set(_forms(row[column]))
            }
            if len(found) > best[0]:
                best = len(found), rows, column
    count, rows, key = best
    if not count:
        raise QuantkitError(
            f"{path}: names none of the samples, such as {names[0]!r}. "
            "It needs a column of file names and one of classes."
        )
    listed = [index for index, row in enumerate(rows) if len(row) > key and row[key] and wanted & set(_forms(row[key]))]
    column = _label_column(path, rows, listed, key, classes)
    labels: dict[str, int] = {}
    for index in listed:
        row = rows[index]
        cell = row[column] if column < len(row) else ""
        number = _class_number(cell, classes)
        if number is None:
            raise QuantkitError(
                f"{path}, line {index + 1}: {cell!r} is not a class number. "
                "Write the index of the model's output, from 0."
            )
        if labels.setdefault(row[key], number) != number:
            raise QuantkitError(f"{path}, line {index + 1}: {row[key]!r} has two different labels. Keep one.")
    return labels


def _label_column(path: Path, rows: list[list[str]], listed: list[int], key: int, classes: Sequence[str]) -> int:
    first = rows[listed[0]]
    filled = [column for column, cell in enumerate(first) if cell and column != key]
    if not filled:
        raise QuantkitError(f"{path}, line {listed[0] + 1}: has no class. Give each sample one.")
    numeric = [column for column in filled if _class_number(first[column], classes) is not None] or filled
    above = [row for row in rows[: listed[0]] if len(row) >= len(first) and row[key]]
    headed = [
        column for column in numeric if any(word in row[column].lower() for row in above for word in _LABEL_HEADINGS)
    ]
    if len(choice := headed or numeric) != 1:
        raise QuantkitError(f"{path}: it is not clear which column holds the classes. Head that column `label`.")
    return choice[0]


def box_labels(folder: Path, names: Sequence[str], dataset: Dataset) -> list[Array]:
    """For each image, rows of class, centre and size in the model's input. No file means no objects."""
    if not folder.is_dir() or dataset.recipe is None:
        raise QuantkitError(
            f"{folder}: a detector needs images as --data, and as --labels a folder of YOLO .txt files."
        )
    paths = [[folder / each.with_suffix(".txt") for each in (Path(name), Path(Path(name).name))] for name in names]
    files = [next((path for path in choices if path.is_file()), None) for choices in paths]
    if not any(files):
        raise QuantkitError(f"{folder}: has no label file for any image, such as {paths[0][1].name}. Check the folder.")
    labels = []
    for name, file in zip(names, files, strict=True):
        place = placement(dataset.recipe, *upright_size(dataset.files[name]))
        rows = np.array([_box(file, number, line) for number, line in read_lines(file)] if file else []).reshape(-1, 5)
        labels.append(
            rows * [1, place.width, place.height, place.width, place.height] + [0, place.left, place.top, 0, 0]
        )
    return labels


def _box(file: Path, number: int, line: str) -> list[float]:
    decimal_commas = re.search(r"[\s;]", line) and "." not in line
    try:
        label, *numbers = map(float, re.split(r"[\s,;]+", line.replace(",", ".") if decimal_commas else line))
    except ValueError:
        label, numbers = -1, []
    if len(numbers) >= 6 and len(numbers) % 2 == 0:  # an outline, as in segmentation labels
        low, high = (extreme(np.reshape(numbers, (-1, 2)), axis=0) for extreme in (np.min, np.max))
        numbers = [*(low + high) / 2, *(high - low)]
    if len(numbers) != 4 or label < 0 or not all(-0.01 <= each <= 1.01 for each in numbers):
        raise QuantkitError(f"{file}, line {number}: is not `class x y width height` with four numbers from 0 to 1.")
    return [label, *numbers]
