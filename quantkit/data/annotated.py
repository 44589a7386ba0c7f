"""Texts that come with their answers: tagged words, questions on a context, and queries with their passages."""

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
    words: Sequence[str]
    # Names, or numbers as text.
    tags: Sequence[str]

    @property
    def texts(self) -> tuple[str, ...]:
        return (" ".join(self.words),)


@dataclass(frozen=True)
class Question:
    question: str
    context: str
    # None of them, where the context does not answer it.
    answers: Sequence[str]

    @property
    def texts(self) -> tuple[str, ...]:
        return self.question, self.context


@dataclass(frozen=True)
class Relevance:
    query: str
    passage: str
    grade: float

    @property
    def texts(self) -> tuple[str, ...]:
        return self.query, self.passage


Annotation = Tagged | Question | Relevance


def read_conll(path: Path) -> dict[str, Annotation] | None:
    """A word a line with its tag last, and a blank line after a sentence. None for a file of other lines."""
    lines = [(number, line.split()) for number, line in enumerate(read_text(path).split("\n"), 1)]
    lines = [(number, fields) for number, fields in lines if not _is_remark(fields)]
    wrong = [number for number, fields in lines if fields and not (len(fields) > 1 and _TAG.fullmatch(fields[-1]))]
    # CoNLL-2003 itself comes in files called .txt and .testa.
    if path.suffix.lower() not in _CONLL_SUFFIXES and 2 * len(wrong) >= sum(bool(fields) for _, fields in lines):
        return None
    if wrong:
        raise QuantkitError(f"{path}, line {wrong[0]}: is not a word followed by its tag, such as `Paris B-LOC`.")
    sentences = [list(group) for filled, group in groupby(lines, lambda line: bool(line[1])) if filled]
    return {
        f"line {rows[0][0]}": Tagged([fields[0] for _, fields in rows], [fields[-1] for _, fields in rows])
        for rows in sentences
    }


def _is_remark(fields: Sequence[str]) -> bool:
    first = fields[0] if fields else ""
    return first == "-DOCSTART-" or (first.startswith("#") and not _TAG.fullmatch(fields[-1]))


def read_squad(path: Path) -> dict[str, Annotation] | None:
    """None for JSON of another kind."""
    try:
        articles = json.loads(read_text(path))["data"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    try:
        return {f"question {number}": each for number, each in enumerate(_questions(articles), 1)}
    except (TypeError, KeyError, AttributeError) as error:
        raise QuantkitError(
            f"{path}: is not in SQuAD's form, where `data` lists `paragraphs`, each with a `context` and its `qas`."
        ) from error


def _questions(articles: Any) -> Iterator[Question]:
    for paragraph in (each for article in articles for each in article["paragraphs"]):
        for asked in paragraph["qas"]:
            texts = (asked["question"].strip(), paragraph["context"])
            answers = [] if asked.get("is_impossible") else [each["text"] for each in asked["answers"]]
            question, context = map(whole_characters, texts)
            yield Question(question, context, answers)


def tagged_rows(path: Path, rows: Lines, words: int, tags: int) -> dict[str, Annotation]:
    found: dict[str, Annotation] = {}
    for line, row in rows:
        found[f"line {line}"] = each = Tagged(_listed(cell(row, words)), _listed(cell(row, tags)))
        if len(each.words) != len(each.tags):
            raise QuantkitError(f"{path}, line {line}: has {len(each.words)} tokens, but {len(each.tags)} tags.")
    return found


def _listed(text: str) -> list[str]:
    """A list as JSON, Python or numpy writes it, or words with spaces between them."""
    if not (text.startswith("[") and text.endswith("]")):
        return text.split()
    try:
        return [whole_characters(str(each)) for each in json.loads(text)]
    except ValueError:
        items = re.findall(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^\s,]+)""", text[1:-1])
        return [re.sub(r"\\(.)", r"\1", "".join(each)) for each in items]


def question_rows(path: Path, header: Sequence[str], rows: Lines) -> dict[str, Annotation] | None:
    """SQuAD as the hub's datasets write it, with `answers` as {"text": [...]}."""
    columns = [column_among(header, [name]) for name in ("question", "context", "answers")]
    found: dict[str, Annotation] = {}
    for line, row in rows if None not in columns else ():
        question, context, answers = (cell(row, each or 0) for each in columns)
        try:
            found[f"line {line}"] = Question(question, context, list(json.loads(answers)["text"]))
        except (ValueError, TypeError, KeyError) as error:
            raise QuantkitError(
                f'{path}, line {line}: its answers are not JSON of the form {{"text": [...]}}.'
            ) from error
    return found or None


def relevance_rows(path: Path, rows: Lines, query: int, passage: int, grade: int | None) -> dict[str, Annotation]:
    """Without a column of grades, each row's passage is relevant to its query."""
    found: dict[str, Annotation] = {}
    for line, row in rows:
        text = "1" if grade is None else cell(row, grade).casefold()
        number = {"true": "1", "false": "0"}.get(text, text).replace(",", ".")
        if not (re.fullmatch(r"\+?\d+(\.\d*)?(e[+-]?\d\d?)?", number) and cell(row, query) and cell(row, passage)):
            raise QuantkitError(f"{path}, line {line}: needs a query, a passage, and a relevance of 0 or more.")
        found[f"line {line}"] = Relevance(row[query], row[passage], float(number))
    return found
