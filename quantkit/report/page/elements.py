"""These functions write the HTML elements that the page's sections share."""

import re
from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape

_FLAG_OR_ARROW = re.compile(r"(?<!\S)(--[a-z][a-z-]{0,30}|-&gt;)")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Make a table from plain text."""
    return scrolling_table([row("th", map(escape, header)), *(row("td", map(escape, cells)) for cells in rows)])


def scrolling_table(rows: Iterable[str]) -> str:
    """Make a table from rows of HTML. Where it is wider than the screen, it scrolls and the page does not."""
    return f'<div class="scrolling"><table>{"".join(rows)}</table></div>'


def row(tag: str, cells: Iterable[str]) -> str:
    """Make a table's row from cells that are HTML already."""
    return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"


def prose(text: str) -> str:
    """Write plain text as HTML in which no line breaks inside a flag or an arrow."""
    return _FLAG_OR_ARROW.sub(r"<code>\g<0></code>", escape(text))


def section(title: str, lead: str, body: str) -> str:
    return f'<h2>{title}</h2><p class="soft">{prose(lead)}</p>{body}'


def image(jpeg: bytes) -> str:
    return f'<img alt="" src="{data_url("image/jpeg", jpeg)}">'


def data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{b64encode(content).decode()}"
