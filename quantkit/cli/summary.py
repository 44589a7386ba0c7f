"""The lines that the quantize commands and `compare` both print."""

from collections.abc import Sequence

from quantkit.cli.layout import Block, Table
from quantkit.core.wording import counted, decibel_text, size_text
from quantkit.results.models import Compared, Quantized
from quantkit.results.verdict import Basis, Check, Gate, Verdict
from quantkit.results.wording import agreement_text, basis_text, gate_figure, score_tables, task_text

FactRows = list[tuple[str, str]]


def listed(label: str, lines: list[str]) -> FactRows:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def size_rows(result: Quantized | Compared) -> FactRows:
    before, after = result.bytes.float, result.bytes.quantized
    rows = [("Size", f"{size_text(before)} -> {size_text(after)} ({after / before:.0%})")]
    if kernels := result.integer_kernels:
        rows.append(("Kernels", f"{kernels.integer} of {counted(kernels.weighted, 'weighted node')} run on integers"))
    return rows


def check_rows(check: Check) -> FactRows:
    how = ", with Q/DQ simulated in float" if check.simulated else ""
    if check.kind is Basis.LOAD:
        return [("Check", "loads; it was not run")]
    if check.kind is Basis.SMOKE:
        return [("Check", f"smoke test on generated inputs{how}: it loads and runs. For accuracy, pass --eval-data.")]
    rows = [("Check", f"against float on {basis_text(check)}{how}")]
    if check.kind is not Basis.RANDOM:
        rows.append(("Task", task_text(check)))
    if check.agreement:
        rows.append(("Agreement", agreement_text(check.agreement)))
    if check.sqnr_db is not None:
        rows.append(("SQNR", decibel_text(check.sqnr_db) + " on the worst output" * (len(check.outputs) > 1)))
    return rows


def gate_rows(gates: Sequence[Gate]) -> FactRows:
    lines = [
        f"--{gate.gate} {gate.limit:g}: {'met' if gate.passed else 'MISSED'} ({gate_figure(gate)})" for gate in gates
    ]
    return listed("Gates", lines)


def score_blocks(verdict: Verdict) -> list[Block]:
    return [Table(header, rows, "lrr") for header, rows in score_tables(verdict)]


def reason_lines(groups: dict[str, list[str]], verbose: bool) -> list[str]:
    shown = None if verbose else 2
    return [
        f"{', '.join(names[:shown])}{f' and {len(names) - 2} more' if names[:shown] != names else ''} ({reason})"
        for reason, names in groups.items()
    ]
