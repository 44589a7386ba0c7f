"""quantkit compare"""

import shlex
from typing import Any

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Code, Facts, Table
from quantkit.cli.summary import check_rows, gate_rows, listed, reason_lines, size_rows
from quantkit.core.options import CompareOptions
from quantkit.core.wording import METRIC_NAMES, by_reason, decibel_text, interval_text, output_cells

_LAYERS_SHOWN = 8


def _render(report: dict[str, Any], verbose: bool) -> list[Block]:
    rows = [("Float", report["model"]), ("Quantized", report["quantized_model"]), *size_rows(report)]
    rows += listed("In float", reason_lines(by_reason(report["float_kernels"]), verbose))
    outputs = Table(
        ("Output", "SQNR", "Cosine", "Worst slice"), [output_cells(each) for each in report["check"]["outputs"]], "lrrl"
    )
    blocks: list[Block] = [Facts(rows + check_rows(report["check"]) + gate_rows(report)), outputs]
    if accuracy := report["accuracy"]:
        cells = [
            (METRIC_NAMES[name], *(interval_text(accuracy[side][name]) for side in accuracy))
            for name in accuracy["float"]
        ]
        blocks.append(Table(("Accuracy", "Float (95% interval)", "Quantized"), cells, "lrr"))
    if metrics := report["metrics"]:
        cells = [
            (name, *("-" if (each := metrics[side].get(name)) is None else f"{each:.6g}" for side in metrics))
            for name in metrics["float"]
        ]
        blocks.append(Table(("Metric", "Float", "Quantized"), cells, "lrr"))
    if report["layers"]:
        for key, title in (("own_db", "Most error of their own"), ("accumulated_db", "Most accumulated error")):
            ranked = sorted(
                (layer for layer in report["layers"] if layer[key] is not None), key=lambda layer: layer[key]
            )
            cells = [
                (decibel_text(each["own_db"]), decibel_text(each["accumulated_db"]), each["name"])
                for each in ranked[: None if verbose else _LAYERS_SHOWN]
            ]
            blocks.append(Table(("Own", "Accumulated", title), cells, "rrl"))
    for index, step in enumerate(report["advice"] or ()):
        blocks.append(f"{'Or try' if index else 'Try next'} ({step['why']}):")
        blocks.append(Code(shlex.join(["quantkit", "quantize-static", "...", *step["flags"]])))
    return blocks


command = Command(
    "compare",
    "Measure a quantized model against its float original.",
    "The quantized model may come from any tool. Gives SQNR, cosine and the worst slice of each output, and "
    "agreement for classifiers and YOLO detectors.",
    ["quantkit compare model.onnx int8.onnx --data photos/ --preset imagenet \\\n  --layers --html report.html"],
    [
        options.model_argument("float_model", metavar="FLOAT"),
        options.model_argument("quantized_model", metavar="QUANTIZED"),
        *options.flags(CompareOptions),
        options.markdown(),
    ],
    _render,
)
