"""This module reads texts from lines or from a table, and tokenizes them into samples."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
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
from quantkit.data.chat import TEMPLATE_FILE, TOKENIZER_CONFIG, Conversation, chat_template_beside, has_chat_template
from quantkit.data.config import DataConfig
from quantkit.data.conversations import holds_messages, message_rows, prompt_rows
from quantkit.data.facts import ModelFacts
from quantkit.data.samples import Item
from quantkit.data.table import TABLE_SUFFIXES, Lines, cell, column_among, column_named, read_rows, split_header
from quantkit.data.tokenizer import Tokenizer
from quantkit.files.text import read_lines
from quantkit.report.figures import counted

# Exports name their inputs after the tokenizer's fields; nothing else tells them apart.
# Each pair is a word in an input's name and the field that it gets. "ids" is last, since "position_ids" holds it too.
_FIELDS = (("mask", "mask"), ("type", "types"), ("segment", "types"), ("position", "positions"), ("ids", "ids"))


@dataclass(frozen=True)
class Texts:
    """Each sample's name maps to its one text or pair of texts, and to any label or annotation that the file has."""

    path: Path
    texts: dict[str, tuple[str, ...]]
    labels: dict[str, str] = field(default_factory=dict)
    annotations: Mapping[str, Annotation] = field(default_factory=dict)
    # Where the texts are what a chat template made of conversations, these are the conversations.
    conversations: Mapping[str, Conversation] = field(default_factory=dict)

    @classmethod
    def annotated(cls, path: Path, annotations: Mapping[str, Annotation]) -> "Texts":
        texts = {name: annotation.texts for name, annotation in annotations.items()}
        return cls(path, texts, annotations=annotations)

    @property
    def annotation_kind(self) -> type[Annotation] | None:
        """Return the class that all the annotations share, or None if there are none."""
        return next(map(type, self.annotations.values()), None)


def read_texts(path: Path, config: DataConfig, tokenizer_file: Path | None = None, generates: bool = False) -> Texts:
    """Read a file of texts: plain lines, CoNLL, SQuAD's JSON, or a table.

    Conversations are put in the chat template beside `tokenizer_file`. So are prompts, if the model `generates` text.
    """
    if not path.is_file():
        raise QuantkitError(f"{path}: is no file. Texts come as one file with a sample a line, or as a table.")
    is_table = path.suffix.lower() in TABLE_SUFFIXES or config.text_column or config.label_column
    if not is_table:
        sentences = read_conll(path)
        if sentences:
            return Texts.annotated(path, sentences)
        return Texts(path, {f"line {number}": (line,) for number, line in read_lines(path)})
    if path.suffix.lower() == ".json":
        questions = read_squad(path)
        if questions:
            return Texts.annotated(path, questions)

    named_columns = [name.casefold() for name in (*config.text_column, config.label_column or "label")]
    header, rows = split_header(read_rows(path), {"text", *named_columns, *WORD_HEADINGS, *QUERY_HEADINGS})
    if not rows:
        raise QuantkitError(f"{path}: holds no rows of text. A table needs a header, and a row for each sample.")
    for line, row in rows:
        if any(row[len(header) :]):
            raise QuantkitError(
                f"{path}, line {line}: has more cells than the header. Put its text in quotation marks."
            )
    is_chat_model = generates and tokenizer_file is not None and has_chat_template(tokenizer_file)
    conversations = _conversations(path, header, rows, config, is_chat_model)
    if conversations:
        return _in_chat_template(path, header, rows, config, conversations, tokenizer_file)
    annotations = _annotations(path, header, rows, config)
    if annotations:
        return Texts.annotated(path, annotations)
    return _plain_table(path, header, rows, config)


def _conversations(
    path: Path, header: Sequence[str], rows: Lines, config: DataConfig, is_chat_model: bool
) -> dict[str, Conversation]:
    """Read a table's lists of messages, or its prompts for a chat model. Return nothing if it holds plain texts."""
    if config.text_column:
        column = column_named(path, header, config.text_column[0], "--text-column")
        is_chat = len(config.text_column) == 1 and holds_messages(rows, column)
        return message_rows(path, header, rows, column) if is_chat else {}
    if column_among(header, ["text"]) is not None:
        return {}
    messages_column = column_among(header, ["messages"])
    if messages_column is not None and holds_messages(rows, messages_column):
        return message_rows(path, header, rows, messages_column)
    prompt_column = column_among(header, ["prompt"])
    if prompt_column is None or not is_chat_model:
        return {}
    if holds_messages(rows, prompt_column):
        return message_rows(path, header, rows, prompt_column)
    note(f"{path}: its prompts are put in the model's chat template. With --text-column prompt, they are read as is.")
    return prompt_rows(header, rows, prompt_column)


