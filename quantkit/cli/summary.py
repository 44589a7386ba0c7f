"""These functions make the rows that the quantize commands and `compare` both print."""

from collections.abc import Mapping, Sequence

from quantkit.cli.layout import WIDTH, Block, Facts, Table
from quantkit.report.figures import counted, decibel_text, size_text
from quantkit.report.models import Compared, Quantized
from quantkit.report.parts import part_notes, part_table
from quantkit.report.verdict import Basis, Check, Gate, Verdict
from quantkit.report.wording import (
    agreement_text,
    answers_text,
    basis_text,
    gate_figure,
    gate_flag,
    score_tables,
    simulation_text,
    task_text,
)

FactRows = list[tuple[str, str]]


def listed(label: str, lines: list[str]) -> FactRows:
    """Give each line a row, with the label on the first only."""
    return [(label if index == 0 else "", line) for index, line in enumerate(lines)]


def size_row(result: Quantized | Compared) -> tuple[str, str]:
    before = result.bytes.float
    after = result.bytes.quantized
    return "Size", f"{size_text(before)} -> {size_text(after)} ({after / before:.0%})"


def kernel_rows(result: Quantized | Compared) -> FactRows:
    kernels = result.integer_kernels
    if not kernels:
        return []
    return [("Kernels", f"{kernels.integer} of {counted(kernels.weighted, 'weighted node')} run on integers")]


def check_rows(check: Check) -> FactRows:
    """Say how closely the model followed float, and on what samples that was checked."""
    how = f", with {simulation_text(check)}" if check.simulated else ""
    if check.kind is Basis.LOAD:
        return [("Check", "loads; it was not run")]
    if check.kind is Basis.SMOKE:
        return [("Check", f"smoke test on generated inputs{how}: it loads and runs. For accuracy, pass --eval-data.")]
    rows = listed("Agreement", list(map(agreement_text, check.agreements)))
    matched = [output for output in check.outputs if output.answers or output.match_percent is not None]
    rows += listed("Matches", list(map(answers_text, matched)))
    if check.without_agreement:
        rows.append(("SQNR only", ", ".join(check.without_agreement)))
    if check.sqnr_db is not None:
        which = " on the worst output" if len(check.outputs) > 1 else ""
        rows.append(("SQNR", decibel_text(check.sqnr_db) + which))
    changed = [output for output in check.outputs if output.length_changes]
    lengths = [f"{output.name} differs on {counted(output.length_changes, 'sample')}" for output in changed]
    rows += listed("Lengths", lengths)
    rows.append(("Check", f"against float on {basis_text(check)}{how}"))
    if check.kind is not Basis.RANDOM:
        rows.append(("Task", task_text(check)))
    return rows


def gate_rows(gates: Sequence[Gate]) -> FactRows:
    """Say of each gate whether it was met, and with what figure. Those that were missed come first."""
    return missed_rows(gates) + met_rows(gates)


def missed_rows(gates: Sequence[Gate]) -> FactRows:
    missed = [gate for gate in gates if not gate.passed]
    return listed("MISSED", [f"{gate_flag(gate)} ({gate_figure(gate, with_standard_error=True)})" for gate in missed])


def met_rows(gates: Sequence[Gate]) -> FactRows:
    met = [gate for gate in gates if gate.passed]
    return listed("Gates", [f"{gate_flag(gate)}: met ({gate_figure(gate, with_standard_error=True)})" for gate in met])


def verdict_rows(verdict: Verdict) -> FactRows:
    """Return the rows that open a comparison: the missed gates, any signs of ruin, and the gates that were met."""
    return [*missed_rows(verdict.gates), *listed("RUINED", list(verdict.ruined)), *met_rows(verdict.gates)]


def part_blocks(result: Quantized | Compared) -> list[Block]:
    """Give each model of a folder a row. Where that is too wide, the rows are numbered and their names follow."""
    if not result.verdict.parts:
        return []
    header, rows = part_table(result)
    align = "llrrll"[: len(header)]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    gaps = 2 * (len(widths) - 1)
    if sum(widths) + gaps <= WIDTH:
        return [Table(header, rows, align), *part_notes(result)]
    *models, total = rows
    # The scheme, where there is one, moves out of the table with the name.
    columns = header.index("Accuracy") + 1
    numbered_rows = []
    names = []
    for number, row in enumerate(models, 1):
        numbered_rows.append([f"[{number}]", *row[1:columns]])
        names.append((f"[{number}]", ": ".join([row[0], *row[columns:]])))
    table = Table(header[:columns], [*numbered_rows, total[:columns]], align[:columns])
    return [table, Facts(names), *part_notes(result)]


def score_blocks(verdict: Verdict) -> list[Block]:
    return [Table(header, rows, "lrr") for header, rows in score_tables(verdict)]


def reason_lines(groups: Mapping[str, Sequence[str]], verbose: bool) -> list[str]:
    """Give each reason a line that counts its nodes, or names them with --verbose."""
    lines = []
    for reason, names in groups.items():
        nodes = ", ".join(names) if verbose else counted(len(names), "node")
        lines.append(f"{nodes}: {reason}")
    return lines
