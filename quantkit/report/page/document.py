"""The report as one HTML page, with no script and nothing to fetch. Every text from a report is escaped."""

import difflib
import re
import shlex
from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import PurePath

from quantkit.core.version import VERSION
from quantkit.report.figures import counted, decibel_text, size_text
from quantkit.report.models import Compared, Quantized
from quantkit.report.page.charts import depth_chart, histogram_chart, trade_off_chart
from quantkit.report.page.content import Page, Sound
from quantkit.report.verdict import Basis
from quantkit.report.wording import (
    TRADE_OFF_HEADER,
    agreement_text,
    answers_text,
    basis_text,
    by_reason,
    gate_figure,
    output_cells,
    score_tables,
    task_text,
    timing_text,
    trade_off_cells,
)

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; media-src data:"
_HISTOGRAMS, _NAMES_SHOWN = 6, 12


def render_page(page: Page) -> str:
    style, machine = files(__package__).joinpath("style.css").read_text(), page.machine
    footer = f"quantkit {VERSION}, onnxruntime {machine.onnxruntime}, {machine.cpu}, {counted(machine.cores, 'core')}"
    sections = (_verdict, _cards, _accuracy, _advice, _trade_offs, _changes, _depth, _histograms, _floats, _pictures)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>quantkit: {escape(PurePath(page.model).name)}</title><style>{style}</style></head><body>\n"
        + "\n".join(section(page) for section in sections)
        + f"\n<footer>{escape(footer)}</footer></body></html>\n"
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for tag, row in (("th", header), *(("td", row) for row in rows))
    ]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _section(title: str, lead: str, body: str) -> str:
    return f'<h2>{title}</h2><p class="soft">{escape(lead)}</p>{body}'


def _image(content: bytes) -> str:
    return f'<img alt="" src="data:image/jpeg;base64,{b64encode(content).decode()}">'


def _verdict(page: Page) -> str:
    verdict = page.result.verdict
    check, problems = verdict.check, list(dict.fromkeys([*verdict.failures, *verdict.ruined]))
    is_measured = check.kind in (Basis.REAL, Basis.SAMPLED)
    if problems:
        mood, title = "bad", "Ruined" if verdict.ruined else "Gate missed"
    elif not is_measured or (check.sqnr_db is None and check.agreement is None):
        mood, title = "", "Accuracy not measured"
    else:
        mood, title = "good", "Gates met" if verdict.gates else "Checked against float"
    names = PurePath(page.model).name
    if isinstance(page.result, Compared):
        names = f"{PurePath(page.result.quantized_model).name} against {names}"
    basis = (
        f"compared on {basis_text(check)}. Task: {task_text(check)}" if is_measured else "no real samples were given"
    )
    met = [f"--{gate.gate} {gate.limit:g} is met, with {gate_figure(gate)}" for gate in verdict.gates if gate.passed]
    items = "".join(f"<li>{escape(line)}</li>" for line in (*problems, *met, *page.warnings))
    listing = f"<ul>{items}</ul>" if items else ""
    return f'<header class="{mood}"><h1>{title}</h1><p>{escape(names)}: {escape(basis)}.</p>{listing}</header>'


def _cards(page: Page) -> str:
    sizes, check = page.result.bytes, page.result.verdict.check
    cards = [("Size", size_text(sizes.quantized), f"{sizes.quantized / sizes.float:.0%} of {size_text(sizes.float)}")]
    if speed := page.speed:
        timing = escape(timing_text(speed)) + ", not on the target" * check.simulated
        cards.append(("Speed", f"{speed.speedup:.2f}x", timing))
    if check.sqnr_db is not None:
        cards.append(("SQNR", decibel_text(check.sqnr_db), "of the worst output"))
    agreements = [agreement_text(each) for each in check.agreements if each.percent is not None]
    agreements += [answers_text(output) for output in check.outputs if output.answers]
    for text in agreements:
        figure, _, meaning = text.partition(" ")
        cards.append(("Agreement", figure, escape(meaning)))
    if kernels := page.result.integer_kernels:
        cards.append(("Integer kernels", f"{kernels.integer} of {kernels.weighted}", "weighted nodes"))
    shown = "".join(f'<div>{name}<b>{figure}</b><span class="soft">{note}</span></div>' for name, figure, note in cards)
    return f'<div class="cards">{shown}</div>'


