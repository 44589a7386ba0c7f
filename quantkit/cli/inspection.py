"""quantkit inspect"""

from collections import defaultdict
from collections.abc import Sequence

from quantkit.cli import options
from quantkit.cli.calibrate import calibration_facts
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts, Table
from quantkit.cli.record import recording_blocks
from quantkit.cli.summary import FactRows, listed, reason_lines
from quantkit.options.catalog import InspectOptions
from quantkit.report.calibrations import InspectedCalibration
from quantkit.report.figures import amount_text, counted, size_text
from quantkit.report.models import InspectedFolder, InspectedModel, Offload
from quantkit.report.recordings import InspectedRecording
from quantkit.report.wording import by_reason

_NODES_SHOWN = 10


def _shape(sizes: Sequence[int | str | None] | None) -> str:
    return (
        "any shape"
        if sizes is None
        else f"[{', '.join('?' if size is None or len(str(size)) > 24 else str(size) for size in sizes)}]"
    )


def _device_rows(report: InspectedModel, device: Offload, verbose: bool) -> FactRows:
    broken, fallen = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for violation in report.violations:
        broken[violation.rule].append(violation.where)
    for node in (each for each in device.fallbacks if each.reason not in broken):
        fallen[node.reason].append(node.name)
    verdict = f"{'BREAKS' if broken else 'keeps'} the rules of {report.target}"
    takes = "nothing" if not device.pieces else f"the model in {counted(device.pieces, 'piece')}"
    if device.pieces and device.percent is not None:
        quantized = f"{device.quantized_percent:.1f}% are quantized"
        takes = f"{device.percent:.1f}% of the MACs, in {counted(device.pieces, 'piece')}; {quantized}"
    kept = {"left outside Q/DQ on purpose": list(device.kept_in_float)} if device.kept_in_float else {}
    return [
        *listed("Target", [verdict, *reason_lines(broken, verbose)]),
        ("Device", f"would take {takes}"),
        *listed("On the CPU", reason_lines(fallen, verbose)),
        *listed("In float16", reason_lines(kept, verbose)),
    ]


def _render(
    report: InspectedModel | InspectedCalibration | InspectedFolder | InspectedRecording, verbose: bool
) -> list[Block]:
    if isinstance(report, InspectedRecording):
        return recording_blocks(report, verbose)
    if isinstance(report, InspectedFolder):
        return [block for part in report.parts for block in _render(part, verbose)]
    if isinstance(report, InspectedCalibration):
        facts = report.facts
        head = [("Calibration", f"format version {facts.format_version}, for the model {facts.fingerprint[:12]}")]
        summary = Facts(head + calibration_facts(facts) + listed("Non-finite", list(facts.non_finite_tensors)))
        extremes = [(f"{low:.5g}", f"{high:.5g}", name) for name, (low, high) in report.extremes.items()]
        return [summary, Table(("Min", "Max", "Tensor"), extremes, "rrl")] if verbose else [summary]
    rows = [("Model", f"{report.model} ({size_text(report.bytes)}, opset {report.opset})")]
    for side, ports in (("Inputs", report.inputs), ("Outputs", report.outputs)):
        lines = [f"{each.name}: {each.type} {_shape(each.shape)}" for each in ports]
        rows += listed(
            side, lines if verbose or len(lines) <= _NODES_SHOWN else [*lines[:5], f"and {len(lines) - 5} more"]
        )
    at = ", ".join(f"{name} {_shape(shape)}" for name, shape in (report.costs.macs_at or {}).items())
    rows += [
        ("Operators", ", ".join(f"{name} {count}" for name, count in report.operators.items())),
        ("Parameters", f"{amount_text(report.parameters)} weights"),
        (
            "Stored",
            ", ".join(f"{name} {size_text(size)}" for name, size in report.bytes_by_type.items()) or "nothing",
        ),
        ("MACs", amount_text(report.costs.macs) + (f" at {at}" if at else "")),
    ]
    if kernels := report.costs.integer_kernels:
        share = f"{kernels.integer} of {counted(kernels.weighted, 'weighted node')}"
        measured = any(node.runs_as.kernel for node in report.costs.nodes)
        where = "run on integers on this CPU" if measured else f"are quantized for {report.costs.kernels_of}"
        rows.append(("Kernels", f"{share} {where}"))
        rows += listed(
            "In float", reason_lines(by_reason(node.runs_as for node in report.costs.nodes if node.weighted), verbose)
        )
    if report.target and report.device:
        rows += _device_rows(report, report.device, verbose)
    nodes = (
        report.costs.nodes if verbose else sorted(report.costs.nodes, key=lambda node: -(node.macs or 0))[:_NODES_SHOWN]
    )
    title = (
        "Node"
        if len(nodes) == len(report.costs.nodes)
        else f"Top {len(nodes)} of {len(report.costs.nodes)} (--verbose: all)"
    )
    cells = [
        (
            amount_text(node.macs),
            amount_text(node.parameters),
            node.runs_as.kernel or node.runs_as.op,
            node.runs_as.name,
        )
        for node in nodes
    ]
    return [Facts(rows), Table(("MACs", "Weights", "Kernel", title), cells, "rrll")] if cells else [Facts(rows)]


command = Command(
    "inspect",
    "Describe a model, a calibration file or a recording.",
    "For a model: its interface, operators, weights and MACs, and which nodes the runtime runs as integer kernels.",
    ["quantkit inspect int8.onnx --target tensorrt"],
    [options.model_argument(metavar="PATH"), *options.flags(InspectOptions)],
    _render,
)
