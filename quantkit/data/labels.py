"""This module reads labels that are classes or texts, from class folders or from a table with a row a sample."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from quantkit.core.errors import QuantkitError
from quantkit.core.events import note
from quantkit.data.class_names import class_named
from quantkit.data.discovery import find_files
from quantkit.data.table import Lines, cell, column_named, read_rows
from quantkit.files.text import read_lines

_LABEL_HEADINGS = ("label", "class", "target", "category", "text", "transcript")
# The samples' names are sought in this many columns, so that a very wide table does not take long.
_MOST_KEY_COLUMNS = 64
T = TypeVar("T")


class _LabelRow(NamedTuple):
    line: int
    sample: str
    label: str


def class_labels(path: Path, names: Sequence[str], classes: Sequence[str], column: str | None) -> dict[str, int]:
    """Return the class of each named sample. `classes` are the model's own class names, if it has any."""
    if path.is_dir():
        return matched(path, names, _from_folders(path, classes))
    rows = _from_table(path, names, column, partial(is_class, classes=classes))
    known = [(row.sample, as_class(f"{path}, line {row.line}", row.label, classes)) for row in rows]
    return matched(path, names, known)


def text_labels(path: Path, names: Sequence[str], column: str | None) -> dict[str, str]:
    """Return the reference text of each named sample, such as a clip's transcript."""
    rows = _from_table(path, names, column, is_label=bool, is_text=True)
    return matched(path, names, [(row.sample, row.label) for row in rows])


def is_class(text: str, classes: Sequence[str]) -> bool:
    """Return whether a text is a class's name or number."""
    return _class_number(text, classes) is not None


def as_class(place: str, text: str, classes: Sequence[str]) -> int:
    """Return the class that a text names or numbers. `place` says where it was read, for the error."""
    if not text:
        raise QuantkitError(f"{place}: has no class. Give each sample one.")
    number = _class_number(text, classes)
    if number is None:
        raise QuantkitError(f"{place}: {text!r} is not a class number. Write the index of the model's output, from 0.")
    return number


def matched(path: Path, names: Sequence[str], known: Iterable[tuple[str, T]]) -> dict[str, T]:
    """Return the label of each named sample, from `known` pairs of a name and a label.

    A label file may spell a name with more or fewer folders, or without its suffix. The most exact match decides, and
    must give only one label.
    """
    labels_by_form: dict[str, set[T]] = {}
    for key, label in known:
        for form in _name_forms(key):
            labels_by_form.setdefault(form, set()).add(label)
    labels = {}
    for name in names:
        found = next((labels_by_form[form] for form in _name_forms(name) if form in labels_by_form), set())
        if len(found) != 1:
            problem = "different labels" if found else "no label"
            raise QuantkitError(
                f"{path}: has {problem} for {name!r}. Give each sample one, under its path within the data folder."
            )
        [labels[name]] = found
    return labels


def _name_forms(name: str) -> list[str]:
    """Return the ways of naming a sample, most exact first: its path, each shorter tail of that, and its stem.

    A row of a stacked array, a reader's sample or a line of text goes by its name or its number.
    """
    numbered = re.search(r"\[(\d+)\]$|^(?:sample|line) (\d+)$", name)
    if numbered:
        return [name, numbered[1] or numbered[2]]
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))
    tails = ["/".join(path.parts[start:]) for start in range(len(path.parts))]
    return [*tails, path.stem]


def class_folders(root: Path) -> list[str]:
    """Return the sorted names of a tree's class folders, without hidden ones."""
    return sorted(entry.name for entry in root.iterdir() if entry.is_dir() and not entry.name.startswith((".", "__")))


def _from_folders(root: Path, classes: Sequence[str]) -> list[tuple[str, int]]:
    """Return the name and the class of each file, in a tree that has a folder for each class.

    The folders are the model's class names, or else class numbers. Failing both, they are numbered in sorted order.
    """
    folders = class_folders(root)
    if not folders:
        raise QuantkitError(
            f"{root}: has no class folders. Pass a folder with one for each class, or a CSV of file and class."
        )
    named = [class_named(name, classes) for name in folders]
    if None not in named:
        numbers = [number for number in named if number is not None]
    elif all(name.isdecimal() for name in folders):
        numbers = list(map(int, folders))
    else:
        numbers = list(range(len(folders)))
        note(
            "Classes are numbered by their folders' sorted names, "
            f"{folders[0]!r} as 0 to {folders[-1]!r} as {numbers[-1]}."
        )
    labels = []
    for folder, number in zip(folders, numbers, strict=True):
        labels += [(f"{folder}/{name}", number) for name in find_files(root / folder)]
    return labels