def _accuracy(page: Page) -> str:
    verdict = page.result.verdict
    outputs = verdict.check.outputs
    tables = [_table(("Output", "SQNR", "Cosine", "Worst slice"), map(output_cells, outputs))] if outputs else []
    return "".join([*tables, *(_table(*each) for each in score_tables(verdict))])


def _advice(page: Page) -> str:
    result = page.result
    steps = [
        (shlex.join(each.flags), each.why) for each in (result.advice if isinstance(result, Compared) else None) or ()
    ]
    if not steps and not result.verdict.remedy:
        return ""
    lead = f"{result.verdict.remedy or 'These are flags of quantize-static, most promising first'}."
    return _section("What to try", lead, _table(("Flags", "Why"), steps) if steps else "")


def _trade_offs(page: Page) -> str:
    seen = page.result.fitting.search if isinstance(page.result, Quantized) else None
    if not seen:
        return ""
    lead = "Up and to the left is better. Blue models met the gates, and the ringed one was chosen."
    return _section(
        "Accuracy against time", lead, trade_off_chart(seen) + _table(TRADE_OFF_HEADER, map(trade_off_cells, seen))
    )


def _changes(page: Page) -> str:
    rows = []
    for each in page.changes:
        before, after = each.answers.float, each.answers.quantized
        answers = (
            _marked(before, after)
            if isinstance(before, str) and isinstance(after, str)
            else (_shown(before), _shown(after))
        )
        shown = _image(each.picture) if each.picture else escape(each.text)
        sample = f'<span class="soft">{escape(each.name)}</span><br>{shown}'
        rows.append("".join(f"<td>{cell}</td>" for cell in (sample, *answers)))
    body = "".join(f"<tr>{row}</tr>" for row in ("<th>Sample</th><th>Float</th><th>Quantized</th>", *rows))
    lead = "The samples whose answers moved furthest from float's, worst first."
    return _section("What changed most", lead, f'<table class="changes">{body}</table>') if rows else ""


def _shown(answer: str | bytes | Sound) -> str:
    if isinstance(answer, Sound):
        player = f'<audio controls src="data:audio/wav;base64,{b64encode(answer.wav).decode()}"></audio>'
        return f"{_image(answer.spectrogram)}<br>{player}"
    return _image(answer) if isinstance(answer, bytes) else escape(answer)


def _marked(before: str, after: str) -> tuple[str, str]:
    """Both texts as HTML, with what differs marked: whole words and numbers, and other characters one by one."""
    sides = ["", ""]
    old, new = (re.findall(r"\w+|.", text, re.ASCII | re.DOTALL) for text in (before, after))
    for change, *spans in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        for side, part in enumerate(map("".join, (old[spans[0] : spans[1]], new[spans[2] : spans[3]]))):
            sides[side] += escape(part) if change == "equal" or not part else f"<mark>{escape(part)}</mark>"
    return sides[0], sides[1]


def _depth(page: Page) -> str:
    lead = (
        "Higher is better. "
        "The blue line is the accumulated SQNR against the float model; orange dots are each layer's own."
    )
    return _section("Error along the network", lead, depth_chart(page.layers)) if page.layers else ""


def _histograms(page: Page) -> str:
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
    return (
        _section("The worst tensors", lead, f'<div class="figures">{"".join(figures[:_HISTOGRAMS])}</div>')
        if figures
        else ""
    )


def _floats(page: Page) -> str:
    result = page.result
    groups = by_reason(result.float_kernels if isinstance(result, Compared) else result.plan.nodes)
    rows = [
        (reason, ", ".join(names[:_NAMES_SHOWN]) + (f" and {len(more)} more" if (more := names[_NAMES_SHOWN:]) else ""))
        for reason, names in groups.items()
    ]
    if isinstance(result, Quantized):
        rows += [
            (reason, f"{counted(count, 'node')} without weights")
            for reason, count in result.plan.other_float_nodes.items()
        ]
    lead = "These weighted nodes do not run on integers." if groups else "No weighted node stayed float."
    return _section("What stayed float", lead, _table(("Why", "Nodes"), rows) if rows else "")


def _pictures(page: Page) -> str:
    figures = "".join(
        f"<figure>{_image(content)}<figcaption>{escape(name)}</figcaption></figure>" for name, content in page.pictures
    )
    lead = (
        f"Prepared by {page.preprocessing}. Shown with the normalisation undone: "
        "check the crop and the padding, and the numbers against your training code."
    )
    return (
        _section("Images as the model saw them", lead, f'<div class="figures small">{figures}</div>') if figures else ""
    )
