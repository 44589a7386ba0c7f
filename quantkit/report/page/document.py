"""This module writes the report as one HTML page, with no script and nothing to fetch. Users' text is escaped."""

import shlex
from html import escape
from importlib.resources import files
from pathlib import PurePath

from quantkit.core.version import VERSION
from quantkit.report.figures import counted, decibel_text, size_text
from quantkit.report.models import Compared, Quantized
from quantkit.report.page.changes import changes_section
from quantkit.report.page.charts import depth_chart, histogram_chart
from quantkit.report.page.content import Page
from quantkit.report.page.continuations import continuations_section
from quantkit.report.page.elements import image, prose, section, table
from quantkit.report.page.parts import parts_section
from quantkit.report.page.tried import tried_section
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
        _continuations,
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
        + "\n".join(write(page) for write in sections)
        + f"\n<footer>{escape(footer)}</footer></body></html>\n"
    )


def _verdict(page: Page) -> str:
    """Write the header: whether the model passed, why it was chosen, and its failures, gates and warnings."""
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
    items = "".join(f"<li>{prose(line)}</li>" for line in (*problems, *met, *page.warnings))
    listing = f"<ul>{items}</ul>" if items else ""
    choice = page.result.fitting.choice if isinstance(page.result, Quantized) else None
    chosen = f'<p class="choice">{prose(choice.verdict)}</p>' if choice else ""
    return f'<header class="{mood}"><h1>{title}</h1>{chosen}<p>{escape(names)}: {escape(basis)}.</p>{listing}</header>'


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
    if check.task == "generate" and check.agreement and check.agreement.kl is not None:
        cards.append(("KL divergence", f"{check.agreement.kl:.4f}", "from float's next token; less is better"))
    elif check.sqnr_db is not None:
        cards.append(("SQNR", decibel_text(check.sqnr_db), "of the worst output"))
    agreements = [agreement_text(found) for found in check.agreements if found.percent is not None]
    if page.result.verdict.parts and check.heads and check.agreement and check.agreement.percent is not None:
        # The table below gives each model's own agreement.
        agreements = [f"{check.agreement.percent:.1f}% at worst, among the models"]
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
    tables = [table(("Output", "SQNR", "Cosine", "Worst slice"), map(output_cells, outputs))] if outputs else []
    tables += [table(scores.header, scores.rows) for scores in score_tables(verdict)]
    return "".join(tables)


def _advice(page: Page) -> str:
    """Say what to try next, if there is a remedy or any advice."""
    result = page.result
    advice = result.advice if isinstance(result, Compared) else None
    steps = [(shlex.join([step.command, *step.flags]), step.why) for step in advice or ()]
    if not steps and not result.verdict.remedy:
        return ""
    lead = f"{result.verdict.remedy or 'The most promising comes first'}."
    return section("What to try", lead, table(("Command", "Why"), steps) if steps else "")


def _trade_offs(page: Page) -> str:
    if not isinstance(page.result, Quantized):
        return ""
    return tried_section(page.result.fitting.search or (), page.result.verdict.check.samples)


def _continuations(page: Page) -> str:
    return continuations_section(page.continuations)


def _changes(page: Page) -> str:
    return changes_section(page.changes)


def _depth(page: Page) -> str:
    """Chart the SQNR of each layer, from the first to the last."""
    lead = (
        "Higher is better. "
        "The blue line is the accumulated SQNR against the float model; orange dots are each layer's own."
    )
    if page.result.verdict.parts:
        lead += " The models follow one another."
    return section("Error along the network", lead, depth_chart(page.layers)) if page.layers else ""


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
    return section("The worst tensors", lead, f'<div class="figures">{"".join(figures[:_HISTOGRAMS])}</div>')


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
    return section("What stayed float", lead, table(("Why", "Nodes"), rows) if rows else "")


def _pictures(page: Page) -> str:
    """Show some input images after preprocessing, so that the user can spot a mistake in it."""
    if not page.pictures:
        return ""
    figures = "".join(
        f"<figure>{image(content)}<figcaption>{escape(name)}</figcaption></figure>" for name, content in page.pictures
    )
    lead = (
        f"Prepared by {page.preprocessing}. Shown with the normalisation undone: "
        "check the crop and the padding, and the numbers against your training code."
    )
    return section("Images as the model saw them", lead, f'<div class="figures small">{figures}</div>')
