"""quantkit record"""

import json
import signal
from contextlib import suppress
from dataclasses import replace

import click

from quantkit.cli import options
from quantkit.cli.command import Command
from quantkit.cli.layout import Block, Facts, as_text
from quantkit.cli.streams import put, tell
from quantkit.cli.summary import listed
from quantkit.cli.terminal import Terminal
from quantkit.core.events import Journal, listening
from quantkit.core.version import SCHEMA
from quantkit.options.catalog import RecordOptions
from quantkit.report.figures import counted, shape_text, size_text
from quantkit.report.recordings import InspectedRecording
from quantkit.report.serialise import to_json


def recording_blocks(report: InspectedRecording, verbose: bool) -> list[Block]:
    ending = "" if report.complete else ", of a program that failed or was stopped"
    rows = [
        ("Recording", f"{report.recording} ({size_text(report.bytes)}{ending}). It holds your real data."),
        ("Limit", f"{counted(report.limit, 'sample')} and {size_text(report.most_bytes_a_model)} for each model"),
    ]
    for model in report.models:
        stretches = f" in {model.samples:,} unbroken stretch{'es' * (model.samples > 1)}" * (
            model.calls > model.samples
        )
        rows.append(("Model", f"{model.name}: {counted(model.calls, 'call')}{stretches}"))
        plain = [each for each in model.inputs if each.name not in {**model.state, **model.fed_by}]
        for label, lines in (
            ("  Inputs", [f"{each.name}: {each.type} {shape_text(each.shape)}" for each in plain]),
            ("  State", [f"{name}, from {output}" for name, output in model.state.items()]),
            ("  Chained", [f"{name}, from {output}" for name, output in model.fed_by.items()]),
        ):
            rows += listed(label, lines if verbose or len(lines) <= 4 else [*lines[:3], f"and {len(lines) - 3} more"])
    return [Facts(rows + listed("Faults", list(report.faults)))]


class _Record(Command):
    """The standard output and the exit code are the program's."""

    allow_interspersed_args = False

    def invoke(self, ctx: click.Context) -> None:
        from quantkit.api.recording import record_command

        values = ctx.params
        as_json, verbose = bool(values["json"]), bool(values["verbose"])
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
            with suppress(OSError):  # SIGKILL has no handler to reset
                signal.signal(-code, signal.SIG_DFL)
            signal.raise_signal(-code)
        ctx.exit(code)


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
