"""This module declares `quantkit bench` and lays out its result."""

from itertools import groupby

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts, Table
from quantkit.cli.summary import gate_rows
from quantkit.options.catalog import BenchOptions
from quantkit.report.figures import counted, milliseconds_text, size_text
from quantkit.report.parts import speedup_text
from quantkit.report.timings import Benchmarked, Timed
from quantkit.report.wording import CLOCK_NAMES

_OPERATORS_SHOWN = 12


def _render(report: Benchmarked, verbose: bool) -> list[Block]:
    machine = report.machine
    features = "unknown"
    if machine.int8_features is not None:
        features = ", ".join(machine.int8_features) or "none"
    runs = counted(report.runs, "run")
    clock = CLOCK_NAMES[report.clock]
    facts = [
        ("Machine", f"{machine.cpu}, {counted(machine.cores, 'core')}; int8 features: {features}"),
        ("Runtime", f"onnxruntime {machine.onnxruntime} on {report.provider}"),
        ("Timing", f"{clock} of {runs} in turns on {report.inputs} inputs, after {report.warmup} to warm up"),
    ]
    blocks: list[Block] = [Facts(gate_rows(report.gates) + facts)]
    settings = groupby(
        report.results, key=lambda row: (row.footprint.threads, row.footprint.batch_size, row.footprint.phase)
    )
    for (threads, batch, phase), group in settings:
        rows = list(group)
        title = (phase or f"batch {batch}").capitalize()
        if threads:
            title += f", {counted(threads, 'thread')}"
        if rows[0].footprint.profile_ms is not None:
            blocks.append(_profile_table(rows, verbose))
        # Decoding uses the models that the prompt's table has already described.
        if phase != "decoding":
            share = "Integer" if report.provider == "cpu" else "On CPU"
            footprints = [_footprint_cells(row) for row in rows]
            blocks.append(Table(("Size", "Load ms", "Peak memory", share, title), footprints, "rrrrl"))
        rate = "Tokens/s" if phase else "Samples/s"
        timings = [_timing_cells(row, is_baseline=row is rows[0]) for row in rows]
        blocks.append(Table(("Median ms", "p90", "p99", rate, "Speed-up (95%)", title), timings, "rrrrrl"))
        if any(row.parts for row in rows):
            blocks.append(_parts_table(rows))
    return blocks


def _parts_table(rows: list[Timed]) -> Table:
    """Tabulate the size and the time of each model in each folder, under the folder's total."""
    cells = []
    for row in rows:
        total_size = sum(part.bytes for part in row.parts) or row.footprint.bytes
        total_ms = milliseconds_text(row.timing.median_ms)
        cells.append([size_text(total_size), total_ms, speedup_text(row.timing.speedup), row.footprint.model])
        for part in row.parts:
            time = "not run" if part.median_ms is None else milliseconds_text(part.median_ms)
            cells.append([size_text(part.bytes), time, speedup_text(part.speedup, part.slower), f"  {part.name}"])
    return Table(("Size", "Median ms", "Speed-up", "Each model"), cells, "rrrl")


def _timing_cells(row: Timed, is_baseline: bool) -> list[str]:
    """Return a model's latency percentiles, throughput, speed-up and name."""
    timing = row.timing
    low, high = timing.speedup_interval
    speedup = "1.00x" if is_baseline else f"{timing.speedup:.2f}x ({low:.2f}-{high:.2f})"
    percentiles = map(milliseconds_text, (timing.median_ms, timing.p90_ms, timing.p99_ms))
    return [*percentiles, f"{timing.samples_per_second:.1f}", speedup, row.footprint.model]


def _footprint_cells(row: Timed) -> list[str]:
    """Return a model's size, load time, memory, integer kernels (or nodes that fell back to the CPU) and name."""
    kernels = row.footprint.integer_kernels
    if kernels:
        share = f"{kernels.integer} of {kernels.weighted}"
    elif row.footprint.fallback_nodes is not None:
        share = counted(row.footprint.fallback_nodes, "node")
    else:
        share = "-"
    return [
        size_text(row.footprint.bytes),
        milliseconds_text(row.footprint.load_ms),
        size_text(row.footprint.peak_memory_bytes),
        share,
        row.footprint.model,
    ]


def _profile_table(rows: list[Timed], verbose: bool) -> Table:
    """Tabulate each model's time by operator, slowest first. Without --verbose, the quick ones are summed."""
    profiles = [row.footprint.profile_ms or {} for row in rows]
    slowest_ms: dict[str, float] = {}
    for profile in profiles:
        for operator, milliseconds in profile.items():
            slowest_ms[operator] = max(milliseconds, slowest_ms.get(operator, 0))
    operators = sorted(slowest_ms, key=lambda operator: (-slowest_ms[operator], operator))
    shown = operators if verbose else operators[:_OPERATORS_SHOWN]
    cells = []
    for operator in shown:
        times = [milliseconds_text(profile[operator]) if operator in profile else "-" for profile in profiles]
        cells.append([operator, *times])
    others = operators[len(shown) :]
    if others:
        totals = ["(others)"]
        for profile in profiles:
            totals.append(milliseconds_text(sum(profile.get(operator, 0) for operator in others)))
        cells.append(totals)
    header = ("Operator, ms a run", *(row.footprint.model for row in rows))
    return Table(header, cells, "l" + "r" * len(rows))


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
