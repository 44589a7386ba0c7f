"""Tables as programs and spreadsheets save them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from quantkit.core.errors import QuantkitError
from quantkit.files.text import LARGEST_TEXT, read_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", *_JSON_SUFFIXES)
# A spreadsheet's CSV has the separator of its locale, which this many first characters show.
_SEPARATORS, _OPENING = ",;\t|", 1 << 16
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# Each row that is not blank, with its line's number.
Lines = list[tuple[int, list[str]]]


def read_rows(path: Path) -> Lines:
    """The extension says what it is. JSON records get their keys as a first row."""
    suffix, text = path.suffix.lower(), read_text(path)
    if suffix in _JSON_SUFFIXES:
        return _json_rows(path, text)
    csv.field_size_limit(LARGEST_TEXT)
    separator = _separator(text[:_OPENING])
    if suffix == ".tsv" and "\t" not in text[:_OPENING] and separator not in text.partition("\n")[0]:
        return _by_line(text, "\t")
    rows = _cut(text, separator)
    # Many a TSV has no quoting. There, a quotation mark is text, and must not join the rows up to the next one.
    if rows is None or (separator == "\t" and any("\n" in cell and "\t" in cell for _, row in rows for cell in row)):
        return _by_line(text, separator)
    return rows


def _separator(opening: str) -> str:
    return max(_SEPARATORS, key=lambda each: _evenness(_cut(opening, each, strict=False) or []))


def _cut(text: str, separator: str, strict: bool = True) -> Lines | None:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        return _tidy((reader.line_num, row) for row in reader)
    except csv.Error:
        return None


def _by_line(text: str, separator: str) -> Lines:
    def unquoted(cell: str) -> str:
        return found[1].replace('""', '"') if (found := _QUOTED.fullmatch(cell.strip())) else cell

    return _tidy((number, map(unquoted, line.split(separator))) for number, line in enumerate(text.split("\n"), 1))


def _tidy(rows: Iterable[tuple[int, Iterable[str]]]) -> Lines:
    stripped = ((line, [cell.strip().strip("\u200b") for cell in row]) for line, row in rows)
    return [(line, row) for line, row in stripped if any(row)]


def _evenness(rows: Lines) -> float:
    """The share of the rows that have the usual width. Any separator that does not occur gives one even column."""
    width, count = Counter(len(row) for _, row in rows).most_common(1)[0] if rows else (0, 0)
    return count / max(len(rows), 1) * (1 if width > 1 else 0.5)


def _json_rows(path: Path, text: str) -> Lines:
    records = _records(path, text)
    if other := next((number for number, record in records if not isinstance(record, dict)), None):
        raise QuantkitError(f"{path}, record {other}: is not a JSON object. Write one for each sample.")
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    return (
        [(0, keys), *((number, [_as_cell(each.get(key)) for key in keys]) for number, each in records)] if keys else []
    )


def _records(path: Path, text: str) -> list[tuple[int, Any]]:
    """Of an array, by their place in it; or of JSON lines, by their line."""
    is_array = text.lstrip().startswith("[") and path.suffix.lower() == ".json"
    # JSON lines close their first object on the first line.
    is_whole = is_array or (path.suffix.lower() == ".json" and text.lstrip().partition("\n")[0].strip() == "{")
    records = []
    for number, line in [(1, text)] if is_whole else enumerate(text.split("\n"), 1):
        try:
            records += [(number, json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            problem = f": is not valid JSON: {error}" if is_whole else f", line {number}: is not a JSON object"
            raise QuantkitError(f"{path}{problem}. Write an array of objects, or one on each line.") from error
    if is_array:
        return [
            (place, {"text": each} if isinstance(each, str) else each) for place, each in enumerate(records[0][1], 1)
        ]
    return records


def _as_cell(value: Any) -> str:
    return whole_characters(
        "" if value is None else json.dumps(value) if isinstance(value, list | dict) else str(value)
    )


def whole_characters(text: str) -> str:
    """JSON can hold half of an emoji, as a text that was cut short leaves it. No tokenizer takes that."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def headed(rows: Lines, headings: Collection[str] = ()) -> tuple[list[str], Lines]:
    """The header and the rows below it. A title above the header fills fewer cells than it does.

    A row that starts with # is a comment, unless it holds one of the expected `headings`.
    """
    filled = [sum(map(bool, row)) for _, row in rows[:1000]]
    least = min(Counter(filled).most_common(1)[0][0], 2) if rows else 0
    for index, count in enumerate(filled):
        first, *others = rows[index][1]
        header = [first.lstrip("# ") or first, *others]
        if count >= least and (first[:1] != "#" or any(each.casefold() in headings for each in header)):
            return header, rows[index + 1 :]
    return [], []


def column_named(path: Path, header: Sequence[str], name: str, flag: str) -> int:
    folded = [each.casefold() for each in header]
    if name.casefold() not in folded:
        raise QuantkitError(
            f"{path}: has no column {name!r} for {flag}. Its columns are {', '.join(map(repr, header))}."
        )
    return header.index(name) if name in header else folded.index(name.casefold())


def cell(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def column_among(header: Sequence[str], headings: Sequence[str]) -> int | None:
    """That of the first of these headings that the table has."""
    folded = [each.casefold() for each in header]
    return next((folded.index(name) for name in headings if name in folded), None)
