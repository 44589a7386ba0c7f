"""The lines that the quantize commands and `compare` both print."""

from collections.abc import Mapping, Sequence

from quantkit.cli.layout import Block, Table
from quantkit.report.figures import counted, decibel_text, size_text
from quantkit.report.models import Compared, Quantized
from quantkit.report.verdict import Basis, Check, Gate, Verdict
from quantkit.report.wording import agreement_text, answers_text, basis_text, gate_figure, score_tables, task_text

FactRows = list[tuple[str, str]]


def listed(label: str, lines: list[str]) -> FactRows:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def size_row(result: Quantized | Compared) -> tuple[str, str]:
    before, after = result.bytes.float, result.bytes.quantized
    return "Size", f"{size_text(before)} -> {size_text(after)} ({after / before:.0%})"


def kernel_rows(result: Quantized | Compared) -> FactRows:
    kernels = result.integer_kernels
    return (
        [("Kernels", f"{kernels.integer} of {counted(kernels.weighted, 'weighted node')} run on integers")]
        if kernels
        else []
    )


def check_rows(check: Check) -> FactRows:
    how = ", with Q/DQ simulated in float" if check.simulated else ""
    if check.kind is Basis.LOAD:
        return [("Check", "loads; it was not run")]
    if check.kind is Basis.SMOKE:
        return [("Check", f"smoke test on generated inputs{how}: it loads and runs. For accuracy, pass --eval-data.")]
    rows = listed("Agreement", list(map(agreement_text, check.agreements)))
    matched = [each for each in check.outputs if each.answers or each.match_percent is not None]
    rows += listed("Matches", list(map(answers_text, matched)))
    if check.without_agreement:
        rows.append(("SQNR only", ", ".join(check.without_agreement)))
    if check.sqnr_db is not None:
        rows.append(("SQNR", decibel_text(check.sqnr_db) + " on the worst output" * (len(check.outputs) > 1)))
    changed = (each for each in check.outputs if each.length_changes)
    rows += listed("Lengths", [f"{each.name} differs on {counted(each.length_changes, 'sample')}" for each in changed])
    rows.append(("Check", f"against float on {basis_text(check)}{how}"))
    return rows if check.kind is Basis.RANDOM else [*rows, ("Task", task_text(check))]


def gate_rows(gates: Sequence[Gate]) -> FactRows:
    lines = [
        f"--{gate.gate} {gate.limit:g}: {'met' if gate.passed else 'MISSED'} ({gate_figure(gate, with_spread=True)})"
        for gate in gates
    ]
    return listed("Gates", lines)


def score_blocks(verdict: Verdict) -> list[Block]:
    return [Table(header, rows, "lrr") for header, rows in score_tables(verdict)]


def reason_lines(groups: Mapping[str, Sequence[str]], verbose: bool) -> list[str]:
    """Names are for --verbose."""
    return [
        f"{', '.join(names) if verbose else counted(len(names), 'node')}: {reason}" for reason, names in groups.items()
    ]
