"""Tables as programs and spreadsheets save them."""

import csv
import io
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from quantkit.core.errors import QuantkitError
from quantkit.core.text import read_lines, read_text

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
# Each row that is not blank, with its line's number.
Lines = list[tuple[int, list[str]]]


def read_rows(path: Path, separators: str = ",;\t|") -> Lines:
    """Cut by the separator that gives the most rows of one width. JSON lines get their keys as a first row."""
    if path.suffix.lower() == ".jsonl":
        return _json_rows(path)
    text = read_text(path)
    # Many a TSV has no quoting, and a lone quotation mark there is text.
    readings = [_cut(text, each, quoting) for each in separators for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE)]
    return max(readings, key=_evenness)


def _cut(text: str, separator: str, quoting: Literal[0, 3]) -> Lines:
    reader = csv.reader(io.StringIO(text), delimiter=separator, quoting=quoting, skipinitialspace=True, strict=True)
    try:
        rows = [(reader.line_num, [cell.strip().strip("\u200b") for cell in row]) for row in reader]
    except csv.Error:
        return []
    return [(line, row) for line, row in rows if any(row)]


def _evenness(rows: Lines) -> tuple[float, int]:
    widths = Counter(len(row) for _, row in rows)
    width, count = widths.most_common(1)[0] if rows else (0, 0)
    # Any separator that does not occur gives one even column.
    return count / max(len(rows), 1) * (1 if width > 1 else 0.5), -len(rows)


def _json_rows(path: Path) -> Lines:
    records = []
    for number, line in read_lines(path):
        try:
            records.append((number, dict(json.loads(line))))
        except (ValueError, TypeError, RecursionError) as error:
            raise QuantkitError(f"{path}, line {number}: is not a JSON object. Write one on each line.") from error
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    cells = [
        (number, ["" if record.get(key) is None else str(record[key]) for key in keys]) for number, record in records
    ]
    return [(0, list(map(str, keys))), *cells] if keys else []


def headed(rows: Lines) -> tuple[list[str], Lines]:
    """The header and the rows below it. A title above the header fills fewer cells than it does."""
    filled = [sum(map(bool, row)) for _, row in rows]
    least = min(Counter(filled).most_common(1)[0][0], 2) if rows else 0
    start = next((index for index, count in enumerate(filled) if count >= least and rows[index][1][0][:1] != "#"), None)
    return ([], []) if start is None else (rows[start][1], rows[start + 1 :])


def column_named(path: Path, header: Sequence[str], name: str, flag: str) -> int:
    folded = [each.casefold() for each in header]
    if name.casefold() not in folded:
        raise QuantkitError(
            f"{path}: has no column {name!r} for {flag}. Its columns are {', '.join(map(repr, header))}."
        )
    return header.index(name) if name in header else folded.index(name.casefold())


def cell(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""
