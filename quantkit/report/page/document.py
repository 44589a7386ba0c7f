"""This module writes the report as one HTML page, with no script and nothing to fetch. Users' text is escaped."""

import difflib
import re
import shlex
from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import PurePath

from quantkit.core.version import VERSION
from quantkit.report.choices import TRADE_OFF_HEADER, trade_off_rows
from quantkit.report.figures import counted, decibel_text, size_text
from quantkit.report.models import Compared, Quantized
from quantkit.report.page.charts import depth_chart, histogram_chart, trade_off_chart
from quantkit.report.page.content import Page, Sound
from quantkit.report.page.parts import parts_section
from quantkit.report.verdict import Basis
from quantkit.report.wording import (
    agreement_text,
    answers_text,
    basis_text,
    by_reason,
    gate_figure,
    gate_flag,
    output_cells,
    score_tables,
    task_text,
    timing_text,
)

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
_HISTOGRAMS = 6
_NAMES_SHOWN = 12
_WORD_OR_CHARACTER = re.compile(r"\w+|.", re.ASCII | re.DOTALL)


def render_page(page: Page) -> str:
    """Return the whole page. A section that has nothing to show is empty."""
    style = files(__package__).joinpath("style.css").read_text("utf-8")
    machine = page.machine
    footer = f"quantkit {VERSION}, onnxruntime {machine.onnxruntime}, {machine.cpu}, {counted(machine.cores, 'core')}"
    sections = (
        _verdict,
        _cards,
        parts_section,
        _accuracy,
        _advice,
        _trade_offs,
        _changes,
        _depth,
        _histograms,
        _floats,
        _pictures,
    )
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>quantkit: {escape(PurePath(page.model).name)}</title><style>{style}</style></head><body>\n"
        + "\n".join(section(page) for section in sections)
        + f"\n<footer>{escape(footer)}</footer></body></html>\n"
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [_row("th", map(escape, header))]
    lines += [_row("td", map(escape, row)) for row in rows]
    return f"<table>{''.join(lines)}</table>"


def _row(tag: str, cells: Iterable[str]) -> str:
    """Make a table's row from cells that are HTML already."""
    return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"


def _section(title: str, lead: str, body: str) -> str:
    return f'<h2>{title}</h2><p class="soft">{escape(lead)}</p>{body}'


def _image(content: bytes) -> str:
    return f'<img alt="" src="data:image/jpeg;base64,{b64encode(content).decode()}">'


def _verdict(page: Page) -> str:
    """Write the header, which says whether the model passed and lists its failures, gates and warnings."""
    verdict = page.result.verdict
    check = verdict.check
    problems = list(dict.fromkeys([*verdict.failures, *verdict.ruined]))
    is_measured = check.kind in (Basis.REAL, Basis.SAMPLED)
    if problems:
        mood = "bad"
        title = "Ruined" if verdict.ruined else "Gate missed"
    elif not is_measured or (check.sqnr_db is None and check.agreement is None):
        mood = ""
        title = "Accuracy not measured"
    else:
        mood = "good"
        title = "Gates met" if verdict.gates else "Checked against float"
    names = PurePath(page.model).name
    if isinstance(page.result, Compared):
        names = f"{PurePath(page.result.quantized_model).name} against {names}"
    basis = "no real samples were given"
    if is_measured:
        basis = f"compared on {basis_text(check)}. Task: {task_text(check)}"
    met = [f"{gate_flag(gate)} is met, with {gate_figure(gate)}" for gate in verdict.gates if gate.passed]
    items = "".join(f"<li>{escape(line)}</li>" for line in (*problems, *met, *page.warnings))
    listing = f"<ul>{items}</ul>" if items else ""
    return f'<header class="{mood}"><h1>{title}</h1><p>{escape(names)}: {escape(basis)}.</p>{listing}</header>'


def _cards(page: Page) -> str:
    """Write the headline figures as cards, each with a name, a figure and a note."""
    sizes = page.result.bytes
    check = page.result.verdict.check
    cards = [("Size", size_text(sizes.quantized), f"{sizes.quantized / sizes.float:.0%} of {size_text(sizes.float)}")]
    if speed := page.speed:
        timing = escape(timing_text(speed))
        if check.simulated:
            timing += ", not on the target"
        cards.append(("Speed", f"{speed.speedup:.2f}x", timing))
    if check.sqnr_db is not None:
        cards.append(("SQNR", decibel_text(check.sqnr_db), "of the worst output"))
    agreements = [agreement_text(found) for found in check.agreements if found.percent is not None]
    agreements += [answers_text(output) for output in check.outputs if output.answers]
    for text in agreements:
        figure, _, meaning = text.partition(" ")
        cards.append(("Agreement", figure, escape(meaning)))
    if kernels := page.result.integer_kernels:
        cards.append(("Integer kernels", f"{kernels.integer} of {kernels.weighted}", "weighted nodes"))
    shown = "".join(f'<div>{name}<b>{figure}</b><span class="soft">{note}</span></div>' for name, figure, note in cards)
    return f'<div class="cards">{shown}</div>'


def _accuracy(page: Page) -> str:
    """Tabulate each output's figures, and any scores against labels or the user's metrics."""
    verdict = page.result.verdict
    outputs = verdict.check.outputs
    tables = [_table(("Output", "SQNR", "Cosine", "Worst slice"), map(output_cells, outputs))] if outputs else []
    tables += [_table(table.header, table.rows) for table in score_tables(verdict)]
    return "".join(tables)


