"""This module declares `quantkit inspect` and lays out its result."""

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
from quantkit.report.models import Costs, InspectedFolder, InspectedModel, Offload, Port
from quantkit.report.recordings import InspectedRecording
from quantkit.report.wording import by_reason

_NODES_SHOWN = 10
# A longer name of a dimension would crowd the line, and is shown as "?".
_LONGEST_DIMENSION_NAME = 24


def _shape(sizes: Sequence[int | str | None] | None) -> str:
    if sizes is None:
        return "any shape"
    names = ["?" if size is None or len(str(size)) > _LONGEST_DIMENSION_NAME else str(size) for size in sizes]
    return f"[{', '.join(names)}]"


def _device_rows(report: InspectedModel, device: Offload, verbose: bool) -> FactRows:
    """Say which of the target's rules the model breaks, and how much of it the device would run."""
    broken: dict[str, list[str]] = defaultdict(list)
    for violation in report.violations:
        broken[violation.rule].append(violation.where)
    on_cpu: dict[str, list[str]] = defaultdict(list)
    for node in device.fallbacks:
        if node.reason not in broken:
            on_cpu[node.reason].append(node.name)
    verdict = f"{'BREAKS' if broken else 'keeps'} the rules of {report.target}"
    if report.engine:
        engine = report.engine
        shapes = ", ".join(f"{name} {_shape(shape)}" for name, shape in engine.input_shapes.items())
        verdict = f"{engine.builder} was asked, and {'built an engine' if engine.built else 'REFUSED'} at {shapes}"
        if engine.built:
            # The rules' forecast of what is left to the CPU has been overruled.
            return [("Target", verdict)]
    takes = "nothing" if not device.pieces else f"the model in {counted(device.pieces, 'piece')}"
    if device.pieces and device.percent is not None:
        quantized = f"{device.quantized_percent:.1f}% are quantized"
        takes = f"{device.percent:.1f}% of the MACs, in {counted(device.pieces, 'piece')}; {quantized}"
    kept = {"left outside Q/DQ on purpose": list(device.kept_in_float)} if device.kept_in_float else {}
    return [
        *listed("Target", [verdict, *reason_lines(broken, verbose)]),
        ("Device", f"would take {takes}"),
        *listed("On the CPU", reason_lines(on_cpu, verbose)),
        *listed("In float16", reason_lines(kept, verbose)),
    ]


def _render(
    report: InspectedModel | InspectedCalibration | InspectedFolder | InspectedRecording, verbose: bool
) -> list[Block]:
    if isinstance(report, InspectedRecording):
        return recording_blocks(report, verbose)
    if isinstance(report, InspectedCalibration):
        return _calibration_blocks(report, verbose)
    if isinstance(report, InspectedModel):
        return _model_blocks(report, verbose)
    blocks = []
    for part in report.parts:
        blocks += _model_blocks(part, verbose)
    return blocks


def _calibration_blocks(report: InspectedCalibration, verbose: bool) -> list[Block]:
    """Describe a calibration file. With --verbose, list each tensor's extremes."""
    facts = report.facts
    rows = [("Calibration", f"format version {facts.format_version}, for the model {facts.fingerprint[:12]}")]
    rows += calibration_facts(facts)
    rows += listed("Non-finite", list(facts.non_finite_tensors))
    if not verbose:
        return [Facts(rows)]
    extremes = [(f"{low:.5g}", f"{high:.5g}", name) for name, (low, high) in report.extremes.items()]
    return [Facts(rows), Table(("Min", "Max", "Tensor"), extremes, "rrl")]


def _model_blocks(report: InspectedModel, verbose: bool) -> list[Block]:
    """Describe a model's interface, weights and kernels, and list its costliest nodes."""
    costs = report.costs
    stored = ", ".join(f"{name} {size_text(size)}" for name, size in report.bytes_by_type.items())
    macs = amount_text(costs.macs)
    if costs.macs_at:
        macs += " at " + ", ".join(f"{name} {_shape(shape)}" for name, shape in costs.macs_at.items())
    rows = [
        ("Model", f"{report.model} ({size_text(report.bytes)}, opset {report.opset})"),
        *listed("Inputs", _port_lines(report.inputs, verbose)),
        *listed("Outputs", _port_lines(report.outputs, verbose)),
        ("Operators", ", ".join(f"{name} {count}" for name, count in report.operators.items())),
        ("Parameters", f"{amount_text(report.parameters)} weights"),
        ("Stored", stored or "nothing"),
        ("MACs", macs),
        *_kernel_rows(costs, verbose),
    ]
    if report.target and report.device:
        rows += _device_rows(report, report.device, verbose)
    if not costs.nodes:
        return [Facts(rows)]
    return [Facts(rows), _cost_table(costs, verbose)]


def _port_lines(ports: Sequence[Port], verbose: bool) -> list[str]:
    """Give a line to each input or output. Without --verbose, a long list is cut short."""
    lines = [f"{port.name}: {port.type} {_shape(port.shape)}" for port in ports]
    if verbose or len(lines) <= _NODES_SHOWN:
        return lines
    return [*lines[:5], f"and {len(lines) - 5} more"]


def _kernel_rows(costs: Costs, verbose: bool) -> FactRows:
    """Say how many weighted nodes run on integers, and why the others do not."""
    kernels = costs.integer_kernels
    if not kernels:
        return []
    share = f"{kernels.integer} of {counted(kernels.weighted, 'weighted node')}"
    is_measured = any(node.runs_as.kernel for node in costs.nodes)
    where = "run on integers on this CPU" if is_measured else f"are quantized for {costs.kernels_of}"
    in_float = by_reason(node.runs_as for node in costs.nodes if node.weighted)
    return [("Kernels", f"{share} {where}"), *listed("In float", reason_lines(in_float, verbose))]


def _cost_table(costs: Costs, verbose: bool) -> Table:
    """Tabulate the nodes with the most MACs, or with --verbose all of them in the graph's order."""
    nodes = costs.nodes
    if not verbose:
        nodes = sorted(nodes, key=lambda node: -(node.macs or 0))[:_NODES_SHOWN]
    title = "Node"
    if len(nodes) < len(costs.nodes):
        title = f"Top {len(nodes)} of {len(costs.nodes)} (--verbose: all)"
    cells = []
    for node in nodes:
        kernel = node.runs_as.kernel or node.runs_as.op
        cells.append((amount_text(node.macs), amount_text(node.parameters), kernel, node.runs_as.name))
    return Table(("MACs", "Weights", "Kernel", title), cells, "rrll")


command = Command(
    "inspect",
    "Describe a model, a calibration file or a recording.",
    "For a model: its interface, operators, weights and MACs, and which nodes the runtime runs as integer kernels.",
    ["quantkit inspect int8.onnx --target tensorrt"],
    [options.model_argument(metavar="PATH"), *options.flags(InspectOptions)],
    _render,
)
