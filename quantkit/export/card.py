"""Write a folder's model card, which says what was done to the model and what that was measured to cost."""

import re
from collections.abc import Iterator
from pathlib import PurePath

from quantkit.core.version import VERSION
from quantkit.report.figures import decibel_text, size_text
from quantkit.report.models import Quantized
from quantkit.report.verdict import Basis, GateName
from quantkit.report.wording import (
    agreement_text,
    answers_text,
    basis_text,
    batch_dependence_text,
    gate_figure,
    gate_flag,
    scheme_text,
    score_tables,
)

# The hub reads the licence from this header, and only at the very start.
_HEADER = re.compile(r"\A---[ \t]*\n.*?^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
# These entries of a header hold only for the float model: its scores, and what it was made from. The pattern takes
# their further lines too.
_FLOAT_ONLY = re.compile(
    r"""^["']?(model-index|base_model(_relation)?)["']?[ \t]*:.*\n(([ \t#].*|-( .*)?)?\n)*""", re.MULTILINE
)


def model_card(result: Quantized, source: str, own_card: str, loader: str | None, is_on_hub: bool) -> str:
    """Return a README with a table of the run's results, between the header and the text of the source's own card.

    The card holds no speed, which belongs to one machine and would make the folder differ from run to run.
    """
    match = _HEADER.match(own_card)
    header = match.group() if match else ""
    rows = [f"| {name} | {_escaped(value)} |" for name, value in _table_rows(result, source, loader)]
    new_header = _own_header(header, source if is_on_hub else None)
    lines = [new_header.rstrip(), ""] if new_header else []
    lines += [f"# {_escaped(PurePath(source).name)}, quantized", "", "| | |", "|---|---|", *rows, ""]
    rest = own_card[len(header) :].strip()
    if rest:
        lines += ["The card of the float model follows. Its figures are the float model's.", "", "---", "", rest, ""]
    return "\n".join(lines)


def _own_header(header: str, repository: str | None) -> str:
    """Return the float card's header without what is untrue of the quantized model.

    Where the float model's repository is known, the hub is told to list this one among its quantized forms.
    """
    entries = "".join(header.splitlines(keepends=True)[1:-1])
    entries = _FLOAT_ONLY.sub("", entries)
    if repository:
        entries += f"base_model: {repository}\nbase_model_relation: quantized\n"
    return f"---\n{entries}---\n" if entries.strip() else ""


def _table_rows(result: Quantized, source: str, loader: str | None) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each row of the card's table."""
    verdict = result.verdict
    check = verdict.check
    fitting = result.fitting
    yield "Source", source
    yield "Made by", f"quantkit {VERSION}" + (f", for {loader}" if loader else "")
    fitted = f", fitted on {fitting.samples} samples at {fitting.effort} effort" if fitting.samples else ""
    yield "Settings", scheme_text(result.plan) + fitted
    yield "Size", f"{size_text(result.bytes.quantized)}, from {size_text(result.bytes.float)}"
    if result.oldest_onnxruntime:
        yield "Needs", f"ONNX Runtime {result.oldest_onnxruntime} or newer"
    if result.batch_dependent:
        yield "Batches", batch_dependence_text(result.batch_dependent)
    if verdict.ruined:
        yield "Warning", f"it was written by force, though {'; '.join(verdict.ruined)}"
    if check.kind in (Basis.LOAD, Basis.SMOKE):
        yield "Accuracy", "not measured"
        return
    yield "Measured on", basis_text(check)
    for agreement in check.agreements:
        yield "Agreement with float", agreement_text(agreement)
    for output in check.outputs:
        if output.answers:
            yield "Agreement with float", answers_text(output)
    if check.sqnr_db is not None:
        yield "SQNR", decibel_text(check.sqnr_db)
    for _, scores in score_tables(verdict):
        for name, float_score, quantized_score in scores:
            yield _escaped(name), f"{quantized_score}; float has {float_score}"
    for gate in verdict.gates:
        if gate.gate is not GateName.MIN_SPEEDUP:
            yield "Gate", f"{gate_flag(gate)} is met, at {gate_figure(gate)}"


def _escaped(text: str) -> str:
    """Put a text on one line, and escape the characters that Markdown would interpret."""
    return re.sub(r"([\\`*_\[\]<>|&#~$])", r"\\\1", " ".join(text.split()))
