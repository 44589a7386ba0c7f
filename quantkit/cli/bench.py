"""quantkit bench"""

from itertools import groupby

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts, Table
from quantkit.cli.summary import gate_rows
from quantkit.options.catalog import BenchOptions
from quantkit.report.figures import counted, milliseconds_text, size_text
from quantkit.report.timings import Benchmarked, Timed
from quantkit.report.wording import CLOCK_NAMES

_OPERATORS_SHOWN = 12


def _render(report: Benchmarked, verbose: bool) -> list[Block]:
    machine = report.machine
    features = "unknown" if machine.int8_features is None else ", ".join(machine.int8_features) or "none"
    runs = counted(report.runs, "run")
    clock = CLOCK_NAMES[report.clock]
    facts = [
        ("Machine", f"{machine.cpu}, {counted(machine.cores, 'core')}; int8 features: {features}"),
        ("Runtime", f"onnxruntime {machine.onnxruntime} on {report.provider}"),
        ("Timing", f"{clock} of {runs} in turns on {report.inputs} inputs, after {report.warmup} to warm up"),
    ]
    blocks: list[Block] = [Facts(facts + gate_rows(report.gates))]
    settings = groupby(
        report.results, key=lambda row: (row.footprint.threads, row.footprint.batch_size, row.footprint.phase)
    )
    for (threads, batch, phase), group in settings:
        rows = list(group)
        title = (phase or f"batch {batch}").capitalize() + (f", {counted(threads, 'thread')}" if threads else "")
        if rows[0].footprint.profile_ms is not None:
            blocks.append(_profile(rows, verbose))
        share = "Integer" if report.provider == "cpu" else "On CPU"
        footprints, timings = list(map(_footprint, rows)), [_timing(row, row is rows[0]) for row in rows]
        if phase != "decoding":
            blocks.append(Table(("Size", "Load ms", "Peak memory", share, title), footprints, "rrrrl"))
        blocks.append(
            Table(
                ("Median ms", "p90", "p99", "Tokens/s" if phase else "Samples/s", "Speed-up (95%)", title),
                timings,
                "rrrrrl",
            )
        )
    return blocks


def _timing(row: Timed, first: bool) -> list[str]:
    speedup = "1.00x" if first else "{:.2f}x ({:.2f}-{:.2f})".format(row.timing.speedup, *row.timing.speedup_interval)
    return [
        *(milliseconds_text(each) for each in (row.timing.median_ms, row.timing.p90_ms, row.timing.p99_ms)),
        f"{row.timing.samples_per_second:.1f}",
        speedup,
        row.footprint.model,
    ]


def _footprint(row: Timed) -> list[str]:
    kernels, fallen = row.footprint.integer_kernels, row.footprint.fallback_nodes
    share = "-" if fallen is None else counted(fallen, "node")
    if kernels:
        share = f"{kernels.integer} of {kernels.weighted}"
    return [
        size_text(row.footprint.bytes),
        milliseconds_text(row.footprint.load_ms),
        size_text(row.footprint.peak_memory_bytes),
        share,
        row.footprint.model,
    ]


def _profile(rows: list[Timed], verbose: bool) -> Table:
    profiles = [row.footprint.profile_ms or {} for row in rows]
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
    return Table(("Operator, ms a run", *(row.footprint.model for row in rows)), cells, "l" + "r" * len(rows))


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
