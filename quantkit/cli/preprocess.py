"""quantkit preprocess"""

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts
from quantkit.options.catalog import PreprocessOptions
from quantkit.report.figures import decibel_text, size_text
from quantkit.report.models import Preprocessed


def _render(report: Preprocessed, verbose: bool) -> list[Block]:
    rows = [
        (name, f"{each.before} -> {each.after}") for name, each in (("Opset", report.opset), ("Nodes", report.nodes))
    ]
    rows += [
        ("Inputs", ", ".join(f"{name} {shape}" for name, shape in report.inputs.items())),
        (
            "Shapes",
            "ONNX Runtime's symbolic inference" if report.shape_inference == "symbolic" else "ONNX's inference",
        ),
        (
            "Check",
            "loads"
            if report.sqnr_db is None
            else f"same outputs on a generated input ({decibel_text(report.sqnr_db)})",
        ),
    ]
    return [Facts([("Wrote", f"{report.output} ({size_text(report.bytes)})"), *rows])]


command = Command(
    "preprocess",
    "Tidy a float model, without quantizing it.",
    "Raises the opset, folds constants and BatchNorm, names the nodes and infers shapes. "
    "The quantize commands do this by themselves.",
    ["quantkit preprocess model.onnx -o fixed.onnx --input-shape input=1x3x224x224"],
    [options.model_argument(), options.output("the model"), *options.flags(PreprocessOptions)],
    _render,
)
