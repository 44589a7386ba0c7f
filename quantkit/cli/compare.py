"""This module declares `quantkit compare` and lays out its result."""

import shlex
from collections.abc import Sequence

from quantkit.cli import options
from quantkit.cli.compare_program import CommandWithProgram, program_argument, program_blocks
from quantkit.cli.layout import Block, Code, Facts, Table
from quantkit.cli.summary import (
    check_rows,
    kernel_rows,
    listed,
    part_blocks,
    reason_lines,
    score_blocks,
    size_row,
    verdict_rows,
)
from quantkit.options.catalog import CompareOptions
from quantkit.report.figures import decibel_text
from quantkit.report.models import Compared, LayerError
from quantkit.report.programs import ComparedProgram
from quantkit.report.wording import by_reason, output_cells

_LAYERS_SHOWN = 8


def _render(result: Compared | ComparedProgram, verbose: bool) -> list[Block]:
    if isinstance(result, ComparedProgram):
        return program_blocks(result, verbose)
    verdict = result.verdict
    rows = [*verdict_rows(verdict), ("Float", result.model), ("Quantized", result.quantized_model), size_row(result)]
    rows += [*check_rows(verdict.check), *kernel_rows(result)]
    rows += listed("In float", reason_lines(by_reason(result.float_kernels), verbose))
    outputs = Table(("Output", "SQNR", "Cosine", "Worst slice"), list(map(output_cells, verdict.check.outputs)), "lrrl")
    blocks: list[Block] = [Facts(rows), *part_blocks(result), outputs, *score_blocks(verdict)]
    if result.layers:
        measured = [layer for layer in result.layers if layer.own_db is not None]
        by_own_error = sorted(measured, key=lambda layer: layer.own_db or 0)
        by_accumulated_error = sorted(result.layers, key=lambda layer: layer.accumulated_db)
        blocks.append(_layer_table("Most error of their own", by_own_error, verbose))
        blocks.append(_layer_table("Most accumulated error", by_accumulated_error, verbose))
    for index, advice in enumerate(result.advice or ()):
        lead = "Try next" if index == 0 else "Or try"
        blocks.append(f"{lead} ({advice.why}):")
        blocks.append(Code(shlex.join(["quantkit", advice.command, "...", *advice.flags])))
    return blocks


def _layer_table(title: str, ranked: Sequence[LayerError], verbose: bool) -> Table:
    """Tabulate the SQNR of the first layers of a ranking, or of all of them with --verbose."""
    shown = ranked if verbose else ranked[:_LAYERS_SHOWN]
    cells = [(decibel_text(layer.own_db), decibel_text(layer.accumulated_db), layer.name) for layer in shown]
    return Table(("Own", "Accumulated", title), cells, "rrl")


command = CommandWithProgram(
    "compare",
    "Measure a quantized model against its float original.",
    "The quantized model may come from any tool. Gives SQNR, cosine and the worst slice of each output, and "
    "the agreement and the score of the model's task. With a command, it runs that Python program as it is and "
    "with the models swapped, and compares what it prints and how long it takes.",
    [
        "quantkit compare model.onnx int8.onnx --data photos/ --preset imagenet \\\n  --layers --html report.html",
        "quantkit compare models/ int8/ --min-agreement 98 -- python app.py talk.wav",
    ],
    [
        options.model_argument("float_model", metavar="FLOAT"),
        options.model_argument("quantized_model", metavar="QUANTIZED"),
        program_argument(),
        *options.flags(CompareOptions),
        options.markdown(),
    ],
    _render,
)
