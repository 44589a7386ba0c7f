"""The report as one HTML page, with no script and nothing to fetch. Every text from a report is escaped."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files
from pathlib import PurePath

from quantkit.core.types import Report
from quantkit.core.version import VERSION
from quantkit.core.wording import (
    METRIC_NAMES,
    agreement_text,
    by_reason,
    counted,
    decibel_text,
    interval_text,
    milliseconds_text,
    output_cells,
    size_text,
)
from quantkit.page.charts import depth_chart, histogram_chart

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_HISTOGRAMS, _NAMES_SHOWN = 6, 12


def render_page(report: Report) -> str:
    style = files(__package__).joinpath("style.css").read_text()
    machine = report["machine"]
    cores = counted(machine["cores"], "core")
    footer = f"quantkit {VERSION}, onnxruntime {machine['onnxruntime']}, {machine['cpu']}, {cores}"
    sections = (_verdict, _cards, _accuracy, _depth, _histograms, _floats, _pictures)
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>quantkit: {escape(PurePath(report['model']).name)}</title><style>{style}</style></head><body>\n"
        + "\n".join(section(report) for section in sections)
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


def _verdict(report: Report) -> str:
    check, problems = report["check"], list(dict.fromkeys([*report["failures"], *report["ruined"]]))
    if problems:
        mood, title = "bad", "Ruined" if report["ruined"] else "Gate missed"
    elif check["kind"] != "real":
        mood, title = "", "Accuracy not measured"
    else:
        mood, title = "good", "Gates met" if report["gates"] else "Checked against float"
    names = " against ".join(PurePath(report[key]).name for key in ("quantized_model", "model") if key in report)
    basis = (
        f"compared on {counted(check['samples'], 'sample')}"
        if check["kind"] == "real"
        else "no real samples were given"
    )
    met = [
        f"--{gate['gate']} {gate['least']:g} is met, with {gate['value']:.2f}"
        for gate in report["gates"]
        if gate["passed"]
    ]
    items = "".join(f"<li>{escape(line)}</li>" for line in (*problems, *met, *report["warnings"]))
    listing = f"<ul>{items}</ul>" if items else ""
    return f'<header class="{mood}"><h1>{title}</h1><p>{escape(names)}: {basis}.</p>{listing}</header>'


def _cards(report: Report) -> str:
    before, after, check = report["bytes"]["float"], report["bytes"]["quantized"], report["check"]
    cards = [("Size", size_text(after), f"{after / before:.0%} of {size_text(before)}")]
    if speed := report["speed"]:
        times = " to ".join(milliseconds_text(each["median_ms"]) for each in speed)
        cards.append(
            (
                "Speed",
                f"{speed[1]['speedup']:.2f}x",
                f"{times} ms here{', not on the target' if check['simulated'] else ''}",
            )
        )
    if check["sqnr_db"] is not None:
        cards.append(("SQNR", decibel_text(check["sqnr_db"]), "of the worst output"))
    if (agreement := check["agreement"]) and agreement["percent"] is not None:
        figure, _, meaning = agreement_text(agreement).partition(" ")
        cards.append(("Agreement", figure, meaning))
    if kernels := report["integer_kernels"]:
        cards.append(("Integer kernels", f"{kernels['integer']} of {kernels['weighted']}", "weighted nodes"))
    return (
        '<div class="cards">'
        + "".join(f'<div>{name}<b>{figure}</b><span class="soft">{note}</span></div>' for name, figure, note in cards)
        + "</div>"
    )


def _accuracy(report: Report) -> str:
    outputs = report["check"]["outputs"]
    tables = [_table(("Output", "SQNR", "Cosine", "Worst slice"), map(output_cells, outputs))] if outputs else []
    if accuracy := report.get("accuracy"):
        rows = (
            (METRIC_NAMES[name], *(interval_text(side[name]) for side in accuracy.values()))
            for name in accuracy["float"]
        )
        tables.append(_table(("Accuracy", "Float (95% interval)", "Quantized"), rows))
    if metrics := report.get("metrics"):
        rows = (
            (name, *(f"{side.get(name, float('nan')):.6g}" for side in metrics.values())) for name in metrics["float"]
        )
        tables.append(_table(("Metric", "Float", "Quantized"), rows))
    return "".join(tables)


def _depth(report: Report) -> str:
    lead = (
        "Higher is better. "
        "The blue line is the accumulated SQNR against the float model; orange dots are each layer's own."
    )
    return _section("Error along the network", lead, depth_chart(report["layers"])) if report["layers"] else ""


def _histograms(report: Report) -> str:
    layers = [layer for layer in report["layers"] if layer["histogram"]]
    layers.sort(key=lambda layer: layer["accumulated_db"] if layer["own_db"] is None else layer["own_db"])
    figures = "".join(
        f"<figure>{histogram_chart(layer['histogram'])}<figcaption><b>{decibel_text(layer['own_db'])}</b> "
        f"{escape(layer['name'])}<br>{escape(layer['histogram']['tensor'])}</figcaption></figure>"
        for layer in layers[:_HISTOGRAMS]
    )
    lead = (
        "The layers with the most error of their own. Counts are on a log scale; the dashed lines are the chosen "
        "range. Orange values are clipped, which is harmless where an activation is flat."
    )
    return _section("The worst tensors", lead, f'<div class="figures">{figures}</div>') if figures else ""


def _floats(report: Report) -> str:
    groups = by_reason(report.get("nodes") or report.get("float_kernels") or ())
    rows = [
        (reason, ", ".join(names[:_NAMES_SHOWN]) + (f" and {len(more)} more" if (more := names[_NAMES_SHOWN:]) else ""))
        for reason, names in groups.items()
    ]
    rows += [
        (reason, f"{counted(count, 'node')} without weights")
        for reason, count in report.get("other_float_nodes", {}).items()
    ]
    lead = "These weighted nodes do not run on integers." if groups else "No weighted node stayed float."
    return _section("What stayed float", lead, _table(("Why", "Nodes"), rows) if rows else "")


def _pictures(report: Report) -> str:
    figures = "".join(
        f'<figure><img alt="" src="data:image/jpeg;base64,{b64encode(content).decode()}">'
        f"<figcaption>{escape(name)}</figcaption></figure>"
        for name, content in report["pictures"]
    )
    lead = (
        f"Prepared by {report['preprocessing']}. Shown with the normalisation undone: "
        "check the crop and the padding, and the numbers against your training code."
    )
    return (
        _section("Images as the model saw them", lead, f'<div class="figures small">{figures}</div>') if figures else ""
    )
