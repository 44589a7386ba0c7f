"""This module reads tables as programs and spreadsheets save them: as CSV, TSV, JSON or JSON lines."""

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
# A spreadsheet's CSV has the separator of its locale.
_SEPARATORS = ",;\t|"
# This many characters at the start of a file are enough to show its separator.
_OPENING = 1 << 16
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# A table is the line number and the cells of each row that is not blank.
Lines = list[tuple[int, list[str]]]


def read_rows(path: Path) -> Lines:
    """Return a table's rows. The suffix says whether it is JSON, whose records get their keys as a first row."""
    suffix = path.suffix.lower()
    text = read_text(path)
    if suffix in _JSON_SUFFIXES:
        return _json_rows(path, text)
    csv.field_size_limit(LARGEST_TEXT)
    separator = _guess_separator(text[:_OPENING])
    # A TSV without tabs has one column, unless its header shows another separator. Its commas are then text.
    if suffix == ".tsv" and "\t" not in text[:_OPENING] and separator not in text.partition("\n")[0]:
        return _split_lines(text, "\t")
    rows = _parse_csv(text, separator)
    if rows is None:
        return _split_lines(text, separator)
    # Many a TSV has no quoting. There, a quotation mark is text, and must not join the rows up to the next one.
    if separator == "\t" and _has_swallowed_rows(rows):
        return _split_lines(text, separator)
    return rows


def _has_swallowed_rows(rows: Lines) -> bool:
    """Return whether a cell holds both a line break and a tab, as one does that runs over the rows of a TSV."""
    return any("\n" in text and "\t" in text for _, row in rows for text in row)


def _guess_separator(opening: str) -> str:
    """Return the separator that cuts the most rows to the same width."""

    def evenness_with(separator: str) -> float:
        return _evenness(_parse_csv(opening, separator, strict=False) or [])

    return max(_SEPARATORS, key=evenness_with)


def _parse_csv(text: str, separator: str, strict: bool = True) -> Lines | None:
    """Parse the text by CSV's rules of quoting, or return None if it breaks them."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    try:
        return _tidy((reader.line_num, row) for row in reader)
    except csv.Error:
        return None


def _split_lines(text: str, separator: str) -> Lines:
    """Make a row of each line, and split it at every separator. Quotes are removed only from around a whole cell."""
    numbered_lines = enumerate(text.split("\n"), 1)
    return _tidy((number, map(_unquoted, line.split(separator))) for number, line in numbered_lines)


def _unquoted(text: str) -> str:
    match = _QUOTED.fullmatch(text.strip())
    return match[1].replace('""', '"') if match else text


def _tidy(rows: Iterable[tuple[int, Iterable[str]]]) -> Lines:
    """Strip white space and zero-width spaces from each cell, and drop the rows that are blank."""
    tidied = []
    for line, row in rows:
        cells = [text.strip().strip("\u200b") for text in row]
        if any(cells):
            tidied.append((line, cells))
    return tidied


def _evenness(rows: Lines) -> float:
    """Return the share of the rows that have the most common width."""
    if not rows:
        return 0.0
    [(width, count)] = Counter(len(row) for _, row in rows).most_common(1)
    share = count / len(rows)
    # Any separator that does not occur gives one perfectly even column, so a single column counts half.
    return share if width > 1 else share / 2


def _json_rows(path: Path, text: str) -> Lines:
    """Return JSON records as a table, whose first row has every key that any record has."""
    records = _records(path, text)
    keys: dict[str, None] = {}
    for number, record in records:
        if not isinstance(record, dict):
            raise QuantkitError(f"{path}, record {number}: is not a JSON object. Write one for each sample.")
        keys.update(dict.fromkeys(record))
    if not keys:
        return []
    rows = [(0, list(keys))]
    for number, record in records:
        rows.append((number, [_as_cell(record.get(key)) for key in keys]))
    return rows


def _records(path: Path, text: str) -> list[tuple[int, Any]]:
    """Return the records of a JSON array with their positions, or those of JSON lines with their line numbers."""
    has_json_suffix = path.suffix.lower() == ".json"
    is_array = has_json_suffix and text.lstrip().startswith("[")
    # JSON lines close their first object on the first line.
    is_one_object = has_json_suffix and text.lstrip().partition("\n")[0].strip() == "{"
    is_one_document = is_array or is_one_object
    documents = [text] if is_one_document else text.split("\n")
    records = []
    for number, document in enumerate(documents, 1):
        if not document.strip():
            continue
        try:
            records.append((number, json.loads(document)))
        except (ValueError, RecursionError) as error:
            problem = f": is not valid JSON: {error}" if is_one_document else f", line {number}: is not a JSON object"
            raise QuantkitError(f"{path}{problem}. Write an array of objects, or one on each line.") from error
    if not is_array:
        return records
    [(_, entries)] = records
    # An array of strings is a table with the one column "text".
    return [(number, {"text": entry} if isinstance(entry, str) else entry) for number, entry in enumerate(entries, 1)]


def _as_cell(value: Any) -> str:
    """Return a JSON value as the text that a CSV would hold for it."""
    if value is None:
        return ""
    text = json.dumps(value) if isinstance(value, list | dict) else str(value)
    return whole_characters(text)


def whole_characters(text: str) -> str:
    """Replace each lone surrogate, which no tokenizer takes. Cutting a JSON text within an emoji leaves one."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def split_header(rows: Lines, headings: Collection[str] = ()) -> tuple[list[str], Lines]:
    """Return the header and the rows below it, and skip any title or comments above it.

    A title fills one cell where most rows fill several. A row that starts with # is a comment, unless it holds one of
    the expected `headings`.
    """
    if not rows:
        return [], []
    # The first thousand rows are enough to show the usual width.
    filled_counts = [sum(1 for text in row if text) for _, row in rows[:1000]]
    [(usual_count, _)] = Counter(filled_counts).most_common(1)
    for index, count in enumerate(filled_counts):
        _, (first, *others) = rows[index]
        header = [first.lstrip("# ") or first, *others]
        is_title = count < min(usual_count, 2)
        is_comment = first.startswith("#") and not any(heading.casefold() in headings for heading in header)
        if not is_title and not is_comment:
            return header, rows[index + 1 :]
    return [], []


def column_named(path: Path, header: Sequence[str], name: str, flag: str) -> int:
    """Return the index of the column that `flag` names. Without an exact match, letter case is ignored."""
    folded = [heading.casefold() for heading in header]
    if name.casefold() not in folded:
        raise QuantkitError(
            f"{path}: has no column {name!r} for {flag}. Its columns are {', '.join(map(repr, header))}."
        )
    return header.index(name) if name in header else folded.index(name.casefold())


def cell(row: Sequence[str], column: int) -> str:
    """Return a cell's text, which is empty if the row ends before that column."""
    return row[column] if column < len(row) else ""


def column_among(header: Sequence[str], headings: Sequence[str]) -> int | None:
    """Return the column of the first of these lower-case headings that the table has, or None."""
    folded = [heading.casefold() for heading in header]
    return next((folded.index(name) for name in headings if name in folded), None)