def _advice(page: Page) -> str:
    """Say what to try next, if there is a remedy or any advice."""
    result = page.result
    advice = result.advice if isinstance(result, Compared) else None
    steps = [(shlex.join([step.command, *step.flags]), step.why) for step in advice or ()]
    if not steps and not result.verdict.remedy:
        return ""
    lead = f"{result.verdict.remedy or 'The most promising comes first'}."
    return _section("What to try", lead, _table(("Command", "Why"), steps) if steps else "")


def _trade_offs(page: Page) -> str:
    """Chart and tabulate the models that a search tried."""
    seen = page.result.fitting.search if isinstance(page.result, Quantized) else None
    if not seen:
        return ""
    lead = "Up and to the left is better. Blue models met the gates, and the ringed one was chosen."
    return _section(
        "Accuracy against time", lead, trade_off_chart(seen) + _table(TRADE_OFF_HEADER, trade_off_rows(seen))
    )


def _changes(page: Page) -> str:
    """Show both models' answers to the samples on which they differ most."""
    if not page.changes:
        return ""
    rows = [_row("th", ("Sample", "Float", "Quantized"))]
    for change in page.changes:
        before = change.answers.float
        after = change.answers.quantized
        if isinstance(before, str) and isinstance(after, str):
            answers = _marked(before, after)
        else:
            answers = (_shown(before), _shown(after))
        shown = _image(change.picture) if change.picture else escape(change.text)
        sample = f'<span class="soft">{escape(change.name)}</span><br>{shown}'
        rows.append(_row("td", (sample, *answers)))
    lead = "The samples whose answers moved furthest from float's, worst first."
    return _section("What changed most", lead, f'<table class="changes">{"".join(rows)}</table>')


def _shown(answer: str | bytes | Sound) -> str:
    """Write an answer as HTML: a spectrogram with a player, an image, or text."""
    if isinstance(answer, Sound):
        player = f'<audio controls src="data:audio/wav;base64,{b64encode(answer.wav).decode()}"></audio>'
        return f"{_image(answer.spectrogram)}<br>{player}"
    return _image(answer) if isinstance(answer, bytes) else escape(answer)


def _marked(before: str, after: str) -> tuple[str, str]:
    """Return both texts as HTML with their differences marked. Words and numbers are compared whole."""
    old = _WORD_OR_CHARACTER.findall(before)
    new = _WORD_OR_CHARACTER.findall(after)
    old_html = ""
    new_html = ""
    matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
    for change, old_start, old_stop, new_start, new_stop in matcher.get_opcodes():
        differs = change != "equal"
        old_html += _piece(old[old_start:old_stop], differs)
        new_html += _piece(new[new_start:new_stop], differs)
    return old_html, new_html


def _piece(tokens: Sequence[str], is_marked: bool) -> str:
    html = escape("".join(tokens))
    return f"<mark>{html}</mark>" if is_marked and html else html


def _depth(page: Page) -> str:
    """Chart the SQNR of each layer, from the first to the last."""
    lead = (
        "Higher is better. "
        "The blue line is the accumulated SQNR against the float model; orange dots are each layer's own."
    )
    return _section("Error along the network", lead, depth_chart(page.layers)) if page.layers else ""


def _histograms(page: Page) -> str:
    """Show the histograms and ranges of the layers that have the most error of their own."""
    worst = sorted(page.layers, key=lambda layer: layer.accumulated_db if layer.own_db is None else layer.own_db)
    figures = [
        f"<figure>{histogram_chart(layer.histogram)}<figcaption><b>{decibel_text(layer.own_db)}</b> "
        f"{escape(layer.name)}<br>{escape(layer.histogram.tensor)}</figcaption></figure>"
        for layer in worst
        if layer.histogram
    ]
    lead = (
        "The layers with the most error of their own. Counts are on a log scale; the dashed lines are the chosen "
        "range. Orange values are clipped, which is harmless where an activation is flat."
    )
    if not figures:
        return ""
    return _section("The worst tensors", lead, f'<div class="figures">{"".join(figures[:_HISTOGRAMS])}</div>')


def _floats(page: Page) -> str:
    """List the nodes that stayed float, under their reasons."""
    result = page.result
    groups = by_reason(result.float_kernels if isinstance(result, Compared) else result.plan.nodes)
    rows = []
    for reason, names in groups.items():
        shown = ", ".join(names[:_NAMES_SHOWN])
        if len(names) > _NAMES_SHOWN:
            shown += f" and {len(names) - _NAMES_SHOWN} more"
        rows.append((reason, shown))
    if isinstance(result, Quantized):
        for reason, count in result.plan.other_float_nodes.items():
            rows.append((reason, f"{counted(count, 'node')} without weights"))
    lead = "These weighted nodes do not run on integers." if groups else "No weighted node stayed float."
    return _section("What stayed float", lead, _table(("Why", "Nodes"), rows) if rows else "")


def _pictures(page: Page) -> str:
    """Show some input images after preprocessing, so that the user can spot a mistake in it."""
    if not page.pictures:
        return ""
    figures = "".join(
        f"<figure>{_image(content)}<figcaption>{escape(name)}</figcaption></figure>" for name, content in page.pictures
    )
    lead = (
        f"Prepared by {page.preprocessing}. Shown with the normalisation undone: "
        "check the crop and the padding, and the numbers against your training code."
    )
    return _section("Images as the model saw them", lead, f'<div class="figures small">{figures}</div>')
