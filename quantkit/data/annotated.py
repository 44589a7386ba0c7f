"""This module reads texts that come with their answers: tagged words, questions, and queries with passages."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from quantkit.core.errors import QuantkitError
from quantkit.data.table import Lines, cell, column_among, whole_characters
from quantkit.files.text import read_text

_CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
_TAG = re.compile(r"O|[BIESLU]-\S+")
WORD_HEADINGS = ("tokens", "words")
TAG_HEADINGS = ("ner_tags", "tags", "labels", "label")
QUERY_HEADINGS = ("query", "question", "anchor")
PASSAGE_HEADINGS = ("passage", "document", "positive")
GRADE_HEADINGS = ("relevance", "label", "score")


@dataclass(frozen=True)
class Tagged:
    """A sentence has a tag for each word, as in named-entity recognition."""

    words: Sequence[str]
    # A tag is a name, or a number written as text.
    tags: Sequence[str]

    @property
    def texts(self) -> tuple[str, ...]:
        return (" ".join(self.words),)


@dataclass(frozen=True)
class Question:
    """A question is answered by a span of its context, as in SQuAD."""

    question: str
    context: str
    # This is empty where the context does not answer the question.
    answers: Sequence[str]

    @property
    def texts(self) -> tuple[str, ...]:
        return self.question, self.context


@dataclass(frozen=True)
class Relevance:
    """The grade says how relevant a passage is to a query. Zero means not at all."""

    query: str
    passage: str
    grade: float

    @property
    def texts(self) -> tuple[str, ...]:
        return self.query, self.passage


Annotation = Tagged | Question | Relevance


def read_conll(path: Path) -> dict[str, Annotation] | None:
    """Return the tagged sentences of a CoNLL file, or None if the file holds other lines.

    Such a file has a word on each line, with its tag last, and a blank line after each sentence.
    """
    lines = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        fields = line.split()
        if not _is_comment(fields):
            lines.append((number, fields))
    filled = [(number, fields) for number, fields in lines if fields]
    untagged = [number for number, fields in filled if len(fields) < 2 or not _TAG.fullmatch(fields[-1])]
    # CoNLL-2003 itself comes in files called .txt and .testa, so any file counts if most of its lines are tagged.
    if path.suffix.lower() not in _CONLL_SUFFIXES and 2 * len(untagged) >= len(filled):
        return None
    if untagged:
        raise QuantkitError(f"{path}, line {untagged[0]}: is not a word followed by its tag, such as `Paris B-LOC`.")
    sentences: dict[str, Annotation] = {}
    for is_sentence, group in groupby(lines, lambda line: bool(line[1])):
        if is_sentence:
            rows = list(group)
            first_line, _ = rows[0]
            words = [fields[0] for _, fields in rows]
            tags = [fields[-1] for _, fields in rows]
            sentences[f"line {first_line}"] = Tagged(words, tags)
    return sentences


def _is_comment(fields: Sequence[str]) -> bool:
    """Return whether a CoNLL line is a document marker or a comment. A hashtag that has a tag is a word."""
    first = fields[0] if fields else ""
    return first == "-DOCSTART-" or (first.startswith("#") and not _TAG.fullmatch(fields[-1]))


def read_squad(path: Path) -> dict[str, Annotation] | None:
    """Return the questions of a file in SQuAD's form, or None if it is JSON of another kind."""
    try:
        articles = json.loads(read_text(path))["data"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    try:
        return {f"question {number}": question for number, question in enumerate(_questions(articles), 1)}
    except (TypeError, KeyError, AttributeError) as error:
        raise QuantkitError(
            f"{path}: is not in SQuAD's form, where `data` lists `paragraphs`, each with a `context` and its `qas`."
        ) from error


def _questions(articles: Any) -> Iterator[Question]:
    for article in articles:
        for paragraph in article["paragraphs"]:
            for entry in paragraph["qas"]:
                question = whole_characters(entry["question"].strip())
                context = whole_characters(paragraph["context"])
                answers = [] if entry.get("is_impossible") else [answer["text"] for answer in entry["answers"]]
                yield Question(question, context, answers)


def tagged_rows(path: Path, rows: Lines, word_column: int, tag_column: int) -> dict[str, Annotation]:
    """Read a table that has a list of words and a list of their tags in each row."""
    sentences: dict[str, Annotation] = {}
    for line, row in rows:
        words = _parse_list(cell(row, word_column))
        tags = _parse_list(cell(row, tag_column))
        if len(words) != len(tags):
            raise QuantkitError(f"{path}, line {line}: has {len(words)} tokens, but {len(tags)} tags.")
        sentences[f"line {line}"] = Tagged(words, tags)
    return sentences


def _parse_list(text: str) -> list[str]:
    """Parse a list as JSON, Python or numpy writes it, or as words with spaces between them."""
    if not (text.startswith("[") and text.endswith("]")):
        return text.split()
    try:
        return [whole_characters(str(item)) for item in json.loads(text)]
    except ValueError:
        # An item is in single quotes, in double quotes, or bare. Only one of the three groups is not empty.
        items = re.findall(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^\s,]+)""", text[1:-1])
        return [re.sub(r"\\(.)", r"\1", "".join(groups)) for groups in items]


def question_rows(path: Path, header: Sequence[str], rows: Lines) -> dict[str, Annotation] | None:
    """Read SQuAD as the hub's datasets write it, with `answers` as {"text": [...]}. Return None for other tables."""
    question_column = column_among(header, ["question"])
    context_column = column_among(header, ["context"])
    answers_column = column_among(header, ["answers"])
    if question_column is None or context_column is None or answers_column is None:
        return None
    questions: dict[str, Annotation] = {}
    for line, row in rows:
        try:
            answers = list(json.loads(cell(row, answers_column))["text"])
        except (ValueError, TypeError, KeyError) as error:
            raise QuantkitError(
                f'{path}, line {line}: its answers are not JSON of the form {{"text": [...]}}.'
            ) from error
        questions[f"line {line}"] = Question(cell(row, question_column), cell(row, context_column), answers)
    return questions or None


def relevance_rows(
    path: Path, rows: Lines, query_column: int, passage_column: int, grade_column: int | None
) -> dict[str, Annotation]:
    """Read a table of queries and passages. Without a column of grades, each passage is relevant to its query."""
    pairs: dict[str, Annotation] = {}
    for line, row in rows:
        query = cell(row, query_column)
        passage = cell(row, passage_column)
        grade = "1" if grade_column is None else cell(row, grade_column).casefold()
        # Spreadsheets write truth values, and in many locales a decimal comma.
        grade = {"true": "1", "false": "0"}.get(grade, grade).replace(",", ".")
        is_number = re.fullmatch(r"\+?\d+(\.\d*)?(e[+-]?\d\d?)?", grade)
        if not (is_number and query and passage):
            raise QuantkitError(f"{path}, line {line}: needs a query, a passage, and a relevance of 0 or more.")
        pairs[f"line {line}"] = Relevance(query, passage, float(grade))
    return pairs
