"""The lines that the quantize commands and `compare` both print."""

from typing import Any

from quantkit.core.wording import agreement_text, counted, decibel_text, size_text

Rows = list[tuple[str, str]]


def listed(label: str, lines: list[str]) -> Rows:
    return [("" if index else label, line) for index, line in enumerate(lines)]


def size_rows(report: dict[str, Any]) -> Rows:
    before, after = report["bytes"]["float"], report["bytes"]["quantized"]
    rows = [("Size", f"{size_text(before)} -> {size_text(after)} ({after / before:.0%})")]
    if kernels := report["integer_kernels"]:
        rows.append(
            ("Kernels", f"{kernels['integer']} of {counted(kernels['weighted'], 'weighted node')} run on integers")
        )
    return rows


def check_rows(check: dict[str, Any]) -> Rows:
    how = ", with Q/DQ simulated in float" if check["simulated"] else ""
    if check["kind"] == "load":
        return [("Check", "loads; it was not run")]
    if check["kind"] == "smoke":
        return [("Check", f"smoke test on generated inputs{how}: it loads and runs. For accuracy, pass --eval-data.")]
    rows = [("Check", f"against float on {counted(check['samples'], 'sample')}{how}")]
    if check["sqnr_db"] is not None:
        rows.append(
            ("SQNR", decibel_text(check["sqnr_db"]) + (" on the worst output" if len(check["outputs"]) > 1 else ""))
        )
    if check["agreement"]:
        rows.append(("Agreement", agreement_text(check["agreement"])))
    return rows


def gate_rows(report: dict[str, Any]) -> Rows:
    lines = []
    for gate in report["gates"]:
        figure = "not measurable" if gate["value"] is None else f"{gate['value']:.2f}"
        lines.append(f"--{gate['gate']} {gate['least']:g}: {'met' if gate['passed'] else 'MISSED'} ({figure})")
    return listed("Gates", lines)


def reason_lines(groups: dict[str, list[str]], verbose: bool) -> list[str]:
    shown = None if verbose else 2
    return [
        f"{', '.join(names[:shown])}{f' and {len(names) - 2} more' if names[:shown] != names else ''} ({reason})"
        for reason, names in groups.items()
    ]