def _in_chat_template(
    path: Path,
    header: Sequence[str],
    rows: Lines,
    config: DataConfig,
    conversations: Mapping[str, Conversation],
    tokenizer_file: Path | None,
) -> Texts:
    """Render each of a table's conversations as the text that the model is served, and keep any labels."""
    template = chat_template_beside(tokenizer_file) if tokenizer_file else None
    if template is None:
        raise QuantkitError(
            f"{path}: holds conversations, but there is no chat template beside {tokenizer_file}. Put the model's "
            f"{TEMPLATE_FILE} or its {TOKENIZER_CONFIG} there, or pass plain texts."
        )
    if len(conversations) < len(rows):
        warn(f"{path}: passed over {counted(len(rows) - len(conversations), 'row')} with no text.")
    texts: dict[str, tuple[str, ...]] = {}
    for name, conversation in conversations.items():
        texts[name] = (template.render(conversation, f"{path}, {name}"),)
    label_column = _label_column(path, header, config)
    labels = {}
    if label_column is not None:
        labels = {f"line {line}": cell(row, label_column) for line, row in rows if f"line {line}" in texts}
    return Texts(path, texts, labels, conversations=conversations)


def _label_column(path: Path, header: Sequence[str], config: DataConfig) -> int | None:
    if config.label_column or "label" in map(str.casefold, header):
        return column_named(path, header, config.label_column or "label", "--label-column")
    return None


def _annotations(path: Path, header: Sequence[str], rows: Lines, config: DataConfig) -> dict[str, Annotation] | None:
    """Read a table as tagged words, questions, or queries with passages. Return None if it holds none of these.

    The headings say which it is. Once --text-column names the columns, only an explicit task does.
    """
    given_columns = [column_named(path, header, name, "--text-column") for name in config.text_column]
    given_label = column_named(path, header, config.label_column, "--label-column") if config.label_column else None

    def text_columns(*heading_choices: Sequence[str]) -> list[int]:
        columns = [column_among(header, headings) for headings in heading_choices]
        return given_columns or [column for column in columns if column is not None]

    def label_column(headings: Sequence[str]) -> int | None:
        return column_among(header, headings) if given_label is None else given_label

    may_detect_task = config.task == "auto" and not given_columns
    if may_detect_task or config.task == "tag":
        word_columns = text_columns(WORD_HEADINGS)
        tag_column = label_column(TAG_HEADINGS)
        if len(word_columns) == 1 and tag_column is not None:
            # A table with a single label in each row is for classification.
            has_tag_lists = any(re.search(r"[\s\[]", cell(row, tag_column)) for _, row in rows)
            return tagged_rows(path, rows, word_columns[0], tag_column) if has_tag_lists else None
    if may_detect_task or config.task == "answer":
        questions = question_rows(path, header, rows)
        if questions:
            return questions
    if may_detect_task or config.task == "retrieve":
        pair = text_columns(QUERY_HEADINGS, PASSAGE_HEADINGS)
        if len(pair) == 2:
            return relevance_rows(path, rows, pair[0], pair[1], label_column(GRADE_HEADINGS))
    return None


def _plain_table(path: Path, header: Sequence[str], rows: Lines, config: DataConfig) -> Texts:
    """Read a table that has one text or a pair in each row, and perhaps a label."""
    label_column = _label_column(path, header, config)
    columns = [column_named(path, header, name, "--text-column") for name in config.text_column]
    if len(columns) > 2:
        raise UsageError("--text-column names one text, or the two of a pair. Pass it at most twice.")
    if not columns:
        columns = [_find_text_column(path, header, rows, label_column)]
    texts = {}
    labels = {}
    rows_without_text = 0
    for line, row in rows:
        row_texts = tuple(cell(row, column) for column in columns)
        if not any(row_texts):
            rows_without_text += 1
            continue
        texts[f"line {line}"] = row_texts
        if label_column is not None:
            labels[f"line {line}"] = cell(row, label_column)
    if rows_without_text:
        warn(f"{path}: passed over {counted(rows_without_text, 'row')} with no text.")
    return Texts(path, texts, labels)