def _class_number(text: str, classes: Sequence[str]) -> int | None:
    """Return the class that a text gives by name or as a whole number, or None if it gives none."""
    named = class_named(text, classes)
    if named is not None:
        return named
    # Spreadsheets write 7 as 7.0, 7,00 or '7. Exactly three zeros could be a group of thousands.
    whole = re.fullmatch(r"['+]?(\d+)(?:[.,](?:0{1,2}|0{4,}))?", text)
    if whole:
        return int(whole[1])
    # numpy's savetxt writes it as 7.000000000000000000e+00.
    scientific = re.fullmatch(r"\d(\.\d+)?[eE]\+0?\d", text)
    if scientific and float(text).is_integer():
        return int(float(text))
    return None


def _from_table(
    path: Path, names: Sequence[str], heading: str | None, is_label: Callable[[str], bool], is_text: bool = False
) -> list[_LabelRow]:
    """Return the rows of a label table that name one of the samples.

    The column of names is found by its contents. So is the column of labels, unless `heading` names it.
    """
    wanted: set[str] = set()
    for name in names:
        wanted.update(_name_forms(name))
    for rows in _readings(path, is_text):
        key_column = _find_key_column(rows, wanted)
        sample_rows = _rows_naming(rows, key_column, wanted)
        if sample_rows:
            break
    else:
        raise QuantkitError(
            f"{path}: names none of the samples, such as {names[0]!r}. "
            "It needs a column of file names and one of labels."
        )

    first_line, first_row = sample_rows[0]
    # The header is the first row above the samples that is as wide as they are, and has a heading for their names.
    rows_above = (row for line, row in rows if line < first_line)
    header = next((row for row in rows_above if len(row) >= len(first_row) and row[key_column]), [])
    if heading:
        candidates = [column_named(path, header, heading, "--label-column")]
    else:
        candidates = _likely_label_columns(header, first_row, key_column, is_label)
    if len(candidates) != 1:
        columns = ", ".join(map(repr, header or first_row))[:200]
        raise QuantkitError(
            f"{path}: it is not clear which of the columns {columns} holds the labels. "
            "Give the table a header, and name that column with --label-column."
        )
    return [_LabelRow(line, row[key_column], cell(row, candidates[0])) for line, row in sample_rows]


def _readings(path: Path, is_text: bool) -> Iterator[Lines]:
    """Yield the file as a table, and then as lines with spaces between their cells, in case that fails."""
    yield read_rows(path)
    yield [(line, _split_at_spaces(text, is_text)) for line, text in read_lines(path)]


def _rows_naming(rows: Lines, column: int, wanted: set[str]) -> Lines:
    """Return the rows that have one of the wanted names in this column, and another cell for its label."""
    naming = []
    for line, row in rows:
        name = cell(row, column)
        if len(row) > 1 and name and not wanted.isdisjoint(_name_forms(name)):
            naming.append((line, row))
    return naming


def _find_key_column(rows: Lines, wanted: set[str]) -> int:
    """Return the column that names the most different samples."""

    def distinct_samples(column: int) -> int:
        return len({row[column] for _, row in _rows_naming(rows, column, wanted)})

    width = max((len(row) for _, row in rows), default=1)
    return max(range(min(width, _MOST_KEY_COLUMNS)), key=distinct_samples)


def _likely_label_columns(
    header: Sequence[str], row: Sequence[str], key_column: int, is_label: Callable[[str], bool]
) -> list[int]:
    """Narrow the columns down by what a sample's row holds, and then by heading. A test that none passes is skipped."""
    filled = [column for column, text in enumerate(row) if text and column != key_column]
    if not filled:
        # The row's label is missing, so the first other column is taken.
        filled = [1 if key_column == 0 else 0]
    plausible = [column for column in filled if is_label(row[column])] or filled
    with_label_heading = []
    for column in plausible:
        heading = cell(header, column).lower()
        if any(word in heading for word in _LABEL_HEADINGS):
            with_label_heading.append(column)
    return with_label_heading or plausible


def _split_at_spaces(line: str, is_text: bool) -> list[str]:
    """Split a line into cells at its spaces. As in LibriSpeech, a text label is all the rest of its line."""
    if is_text:
        return [part.strip('"') for part in line.split(maxsplit=1)]
    return next(csv.reader([line], delimiter=" ", skipinitialspace=True))
