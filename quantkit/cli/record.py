"""This module declares `quantkit record` and lays out what a recording holds."""

import json
import signal
from contextlib import suppress
from dataclasses import replace

import click

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts, as_text
from quantkit.cli.streams import put, tell
from quantkit.cli.summary import FactRows, listed
from quantkit.cli.terminal import Terminal
from quantkit.core.events import Journal, listening
from quantkit.core.version import SCHEMA
from quantkit.options.catalog import RecordOptions
from quantkit.report.figures import counted, shape_text, size_text
from quantkit.report.recordings import InspectedRecording, RecordedModel
from quantkit.report.serialise import to_json


def recording_blocks(report: InspectedRecording, verbose: bool) -> list[Block]:
    """Describe a recording: its size and limits, each of its models, and any faults."""
    ending = "" if report.complete else ", of a program that failed or was stopped"
    rows = [
        ("Recording", f"{report.recording} ({size_text(report.bytes)}{ending}). It holds your real data."),
        ("Limit", f"{counted(report.limit, 'sample')} and {size_text(report.most_bytes_a_model)} for each model"),
    ]
    for model in report.models:
        rows += _model_rows(model, verbose)
    return [Facts(rows + listed("Faults", list(report.faults)))]


def _model_rows(model: RecordedModel, verbose: bool) -> FactRows:
    """Count a model's calls, and list its inputs by origin: the program, its own outputs, or another model's."""
    calls = counted(model.calls, "call")
    if model.calls > model.samples:
        calls += f" in {counted(model.samples, 'unbroken sequence')}"
    rows = [("Model", f"{model.name}: {calls}")]
    from_program = [port for port in model.inputs if port.name not in model.state and port.name not in model.fed_by]
    groups = {
        "  Inputs": [f"{port.name}: {port.type} {shape_text(port.shape)}" for port in from_program],
        "  State": [f"{name}, from {output}" for name, output in model.state.items()],
        "  Chained": [f"{name}, from {output}" for name, output in model.fed_by.items()],
    }
    for label, lines in groups.items():
        if not verbose and len(lines) > 4:
            lines = [*lines[:3], f"and {len(lines) - 3} more"]
        rows += listed(label, lines)
    return rows


class _Record(Command):
    """This command leaves the standard output to the recorded program, and ends as that program did."""

    allow_interspersed_args = False

    def invoke(self, ctx: click.Context) -> None:
        from quantkit.api.recording import record_command

        values = ctx.params
        as_json = bool(values["json"])
        verbose = bool(values["verbose"])
        try:
            with listening(Terminal(bool(values["quiet"]), verbose)):
                journal = Journal()
                with listening(journal):
                    code, report = record_command(values["output"], values["command"], values["limit"])
        except Exception as error:
            ctx.exit(self._fail(error, as_json, verbose))
        if as_json:
            head = {"schema": SCHEMA, "status": "ok", "command": "record", "exit_code": code}
            messages = {"warnings": journal.messages["warning"], "notes": journal.messages["note"]}
            put(json.dumps(head | to_json(report) | messages, indent=2))
        elif report.models and not values["quiet"]:
            tell(as_text(recording_blocks(replace(report, faults=[]), verbose)))
        if code < 0:
            # A signal killed the program, so the same signal must end this process.
            with suppress(OSError):  # SIGKILL has no handler to reset.
                signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
        # A crash on Windows gives a code such as 0xC0000005, which Python can exit with only as a signed number.
        ctx.exit(code - (1 << 32) if code >= 1 << 31 else code)


command = _Record(
    "record",
    "Keep a sample of what a program feeds to its models.",
    "Runs any Python program that uses onnxruntime, unchanged and in its own environment. Pass the recording to the "
    "other commands as --data.",
    ["quantkit record -o run/ -- python app.py talk.wav", "quantkit quantize-static vad.onnx -o int8.onnx --data run/"],
    [
        click.Argument(["command"], nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND..."),
        options.output("the recording, a folder"),
        *options.flags(RecordOptions),
    ],
    recording_blocks,
)
