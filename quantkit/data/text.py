"""Samples from lines or a table of texts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import warn
from quantkit.core.text import read_lines
from quantkit.core.types import Feed, InputSpec
from quantkit.core.wording import counted
from quantkit.data.config import DataConfig
from quantkit.data.samples import Item
from quantkit.data.table import TABLE_SUFFIXES, cell, column_named, headed, read_rows
from quantkit.data.tokenizer import Tokenizer

# Exports name their inputs after the tokenizer's fields; nothing else tells them apart.
_FIELDS = (("mask", "mask"), ("type", "types"), ("segment", "types"), ("position", "positions"), ("ids", "ids"))


@dataclass(frozen=True)
class Texts:
    """By the sample's name: one text or a pair, and the label that the table has for it."""

    path: Path
    texts: dict[str, tuple[str, ...]]
    labels: dict[str, str] = field(default_factory=dict)


def read_texts(path: Path, config: DataConfig) -> Texts:
    if not path.is_file():
        raise QuantkitError(f"{path}: is no file. Texts come as one file with a sample a line, or as a table.")
    if path.suffix.lower() not in TABLE_SUFFIXES and not (config.text_column or config.label_column):
        return Texts(path, {f"line {number}": (line,) for number, line in read_lines(path)})
    header, rows = headed(read_rows(path))
    if not rows:
        raise QuantkitError(f"{path}: holds no rows of text. A table needs a header, and a row for each sample.")
    label = None
    if config.label_column or "label" in map(str.casefold, header):
        label = column_named(path, header, config.label_column or "label", "--label-column")
    columns = [column_named(path, header, name, "--text-column") for name in config.text_column]
    if len(columns) > 2:
        raise UsageError("--text-column names one text, or the two of a pair. Pass it at most twice.")
    if not columns:
        others = (column for column in range(len(header)) if column != label)
        columns = [column for column in others if any(re.search(r"[^\W\d]", cell(row, column)) for _, row in rows)]
        columns = [column for column in columns if header[column].casefold() == "text"] or columns
        if len(columns) != 1 or (label is None and len(header) > 1 and re.fullmatch(r"[\d.]+", header[-1])):
            raise QuantkitError(
                f"{path}: it is not clear which of the columns {', '.join(map(repr, header))[:200]} holds the texts. "
                "Name it with --text-column, twice for pairs. The first row must be a header."
            )
    if long := next((line for line, row in rows if any(row[len(header) :])), None):
        raise QuantkitError(f"{path}, line {long}: has more cells than the header. Put its text in quotation marks.")
    named = {f"line {line}": row for line, row in rows if any(cell(row, column) for column in columns)}
    if len(named) < len(rows):
        warn(f"{path}: passed over {counted(len(rows) - len(named), 'row')} with no text.")
    return Texts(
        path,
        {name: tuple(cell(row, column) for column in columns) for name, row in named.items()},
        {} if label is None else {name: cell(row, label) for name, row in named.items()},
    )


def text_items(texts: Texts, tokenizer_path: Path, specs: Sequence[InputSpec]) -> list[Item]:
    fields = {spec: _field(spec, len(specs)) for spec in specs}
    length = next((spec.shape[-1] for spec in specs if spec.shape and spec.shape[-1]), None)
    tokenizer = Tokenizer(tokenizer_path, length)
    if length is None and any(spec.batch > 1 for spec in specs):
        length = max((len(tokenizer.encode(each)["ids"]) for each in texts.texts.values()), default=None)

    def encode(text: tuple[str, ...]) -> Feed:
        parts = tokenizer.encode(text, length)
        return {
            spec.name: parts[key] if spec.shape and len(spec.shape) == 1 else parts[key][None]
            for spec, key in fields.items()
        }

    return [Item(name, partial(encode, text)) for name, text in texts.texts.items()]


def _field(spec: InputSpec, inputs: int) -> str:
    found = next((key for word, key in _FIELDS if word in spec.name.lower()), "ids" if inputs == 1 else None)
    if found is None:
        raise QuantkitError(
            f"A tokenizer gives ids, masks and token types, but not the input {spec.name!r}. Use --reader."
        )
    return found
