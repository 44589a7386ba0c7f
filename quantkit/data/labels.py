"""Ground truth that is a class or a text: from class folders, or a table with a row a sample."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from quantkit.core.errors import QuantkitError
from quantkit.core.events import note
from quantkit.data.class_names import class_named
from quantkit.data.discovery import find_files
from quantkit.data.table import Lines, cell, column_named, read_rows
from quantkit.files.text import read_lines

_LABEL_HEADINGS = ("label", "class", "target", "category", "text", "transcript")
T = TypeVar("T")


def class_labels(path: Path, names: Sequence[str], classes: Sequence[str], column: str | None) -> dict[str, int]:
    """The class of each named sample. `classes` are the model's own class names, if it has any."""
    if path.is_dir():
        return matched(path, names, _from_folders(path, classes))
    cells = _from_table(path, names, column, partial(is_class, classes=classes))
    return matched(path, names, [(key, as_class(f"{path}, line {line}", text, classes)) for line, key, text in cells])


def text_labels(path: Path, names: Sequence[str], column: str | None) -> dict[str, str]:
    return matched(path, names, [(key, text) for _, key, text in _from_table(path, names, column, bool, is_text=True)])


def is_class(text: str, classes: Sequence[str]) -> bool:
    return _class_number(text, classes) is not None


def as_class(place: str, text: str, classes: Sequence[str]) -> int:
    if not text:
        raise QuantkitError(f"{place}: has no class. Give each sample one.")
    if (number := _class_number(text, classes)) is None:
        raise QuantkitError(f"{place}: {text!r} is not a class number. Write the index of the model's output, from 0.")
    return number


def matched(path: Path, names: Sequence[str], known: Iterable[tuple[str, T]]) -> dict[str, T]:
    short: dict[str, set[T]] = {}
    for key, label in known:
        for form in _forms(key):
            short.setdefault(form, set()).add(label)
    labels = {}
    for name in names:
        found = next((short[form] for form in _forms(name) if form in short), set())
        if len(found) != 1:
            problem = "different labels" if found else "no label"
            raise QuantkitError(
                f"{path}: has {problem} for {name!r}. Give each sample one, under its path within the data folder."
            )
        [labels[name]] = found
    return labels


def _forms(name: str) -> list[str]:
    """The ways of naming a sample, most exact first. A row of a stacked array also goes by its number."""
    if row := re.search(r"\[(\d+)\]$|^(?:sample|line) (\d+)$", name):
        return [name, row[1] or row[2]]
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))
    return [*("/".join(path.parts[start:]) for start in range(len(path.parts))), path.stem]


def _from_folders(root: Path, classes: Sequence[str]) -> list[tuple[str, int]]:
    folders = sorted(
        entry.name for entry in root.iterdir() if entry.is_dir() and not entry.name.startswith((".", "__"))
    )
    if not folders:
        raise QuantkitError(
            f"{root}: has no class folders. Pass a folder with one for each class, or a CSV of file and class."
        )
    named = [class_named(name, classes) for name in folders]
    if None not in named:
        numbers = [each for each in named if each is not None]
    elif all(name.isdecimal() for name in folders):
        numbers = list(map(int, folders))
    else:
        numbers = list(range(len(folders)))
        note(
            "Classes are numbered by their folders' sorted names, "
            f"{folders[0]!r} as 0 to {folders[-1]!r} as {numbers[-1]}."
        )
    pairs = zip(folders, numbers, strict=True)
    return [(f"{folder}/{name}", number) for folder, number in pairs for name in find_files(root / folder)]


def _class_number(cell: str, classes: Sequence[str]) -> int | None:
    if (named := class_named(cell, classes)) is not None:
        return named
    # Spreadsheets write 7 as 7.0, 7,00 or '7.
    whole = re.fullmatch(r"['+]?(\d+)(?:[.,](?:0{1,2}|0{4,}))?", cell)
    if whole:
        return int(whole[1])
    # And numpy's savetxt as 7.000000000000000000e+00.
    scientific = re.fullmatch(r"\d(\.\d+)?[eE]\+0?\d", cell)
    return int(float(cell)) if scientific and float(cell).is_integer() else None


def _from_table(
    path: Path, names: Sequence[str], heading: str | None, is_label: Callable[[str], bool], is_text: bool = False
) -> list[tuple[int, str, str]]:
    """The line, sample and label of each row. The column that names the samples is found by its contents."""
    wanted = {form for name in names for form in _forms(name)}

    def naming(rows: Lines, column: int) -> Lines:
        return [
            (line, row)
            for line, row in rows
            if len(row) > 1 and cell(row, column) and wanted & set(_forms(row[column]))
        ]

    def readings() -> Iterator[Lines]:
        yield read_rows(path)
        # Spaces separate only where nothing else does. As in LibriSpeech, a text is then the rest of its line.
        yield [(line, _words(text, is_text)) for line, text in read_lines(path)]

    for rows in readings():
        columns = range(min(max((len(row) for _, row in rows), default=1), 64))
        key = max(columns, key=lambda column: len({row[column] for _, row in naming(rows, column)}))
        if listed := naming(rows, key):
            break
    else:
        raise QuantkitError(
            f"{path}: names none of the samples, such as {names[0]!r}. "
            f"It needs a column of file names and one of labels."
        )
    first_line, first = listed[0]
    header = next((row for line, row in rows if line < first_line and len(row) >= len(first) and row[key]), [])
    if heading:
        choices = [column_named(path, header, heading, "--label-column")]
    else:
        filled = [column for column, text in enumerate(first) if text and column != key] or [int(not key)]
        choices = [column for column in filled if is_label(first[column])] or filled
        choices = [
            each for each in choices if any(word in cell(header, each).lower() for word in _LABEL_HEADINGS)
        ] or choices
    if len(choices) != 1:
        raise QuantkitError(
            f"{path}: it is not clear which of the columns {', '.join(map(repr, header or first))[:200]} holds the "
            f"labels. "
            "Give the table a header, and name that column with --label-column."
        )
    return [(line, row[key], cell(row, choices[0])) for line, row in listed]


def _words(line: str, is_text: bool) -> list[str]:
    if is_text:
        return [each.strip('"') for each in line.split(maxsplit=1)]
    return next(csv.reader([line], delimiter=" ", skipinitialspace=True))
