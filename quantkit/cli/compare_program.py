"""This module reads the command that follows `compare`'s two models, and lays out what its runs showed."""

import math
import shlex
from pathlib import PurePath

import click

from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts, Table
from quantkit.cli.summary import FactRows, gate_rows
from quantkit.report.figures import counted
from quantkit.report.parts import speedup_text
from quantkit.report.programs import ComparedProgram, Likeness, ModelTime
from quantkit.report.verdict import Sides

_LINES_SHOWN = 4


class CommandWithProgram(Command):
    """This command takes a program only after `--`, so that a stray word is never run as one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words_after_dashes = len(args) - args.index("--") - 1 if "--" in args else None
        rest = super().parse_args(ctx, args)
        if ctx.resilient_parsing:
            return rest
        if words_after_dashes == 0:
            ctx.fail("No command follows `--`. Give one, as in `-- python app.py`.")
        program = ctx.params["command"]
        is_typed = ctx.get_parameter_source("command") is click.core.ParameterSource.COMMANDLINE
        if is_typed and len(program) > (words_after_dashes or 0):
            ctx.fail(f"Got an unexpected extra argument ({program[0]}). A program to run goes after `--`.")
        return rest


def program_argument() -> click.Argument:
    return click.Argument(["command"], nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND...]")


def program_blocks(result: ComparedProgram, verbose: bool) -> list[Block]:
    """Give the verdict, then the time of each model, and then the lines that differ."""
    runs = len(result.run_seconds.float) + len(result.run_seconds.quantized)
    seconds = f"{_seconds_text(result.seconds.float)} -> {_seconds_text(result.seconds.quantized)}"
    rows = [
        *gate_rows(result.gates),
        ("Float", result.model),
        ("Quantized", result.quantized_model),
        ("Program", shlex.join(result.program)),
        ("Output", _output_text(result)),
        *_cosine_rows(result),
        ("Time", f"{seconds} ({result.speedup:.2f}x), each side's best wall time in {runs} runs"),
    ]
    blocks: list[Block] = [Facts(rows), _time_table(result, verbose)]
    if result.repeatable:
        return blocks + _diff_blocks(result.output, Sides("float", "quantized"), verbose)
    return blocks + _diff_blocks(result.float_output, Sides("float", "float too"), verbose)


def _output_text(result: ComparedProgram) -> str:
    output = result.output
    if not result.repeatable:
        return (
            f"The program does not agree with itself, so no model is blamed. Between two float runs, "
            f"{_agreement_text(result.float_output)}. With the quantized models, {_agreement_text(output)}."
        )
    if output.identical and output.agreement_percent is not None:
        return f"identical, in {counted(output.words, 'word')}" if output.words else "identical"
    if output.agreement_percent == 100:
        return f"{_agreement_text(output)}; only punctuation or decimals differ, and those slightly"
    return _agreement_text(output)


def _cosine_rows(result: ComparedProgram) -> FactRows:
    cosines = result.output.cosines
    if not (cosines and result.repeatable):
        return []
    return [
        ("Cosine", f"{cosines.mean:.4f} over {counted(cosines.vectors, 'vector')}, and {cosines.least:.4f} at worst")
    ]


def _agreement_text(likeness: Likeness) -> str:
    if likeness.agreement_percent is None:
        return "there are no words to compare"
    # Rounding up would turn one changed word among many into 100%.
    percent = math.floor(round(10 * likeness.agreement_percent, 6)) / 10
    return f"{percent:.1f}% of {counted(likeness.words, 'word')} agree"


def _seconds_text(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    decimals = 0 if seconds >= 0.1 else 1
    return f"{1000 * seconds:.{decimals}f} ms"


def _time_table(result: ComparedProgram, verbose: bool) -> Table:
    """Tabulate each model's calls, the loading of all the models, and the whole program."""
    # A library may open many helper models that it has no use for.
    shown = [model for model in result.models if verbose or model.swapped or model.calls != Sides(0, 0)]
    rows = [_model_cells(model, verbose) for model in shown]
    loading = Sides(
        sum(model.load_seconds.float for model in result.models),
        sum(model.load_seconds.quantized for model in result.models),
    )
    for label, seconds in (("Loading the models", loading), ("The whole program", result.seconds)):
        speedup = f"{seconds.float / seconds.quantized:.2f}x" if seconds.quantized else "-"
        rows.append((label, "", _seconds_text(seconds.float), _seconds_text(seconds.quantized), speedup))
    return Table(("Model", "Calls", "Float", "Quantized", "Speed-up"), rows, "lrrrr")


def _model_cells(model: ModelTime, verbose: bool) -> tuple[str, ...]:
    # A model outside FLOAT is named by its whole path.
    path = PurePath(model.name)
    name = path.name if path.is_absolute() and not verbose else model.name
    calls = f"{model.calls.float:,}"
    if model.calls.quantized != model.calls.float:
        calls += f" -> {model.calls.quantized:,}"
    speedup = speedup_text(model.speedup) if model.swapped else "not swapped"
    times = map(_seconds_text, (model.seconds.float, model.seconds.quantized))
    return (name, calls, *times, speedup)


def _diff_blocks(likeness: Likeness, labels: Sides[str], verbose: bool) -> list[Block]:
    shown = likeness.diff if verbose else likeness.diff[:_LINES_SHOWN]
    if not shown:
        return []
    rows = []
    for change in shown:
        rows.append((str(change.line), labels.float, _line_text(change.float)))
        rows.append(("", labels.quantized, _line_text(change.other)))
    blocks: list[Block] = [Table(("Line", "Run", "Output"), rows, "rll")]
    if likeness.changed_lines > len(shown):
        blocks.append(f"These are {len(shown)} of {likeness.changed_lines:,} lines that differ.")
    return blocks


def _line_text(line: str | None) -> str:
    return "(no such line)" if line is None else line