def _find_text_column(path: Path, header: Sequence[str], rows: Lines, label_column: int | None) -> int:
    """Return the only column that holds letters, or the one among those that is called "text"."""
    with_letters = []
    for column in range(len(header)):
        if column != label_column and any(re.search(r"[^\W\d]", cell(row, column)) for _, row in rows):
            with_letters.append(column)
    called_text = [column for column in with_letters if header[column].casefold() == "text"]
    candidates = called_text or with_letters
    # A number as the last heading is probably the first sample's label, in a table that has no header.
    lacks_header = label_column is None and len(header) > 1 and re.fullmatch(r"[\d.]+", header[-1])
    if len(candidates) != 1 or lacks_header:
        raise QuantkitError(
            f"{path}: it is not clear which of the columns {', '.join(map(repr, header))[:200]} holds the texts. "
            "Name it with --text-column, twice for pairs. The first row must be a header."
        )
    return candidates[0]


def open_tokenizer(path: Path, model: ModelFacts) -> Tokenizer:
    """Open a tokenizer that truncates to the inputs' fixed length, or else to that of sentence-transformers."""
    return Tokenizer(path, _fixed_length(model.specs) or model.longest_text())


def _fixed_length(specs: Sequence[InputSpec]) -> int | None:
    """Return the sequence length that the inputs declare, or None if it is dynamic."""
    return next((spec.shape[-1] for spec in specs if spec.shape and spec.shape[-1]), None)


def text_items(texts: Texts, tokenizer: Tokenizer, model: ModelFacts, cut_texts: dict[str, int]) -> list[Item]:
    """Return an item for each text, which is tokenized when it is loaded.

    A text that fills the tokenizer's limit is then entered in `cut_texts`, so that the user can be told of it.
    """
    specs = model.specs
    length = _fixed_length(specs)
    fields = {spec: _tokenizer_field(spec, len(specs)) for spec in specs}
    if length is None and any(spec.batch > 1 for spec in specs):
        # The rows of a batch need one length, so all texts are padded to the longest.
        length = max((len(tokenizer.encode(text)["ids"]) for text in texts.texts.values()), default=None)

    def tokenize(name: str, text: tuple[str, ...], padded_to: int | None) -> dict[str, Array]:
        parts = tokenizer.encode(text, padded_to)
        if parts["mask"].sum() >= tokenizer.longest:
            cut_texts[name] = tokenizer.longest
        return parts

    def encode(name: str, text: tuple[str, ...]) -> Feed:
        parts = tokenize(name, text, length)
        feed = {}
        for spec, key in fields.items():
            takes_no_batch = spec.shape and len(spec.shape) == 1
            feed[spec.name] = parts[key] if takes_no_batch else parts[key][None]
        return feed

    def encode_apart(name: str, pair: tuple[str, ...]) -> Feed:
        """Encode a query and its passage as a batch of two, for a model that embeds each by itself."""
        prompted = [(prompt + text,) for prompt, text in zip(prompts, pair, strict=True)]
        longest = length or max(len(tokenizer.encode(text)["ids"]) for text in prompted)
        rows = [tokenize(name, text, longest) for text in prompted]
        return {spec.name: np.stack([row[key] for row in rows]) for spec, key in fields.items()}

    if texts.annotation_kind is Relevance and not model.scores_pairs:
        prompts = model.prompts()
        return [Item(name, partial(encode_apart, name, pair), is_row=False) for name, pair in texts.texts.items()]
    return [Item(name, partial(encode, name, text)) for name, text in texts.texts.items()]


def _tokenizer_field(spec: InputSpec, input_count: int) -> str:
    """Return which of the tokenizer's fields an input takes, by its name. A model's only input takes the ids."""
    for word, key in _FIELDS:
        if word in spec.name.lower():
            return key
    if input_count == 1:
        return "ids"
    raise QuantkitError(f"A tokenizer gives ids, masks and token types, but not the input {spec.name!r}. Use --reader.")
