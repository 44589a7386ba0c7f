"""This module declares `quantkit preprocess` and lays out its result."""

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts
from quantkit.options.catalog import PreprocessOptions
from quantkit.report.figures import decibel_text, size_text
from quantkit.report.models import Preprocessed


def _render(report: Preprocessed, verbose: bool) -> list[Block]:
    inference = "ONNX Runtime's symbolic inference" if report.shape_inference == "symbolic" else "ONNX's inference"
    check = "loads"
    if report.sqnr_db is not None:
        check = f"same outputs on a generated input ({decibel_text(report.sqnr_db)})"
    rows = [
        ("Wrote", f"{report.output} ({size_text(report.bytes)})"),
        ("Opset", f"{report.opset.before} -> {report.opset.after}"),
        ("Nodes", f"{report.nodes.before} -> {report.nodes.after}"),
        ("Inputs", ", ".join(f"{name} {shape}" for name, shape in report.inputs.items())),
        ("Shapes", inference),
        ("Check", check),
    ]
    return [Facts(rows)]


command = Command(
    "preprocess",
    "Tidy a float model, without quantizing it.",
    "Raises the opset, folds constants and BatchNorm, names the nodes and infers shapes. "
    "The quantize commands do this by themselves.",
    ["quantkit preprocess model.onnx -o fixed.onnx --input-shape input=1x3x224x224"],
    [options.model_argument(), options.output("the model"), *options.flags(PreprocessOptions)],
    _render,
)
