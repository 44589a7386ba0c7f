"""quantkit compare"""

import shlex

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Code, Facts, Table
from quantkit.cli.summary import (
    check_rows,
    gate_rows,
    kernel_rows,
    listed,
    reason_lines,
    score_blocks,
    size_row,
)
from quantkit.options.catalog import CompareOptions
from quantkit.report.figures import decibel_text
from quantkit.report.models import Compared
from quantkit.report.wording import by_reason, output_cells

_LAYERS_SHOWN = 8


def _render(result: Compared, verbose: bool) -> list[Block]:
    verdict = result.verdict
    rows = [("Float", result.model), ("Quantized", result.quantized_model), size_row(result)]
    rows += [*check_rows(verdict.check), *gate_rows(verdict.gates), *kernel_rows(result)]
    rows += listed("In float", reason_lines(by_reason(result.float_kernels), verbose))
    outputs = Table(("Output", "SQNR", "Cosine", "Worst slice"), list(map(output_cells, verdict.check.outputs)), "lrrl")
    blocks: list[Block] = [
        Facts(rows),
        outputs,
        *score_blocks(verdict),
    ]
    if layers := result.layers:
        rankings = {
            "Most error of their own": sorted(
                (each for each in layers if each.own_db is not None), key=lambda each: each.own_db or 0
            ),
            "Most accumulated error": sorted(layers, key=lambda each: each.accumulated_db),
        }
        for title, ranked in rankings.items():
            cells = [(decibel_text(each.own_db), decibel_text(each.accumulated_db), each.name) for each in ranked]
            blocks.append(Table(("Own", "Accumulated", title), cells[: None if verbose else _LAYERS_SHOWN], "rrl"))
    for index, step in enumerate(result.advice or ()):
        blocks.append(f"{'Or try' if index else 'Try next'} ({step.why}):")
        blocks.append(Code(shlex.join(["quantkit", "quantize-static", "...", *step.flags])))
    return blocks


command = Command(
    "compare",
    "Measure a quantized model against its float original.",
    "The quantized model may come from any tool. Gives SQNR, cosine and the worst slice of each output, and "
    "the agreement and the score of the model's task.",
    ["quantkit compare model.onnx int8.onnx --data photos/ --preset imagenet \\\n  --layers --html report.html"],
    [
        options.model_argument("float_model", metavar="FLOAT"),
        options.model_argument("quantized_model", metavar="QUANTIZED"),
        *options.flags(CompareOptions),
        options.markdown(),
    ],
    _render,
)
