"""A result is a list of blocks, laid out as plain text for 80 columns or as Markdown. Users' text is escaped."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.cli.streams import printable

WIDTH = 80


@dataclass(frozen=True)
class Facts:
    """Each row has a label and a text. A row with an empty label continues the one above."""

    rows: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # Each column has a letter: "l" aligns it left, and "r" right.
    align: str


@dataclass(frozen=True)
class Code:
    """This line is meant to be copied, so it is never wrapped."""

    text: str


Block = str | Facts | Table | Code


def as_text(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Facts):
            width = max(len(label) for label, _ in block.rows) + 2
            parts.append("\n".join(_wrapped(text, label.ljust(width)) for label, text in block.rows))
        elif isinstance(block, Table):
            parts.append(_text_table(block))
        elif isinstance(block, Code):
            parts.append(f"  {printable(block.text)}")
        else:
            parts.append(_wrapped(block))
    return "\n\n".join(parts)


def _wrapped(text: str, lead: str = "") -> str:
    """Wrap text after a label, and indent its later lines to match. Paths and flags are never broken."""
    wrapped = textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return wrapped or lead


def _text_table(table: Table) -> str:
    rows = [list(map(printable, row)) for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = []
        for cell, width, side in zip(row, widths, table.align, strict=True):
            cells.append(cell.rjust(width) if side == "r" else cell.ljust(width))
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def as_markdown(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Facts):
            parts.append(_markdown_list(block))
        elif isinstance(block, Table):
            parts.append(_markdown_table(block))
        elif isinstance(block, Code):
            parts.append(f"    {printable(block.text)}")
        else:
            parts.append(_escaped(block))
    return "\n\n".join(parts)


def _markdown_list(facts: Facts) -> str:
    lines = []
    for label, text in facts.rows:
        bullet = f"- **{label}**:" if label else "  -"
        lines.append(f"{bullet} {_escaped(text)}")
    return "\n".join(lines)


def _markdown_table(table: Table) -> str:
    rule = ["--:" if side == "r" else ":--" for side in table.align]
    rows = [list(map(_escaped, table.header)), rule]
    rows += [list(map(_escaped, row)) for row in table.rows]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _escaped(text: str) -> str:
    """Escape the characters that Markdown or GitHub would take as markup."""
    return re.sub(r"([\\`*_\[\]<>|&~#@$])", r"\\\1", printable(text))
