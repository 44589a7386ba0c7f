"""The `quantkit` program."""

import atexit
import gc
import io
import os
import signal
import sys
from types import FrameType
from typing import NoReturn

import click

from quantkit.cli import bench, calibrate, compare, export_table, inspection, preprocess, quantize
from quantkit.cli.layout import WIDTH
from quantkit.cli.terminal import say
from quantkit.core.version import VERSION

_INTERRUPTED = 130


class _Program(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


program = _Program(
    "quantkit",
    commands=[
        quantize.static,
        quantize.dynamic,
        compare.command,
        bench.command,
        inspection.command,
        calibrate.command,
        export_table.command,
        preprocess.command,
    ],
    help="Quantize ONNX models to int8: accurate, fast, and checked before they are written.",
    epilog="\b\nExample:\n  quantkit quantize-static model.onnx -o int8.onnx \\\n"
    "    --data photos/ --preset imagenet\n\n"
    "\b\nExit codes: 0 done, 1 bad input, 2 wrong usage, 3 a gate was missed,\n130 interrupted.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": WIDTH},
)
click.version_option(VERSION, message="quantkit %(version)s")(program)


def _interrupt(number: int, frame: FrameType | None) -> NoReturn:
    raise KeyboardInterrupt


def main() -> NoReturn:
    for switch in ("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"):
        os.environ[switch] = "1"
    atexit.register(gc.freeze)  # collecting the libraries' objects at exit would take a quarter of a second
    # A termination unwinds as Ctrl-C does, so that temporary files are removed.
    signal.signal(signal.SIGTERM, _interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(program.main(prog_name="quantkit", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "quantkit"
        say("error", f"{' '.join(error.format_message().split())} See `{command} --help`.")
        sys.exit(error.exit_code)
    except (click.Abort, KeyboardInterrupt):
        say("error", "Interrupted.")
        sys.exit(_INTERRUPTED)
