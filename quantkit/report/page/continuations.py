"""This module writes the table of what the float and the quantized decoder write after the same prompts."""

from collections.abc import Sequence
from html import escape
from os.path import commonprefix

from quantkit.report.page.content import Continuation
from quantkit.report.page.elements import row, section


def continuations_section(continuations: Sequence[Continuation]) -> str:
    """Show both models' greedy answers side by side."""
    if not continuations:
        return ""
    rows = [row("th", ("Prompt", "Float", "Quantized"))]
    for continuation in continuations:
        answers = (continuation.answers.float, continuation.answers.quantized)
        shared = commonprefix(answers)  # noqa: RUF071
        rows.append(row("td", (escape(continuation.prompt), *(_answer(answer, shared) for answer in answers))))
    lead = (
        "Each model writes its likeliest token at every step. Grey text is what both begin with. "
        "Even good models part at a near tie, so judge whether the rest makes as much sense."
    )
    return section("What each model writes", lead, f'<table class="changes written">{"".join(rows)}</table>')


def _answer(answer: str, shared: str) -> str:
    return f'<span class="soft">{escape(shared)}</span>{escape(answer.removeprefix(shared))}'
