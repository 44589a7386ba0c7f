"""Results as blocks, laid out as plain text for 80 columns or as Markdown. Users' text always stays text."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

from quantkit.cli.streams import printable

WIDTH = 80


@dataclass(frozen=True)
class Facts:
    rows: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # A letter a column: l or r.
    align: str


@dataclass(frozen=True)
class Code:
    """A line to copy, which is never wrapped."""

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
        else:
            parts.append(_wrapped(block) if isinstance(block, str) else f"  {printable(block.text)}")
    return "\n\n".join(parts)


def _wrapped(text: str, lead: str = "") -> str:
    indent = " " * len(lead)
    return (
        textwrap.fill(
            printable(text),
            WIDTH,
            initial_indent=lead,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        or lead
    )


def _text_table(table: Table) -> str:
    rows = [[printable(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = (
        [
            cell.rjust(width) if side == "r" else cell.ljust(width)
            for cell, width, side in zip(row, widths, table.align, strict=True)
        ]
        for row in rows
    )
    return "\n".join("  ".join(row).rstrip() for row in cells)


def as_markdown(blocks: Sequence[Block]) -> str:
    parts = []
    for block in blocks:
        if isinstance(block, Facts):
            parts.append(
                "\n".join(f"{f'- **{label}**:' if label else '  -'} {_escaped(text)}" for label, text in block.rows)
            )
        elif isinstance(block, Table):
            rule = ["--:" if side == "r" else ":--" for side in block.align]
            rows = [list(map(_escaped, block.header)), rule, *(list(map(_escaped, row)) for row in block.rows)]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        else:
            parts.append(_escaped(block) if isinstance(block, str) else f"    {printable(block.text)}")
    return "\n\n".join(parts)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~#@$])", r"\\\1", printable(text))
