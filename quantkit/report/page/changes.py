"""This module writes the table of the samples whose answers changed most, and marks what changed in them."""

import difflib
import re
from collections.abc import Sequence
from html import escape

from quantkit.report.page.content import Guesses, SideBySide, Sound
from quantkit.report.page.elements import data_url, image, row, section

_WORD_OR_CHARACTER = re.compile(r"\w+|.", re.ASCII | re.DOTALL)
_GUESSES_SHOWN = 3
# Rounding moves nearly every probability of these samples by a few points, and marking them all would say nothing.
_NOTABLE_MOVE = 0.1
_GUESSES_LEGEND = (
    f"A top class is marked if it changed, and a probability if it moved by {100 * _NOTABLE_MOVE:.0f} points or more."
)


def changes_section(changes: Sequence[SideBySide]) -> str:
    """Show both models' answers to the samples on which they differ most."""
    if not changes:
        return ""
    rows = [row("th", ("Sample", "Float", "Quantized"))]
    for change in changes:
        rows.append(row("td", (_sample(change), *_answers(change))))
    first = changes[0]
    legend = f"{_GUESSES_LEGEND} {first.legend}" if isinstance(first.answers.float, Guesses) else first.legend
    lead = f"The samples whose answers moved furthest from float's, worst first. {legend}".strip()
    kind = "changes drawn" if isinstance(first.answers.float, bytes) else "changes"
    return section("What changed most", lead, f'<table class="{kind}">{"".join(rows)}</table>')


def _sample(change: SideBySide) -> str:
    """Write a sample's name, its picture or text, and its true class if it has one."""
    shown = image(change.picture) if change.picture else escape(change.text)
    truth = f"<div>True: <b>{escape(change.truth)}</b></div>" if change.truth else ""
    return f'<div class="soft">{escape(change.name)}</div>{shown}{truth}'


def _answers(change: SideBySide) -> tuple[str, str]:
    before = change.answers.float
    after = change.answers.quantized
    if isinstance(before, Guesses) and isinstance(after, Guesses):
        return _guess_list(before, after), _guess_list(after, before)
    if isinstance(before, str) and isinstance(after, str):
        return _marked(before, after)
    assert isinstance(before, bytes | Sound) and isinstance(after, bytes | Sound)
    return _medium(before), _medium(after)


def _guess_list(own: Guesses, other: Guesses) -> str:
    """List one model's likeliest classes, with a tick at the true one. `other` is the other model's answer."""
    lines = []
    for place in own.ranking[:_GUESSES_SHOWN]:
        probability = own.probabilities[place]
        is_other_winner = place == own.ranking[0] and place != other.ranking[0]
        has_moved = abs(probability - other.probabilities[place]) >= _NOTABLE_MOVE
        name = _piece(own.names[place], is_other_winner)
        tick = ' <span class="tick">&check;</span>' if place == own.true_place else ""
        lines.append(f"<li><span>{name}{tick}</span> <span>{_piece(f'{probability:.0%}', has_moved)}</span></li>")
    return f"<ol>{''.join(lines)}</ol>"


def _medium(answer: bytes | Sound) -> str:
    """Write an answer as an image, or as a spectrogram with a player."""
    if isinstance(answer, Sound):
        return f'{image(answer.spectrogram)}<audio controls src="{data_url("audio/wav", answer.wav)}"></audio>'
    return image(answer)


def _marked(before: str, after: str) -> tuple[str, str]:
    """Return both texts as HTML with their differences marked. Words and numbers are compared whole."""
    old = _WORD_OR_CHARACTER.findall(before)
    new = _WORD_OR_CHARACTER.findall(after)
    old_html = ""
    new_html = ""
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for change, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        differs = change != "equal"
        old_html += _piece("".join(old[old_start:old_stop]), differs)
        new_html += _piece("".join(new[new_start:new_stop]), differs)
    return old_html, new_html


def _piece(text: str, is_marked: bool) -> str:
    return f"<mark>{escape(text)}</mark>" if is_marked and text else escape(text)
