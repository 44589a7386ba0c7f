"""quantkit bench"""

from itertools import groupby
from typing import Any

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts, Table
from quantkit.cli.summary import gate_rows
from quantkit.core.options import BenchOptions
from quantkit.core.wording import counted, milliseconds_text, size_text

_OPERATORS_SHOWN = 12


def _render(report: dict[str, Any], verbose: bool) -> list[Block]:
    machine = report["machine"]
    features = "unknown" if machine["int8_features"] is None else ", ".join(machine["int8_features"]) or "none"
    runs = counted(report["runs"], "run")
    facts = [
        ("Machine", f"{machine['cpu']}, {counted(machine['cores'], 'core')}; int8 features: {features}"),
        ("Runtime", f"onnxruntime {machine['onnxruntime']} on {report['provider']}"),
        ("Timing", f"{runs} in turns on {report['inputs']} inputs, after {report['warmup']} to warm up"),
    ]
    blocks: list[Block] = [Facts(facts + gate_rows(report))]
    for (threads, batch), group in groupby(report["results"], key=lambda row: (row["threads"], row["batch_size"])):
        rows = list(group)
        title = f"Batch {batch}" + (f", {counted(threads, 'thread')}" if threads else "")
        if rows[0]["profile_ms"] is not None:
            blocks.append(_profile(rows, verbose))
        share = "Integer" if report["provider"] == "cpu" else "On CPU"
        footprints, timings = list(map(_footprint, rows)), [_timing(row, row is rows[0]) for row in rows]
        blocks.append(Table(("Size", "Load ms", "Peak memory", share, title), footprints, "rrrrl"))
        blocks.append(Table(("Median ms", "p90", "p99", "Samples/s", "Speed-up (95%)", title), timings, "rrrrrl"))
    return blocks


def _timing(row: dict[str, Any], first: bool) -> list[str]:
    speedup = "1.00x" if first else "{:.2f}x ({:.2f}-{:.2f})".format(row["speedup"], *row["speedup_interval"])
    return [
        *(milliseconds_text(row[key]) for key in ("median_ms", "p90_ms", "p99_ms")),
        f"{row['samples_per_second']:.1f}",
        speedup,
        row["model"],
    ]


def _footprint(row: dict[str, Any]) -> list[str]:
    kernels, fallen = row["integer_kernels"], row["fallback_nodes"]
    share = "-" if fallen is None else counted(fallen, "node")
    if kernels:
        share = f"{kernels['integer']} of {kernels['weighted']}"
    return [
        size_text(row["bytes"]),
        milliseconds_text(row["load_ms"]),
        size_text(row["peak_memory_bytes"]),
        share,
        row["model"],
    ]


def _profile(rows: list[dict[str, Any]], verbose: bool) -> Table:
    profiles = [row["profile_ms"] for row in rows]
    kinds = sorted(
        {kind for each in profiles for kind in each},
        key=lambda kind: (-max(each.get(kind, 0) for each in profiles), kind),
    )
    shown = kinds if verbose else kinds[:_OPERATORS_SHOWN]
    cells = [[kind, *(milliseconds_text(each[kind]) if kind in each else "-" for each in profiles)] for kind in shown]
    if shown != kinds:
        cells.append(
            [
                "(others)",
                *(milliseconds_text(sum(each.get(kind, 0) for kind in kinds[len(shown) :])) for each in profiles),
            ]
        )
    return Table(("Operator, ms a run", *(row["model"] for row in rows)), cells, "l" + "r" * len(rows))


command = Command(
    "bench",
    "Time models against each other.",
    "The models take turns, and speed-ups are over the first. Without data, inputs are generated.",
    [
        "quantkit bench model.onnx int8.onnx --min-speedup 1.3",
        "quantkit bench model.onnx int8.onnx --threads 1 --threads 4 --profile",
    ],
    [options.model_argument("models", nargs=-1, required=True), *options.flags(BenchOptions), options.markdown()],
    _render,
)
