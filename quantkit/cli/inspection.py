"""quantkit inspect"""

from typing import Any

from quantkit.cli import options
from quantkit.cli.calibrate import calibration_facts
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts, Table
from quantkit.cli.summary import listed, reason_lines
from quantkit.core.options import InspectOptions
from quantkit.core.wording import amount_text, by_reason, counted, size_text

_NODES_SHOWN = 10


def _shape(sizes: list[Any] | None) -> str:
    return (
        "any shape"
        if sizes is None
        else f"[{', '.join('?' if size is None or len(str(size)) > 24 else str(size) for size in sizes)}]"
    )


def _render(report: dict[str, Any], verbose: bool) -> list[Block]:
    if report["kind"] == "calibration":
        head = [
            ("Calibration", f"format version {report['format_version']}, for the model {report['fingerprint'][:12]}")
        ]
        facts = Facts(head + calibration_facts(report) + listed("Non-finite", report["non_finite_tensors"]))
        extremes = Table(
            ("Min", "Max", "Tensor"),
            [(f"{low:.5g}", f"{high:.5g}", name) for name, (low, high) in report["extremes"].items()],
            "rrl",
        )
        return [facts, extremes] if verbose else [facts]
    rows = [("Model", f"{report['model']} ({size_text(report['bytes'])}, opset {report['opset']})")]
    for side in ("inputs", "outputs"):
        rows += listed(
            side.capitalize(), [f"{each['name']}: {each['type']} {_shape(each['shape'])}" for each in report[side]]
        )
    at = ", ".join(f"{name} {_shape(shape)}" for name, shape in (report["macs_at"] or {}).items())
    rows += [
        ("Operators", ", ".join(f"{name} {count}" for name, count in report["operators"].items())),
        ("Parameters", f"{amount_text(report['parameters'])} weights"),
        (
            "Stored",
            ", ".join(f"{name} {size_text(size)}" for name, size in report["bytes_by_type"].items()) or "nothing",
        ),
        ("MACs", amount_text(report["macs"]) + (f" at {at}" if at else "")),
    ]
    if kernels := report["integer_kernels"]:
        rows.append(
            (
                "Kernels",
                f"{kernels['integer']} of {counted(kernels['weighted'], 'weighted node')} run on integers on this CPU",
            )
        )
        rows += listed("In float", reason_lines(by_reason(report["nodes"]), verbose))
    if report["target"]:
        broken: dict[str, list[str]] = {}
        for violation in report["violations"]:
            broken.setdefault(violation["rule"], []).append(violation["where"])
        rows += listed(
            "Target",
            [f"{'BREAKS' if broken else 'keeps'} the rules of {report['target']}", *reason_lines(broken, verbose)],
        )
    nodes = (
        report["nodes"] if verbose else sorted(report["nodes"], key=lambda node: -(node["macs"] or 0))[:_NODES_SHOWN]
    )
    title = (
        "Node" if len(nodes) == len(report["nodes"]) else f"Top {len(nodes)} of {len(report['nodes'])} (--verbose: all)"
    )
    cells = [
        (amount_text(node["macs"]), amount_text(node["parameters"]), node["kernel"] or node["op"], node["name"])
        for node in nodes
    ]
    return [Facts(rows), Table(("MACs", "Weights", "Kernel", title), cells, "rrll")] if cells else [Facts(rows)]


command = Command(
    "inspect",
    "Describe a model or a calibration file.",
    "For a model: its interface, operators, weights and MACs, and which nodes the runtime runs as integer kernels.",
    ["quantkit inspect int8.onnx --target tensorrt"],
    [options.model_argument(metavar="MODEL_OR_CALIBRATION"), *options.flags(InspectOptions)],
    _render,
)
