"""Samples from lines or a table of texts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import warn
from quantkit.core.types import Array, Feed, InputSpec
from quantkit.data.annotated import (
    GRADE_HEADINGS,
    PASSAGE_HEADINGS,
    QUERY_HEADINGS,
    TAG_HEADINGS,
    WORD_HEADINGS,
    Annotation,
    Relevance,
    question_rows,
    read_conll,
    read_squad,
    relevance_rows,
    tagged_rows,
)
from quantkit.data.config import DataConfig
from quantkit.data.facts import ModelFacts
from quantkit.data.samples import Item
from quantkit.data.table import TABLE_SUFFIXES, Lines, cell, column_among, column_named, headed, read_rows
from quantkit.data.tokenizer import Tokenizer
from quantkit.files.text import read_lines
from quantkit.report.figures import counted

# Exports name their inputs after the tokenizer's fields; nothing else tells them apart.
_FIELDS = (("mask", "mask"), ("type", "types"), ("segment", "types"), ("position", "positions"), ("ids", "ids"))


@dataclass(frozen=True)
class Texts:
    """By the sample's name: one text or a pair, and the label that the table has for it."""

    path: Path
    texts: dict[str, tuple[str, ...]]
    labels: dict[str, str] = field(default_factory=dict)
    annotations: Mapping[str, Annotation] = field(default_factory=dict)

    @classmethod
    def annotated(cls, path: Path, annotations: Mapping[str, Annotation]) -> "Texts":
        return cls(path, {name: each.texts for name, each in annotations.items()}, annotations=annotations)

    @property
    def annotation_kind(self) -> type[Annotation] | None:
        return next(map(type, self.annotations.values()), None)


def read_texts(path: Path, config: DataConfig) -> Texts:
    if not path.is_file():
        raise QuantkitError(f"{path}: is no file. Texts come as one file with a sample a line, or as a table.")
    if path.suffix.lower() not in TABLE_SUFFIXES and not (config.text_column or config.label_column):
        if sentences := read_conll(path):
            return Texts.annotated(path, sentences)
        return Texts(path, {f"line {number}": (line,) for number, line in read_lines(path)})
    if path.suffix.lower() == ".json" and (questions := read_squad(path)):
        return Texts.annotated(path, questions)
    named = [name.casefold() for name in (*config.text_column, config.label_column or "label")]
    header, rows = headed(read_rows(path), {"text", *named, *WORD_HEADINGS, *QUERY_HEADINGS})
    if not rows:
        raise QuantkitError(f"{path}: holds no rows of text. A table needs a header, and a row for each sample.")
    if long := next((line for line, row in rows if any(row[len(header) :])), None):
        raise QuantkitError(f"{path}, line {long}: has more cells than the header. Put its text in quotation marks.")
    if annotations := _annotations(path, header, rows, config):
        return Texts.annotated(path, annotations)
    return _plain_table(path, header, rows, config)


def _annotations(path: Path, header: Sequence[str], rows: Lines, config: DataConfig) -> dict[str, Annotation] | None:
    """Columns are known by their headings, unless --text-column names them for another use."""
    given = [column_named(path, header, name, "--text-column") for name in config.text_column]
    label = column_named(path, header, config.label_column, "--label-column") if config.label_column else None

    def columns(*headings: Sequence[str]) -> list[int]:
        return given or [each for names in headings if (each := column_among(header, names)) is not None]

    def labels(headings: Sequence[str]) -> int | None:
        return column_among(header, headings) if label is None else label

    is_open = config.task == "auto" and not given
    words, tags, pair = columns(WORD_HEADINGS), labels(TAG_HEADINGS), columns(QUERY_HEADINGS, PASSAGE_HEADINGS)
    if (is_open or config.task == "tag") and len(words) == 1 and tags is not None:
        has_many = any(re.search(r"[\s\[]", cell(row, tags)) for _, row in rows)
        return tagged_rows(path, rows, words[0], tags) if has_many else None
    if (is_open or config.task == "answer") and (questions := question_rows(path, header, rows)):
        return questions
    if (is_open or config.task == "retrieve") and len(pair) == 2:
        return relevance_rows(path, rows, pair[0], pair[1], labels(GRADE_HEADINGS))
    return None


def _plain_table(path: Path, header: Sequence[str], rows: Lines, config: DataConfig) -> Texts:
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
    named = {f"line {line}": row for line, row in rows if any(cell(row, column) for column in columns)}
    if len(named) < len(rows):
        warn(f"{path}: passed over {counted(len(rows) - len(named), 'row')} with no text.")
    return Texts(
        path,
        {name: tuple(cell(row, column) for column in columns) for name, row in named.items()},
        {} if label is None else {name: cell(row, label) for name, row in named.items()},
    )


def open_tokenizer(path: Path, specs: Sequence[InputSpec]) -> Tokenizer:
    return Tokenizer(path, _fixed_length(specs))


def _fixed_length(specs: Sequence[InputSpec]) -> int | None:
    return next((spec.shape[-1] for spec in specs if spec.shape and spec.shape[-1]), None)


def text_items(texts: Texts, tokenizer: Tokenizer, model: ModelFacts, cut_texts: dict[str, int]) -> list[Item]:
    """A text that fills the tokenizer's limit is entered in `cut_texts` when it is read."""
    specs, length = model.specs, _fixed_length(model.specs)
    fields = {spec: _field(spec, len(specs)) for spec in specs}
    if length is None and any(spec.batch > 1 for spec in specs):
        length = max((len(tokenizer.encode(each)["ids"]) for each in texts.texts.values()), default=None)

    def tokenize(name: str, text: tuple[str, ...], padded_to: int | None) -> dict[str, Array]:
        parts = tokenizer.encode(text, padded_to)
        if parts["mask"].sum() >= tokenizer.longest:
            cut_texts[name] = tokenizer.longest
        return parts

    def encode(name: str, text: tuple[str, ...]) -> Feed:
        parts = tokenize(name, text, length)
        return {
            spec.name: parts[key] if spec.shape and len(spec.shape) == 1 else parts[key][None]
            for spec, key in fields.items()
        }

    def encode_apart(name: str, pair: tuple[str, ...]) -> Feed:
        """A query and its passage, as a batch of two."""
        prompted = [(prompt + text,) for prompt, text in zip(prompts, pair, strict=True)]
        longest = length or max(len(tokenizer.encode(each)["ids"]) for each in prompted)
        rows = [tokenize(name, each, longest) for each in prompted]
        return {spec.name: np.stack([row[key] for row in rows]) for spec, key in fields.items()}

    if texts.annotation_kind is Relevance and not model.scores_pairs:
        prompts = model.prompts()
        return [Item(name, partial(encode_apart, name, pair), is_row=False) for name, pair in texts.texts.items()]
    return [Item(name, partial(encode, name, text)) for name, text in texts.texts.items()]


def _field(spec: InputSpec, inputs: int) -> str:
    found = next((key for word, key in _FIELDS if word in spec.name.lower()), "ids" if inputs == 1 else None)
    if found is None:
        raise QuantkitError(
            f"A tokenizer gives ids, masks and token types, but not the input {spec.name!r}. Use --reader."
        )
    return found
