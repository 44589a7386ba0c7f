"""This section of the page gives each model of a folder a row."""

from html import escape

from quantkit.report.page.content import Page
from quantkit.report.page.elements import prose, row, section
from quantkit.report.parts import measurement_text, part_notes, part_table


def parts_section(page: Page) -> str:
    """Tabulate each model's task, size, speed and accuracy, with the total. A slower model's row stands out."""
    parts = page.result.verdict.parts
    if not parts:
        return ""
    header, (*rows, total) = part_table(page.result)
    lines = [row("th", map(escape, header))]
    for part, (name, *figures) in zip(parts, rows, strict=True):
        cells = [f'{escape(name)}<br><span class="soft">{escape(measurement_text(part))}</span>']
        cells += map(prose, figures)
        lines.append(_styled_row(cells, "slower" if part.slower else ""))
    lines.append(_styled_row(list(map(prose, total)), "total"))
    lead = "Accuracy is against float, with the task's agreement in percent. The total has the figures that gates hold."
    notes = "".join(f'<p class="soft">{escape(note)}</p>' for note in part_notes(page.result))
    return section("Each model", lead, f'<table class="parts">{"".join(lines)}</table>{notes}')


def _styled_row(cells: list[str], kind: str) -> str:
    """Make a row of this CSS class from cells that are HTML already."""
    return f'<tr class="{kind}">' + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"
