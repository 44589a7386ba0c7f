"""These functions word the table that gives each model of a folder a row, for the terminal and the page."""

from quantkit.report.figures import accuracy_figures, counted, milliseconds_text, size_text
from quantkit.report.models import Compared, Quantized
from quantkit.report.verdict import Agreement, Basis, Measure, PartAccuracy, PartRow, Sides

_NOTES = {
    "passed on": "Its outputs feed another model. The figure is of it alone, and gates hold the model that it feeds.",
    "with the others": "Its accuracy shows only in the text that the models write together, which the total gives.",
    "not checked": "No sample of the check ran it, so no gate holds it.",
    "never ran": "The recorded program never ran it, so it was only loaded.",
}


def slower_text(name: str, speedup: float) -> str:
    return f"{name} is slower than float, with {speedup:.2f} times its speed"


def speedup_text(speedup: float | None, is_slower: bool = False) -> str:
    if speedup is None:
        return "-"
    return f"{speedup:.2f}x SLOWER" if is_slower else f"{speedup:.2f}x"


def part_table(result: Quantized | Compared) -> tuple[list[str], list[list[str]]]:
    """Return the header, and the cells of each model and then of the total. `quantize` adds each one's scheme."""
    verdict = result.verdict
    header = ["Model", "Task", "Size", "Speed", "Accuracy"]
    rows = []
    for part in verdict.parts:
        speed = speedup_text(part.speedup, part.slower)
        rows.append([part.name, part.accuracy.task or "-", _sizes(part.bytes), speed, _accuracy(part.accuracy)])
    total_speed = speedup_text(verdict.speed.speedup if verdict.speed else None)
    rows.append(["Total", "", _sizes(result.bytes), total_speed, _total_accuracy(result)])
    choice = result.fitting.choice if isinstance(result, Quantized) else None
    if choice:
        header.append("Scheme")
        schemes = [choice.schemes[part.name] for part in verdict.parts]
        rows = [[*row, scheme] for row, scheme in zip(rows, [*schemes, ""], strict=True)]
    return header, rows


def part_notes(result: Quantized | Compared) -> list[str]:
    """Explain each row whose accuracy is not simply that of the model's answers."""
    notes = []
    for basis, note in _NOTES.items():
        names = [part.name for part in result.verdict.parts if part.accuracy.basis == basis]
        if names:
            notes.append(f"{', '.join(names)}: {note}")
    return notes


def measurement_text(part: PartRow) -> str:
    """Say what a row's figures rest on: its times, and how many samples were compared."""
    facts = []
    if part.ms:
        facts.append(f"{milliseconds_text(part.ms.float)} -> {milliseconds_text(part.ms.quantized)} ms")
    if part.accuracy.samples:
        facts.append(counted(part.accuracy.samples, "sample"))
    return ", ".join(facts)


def _sizes(sizes: Sides[int]) -> str:
    return f"{size_text(sizes.float)} -> {size_text(sizes.quantized)}"


def _accuracy(accuracy: PartAccuracy) -> str:
    if accuracy.basis in ("answers", "passed on"):
        return _figures(accuracy.sqnr_db, accuracy.agreement)
    return "-" if accuracy.basis == "with the others" else accuracy.basis


def _total_accuracy(result: Quantized | Compared) -> str:
    """Give the figures that the gates hold, which are the worst of any model that gives answers."""
    check = result.verdict.check
    if check.kind not in (Basis.REAL, Basis.SAMPLED):
        return "not measured"
    return _figures(check.sqnr_db, check.agreement)


def _figures(sqnr_db: float | None, agreement: Agreement | None) -> str:
    """Give the KL divergence of generated text or else the SQNR, and the agreement where there is one."""
    kl = None
    if agreement and agreement.kind is Measure.TOKENS and agreement.perplexity:
        kl = agreement.kl
    percent = agreement.percent if agreement else None
    return accuracy_figures(kl, sqnr_db, percent) or "no figure"
