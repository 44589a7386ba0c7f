"""This module gathers the commands into one program."""

import sys

import click

from quantkit.cli import bench, calibrate, compare, export_table, inspection, preprocess, quantize, record
from quantkit.cli.layout import WIDTH
from quantkit.cli.streams import fail, interrupted
from quantkit.core.version import VERSION


class _Program(click.Group):
    """This group lists its commands in the order in which they are given, not alphabetically."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt as error:
            raise click.Abort from error  # Click would print a blank line first.


program = _Program(
    "quantkit",
    commands=[
        quantize.auto,
        quantize.static,
        quantize.dynamic,
        record.command,
        compare.command,
        bench.command,
        inspection.command,
        calibrate.command,
        export_table.command,
        preprocess.command,
    ],
    help="Quantize ONNX models to int8: accurate, fast, and checked before they are written.",
    epilog="\b\nExample:\n  quantkit quantize model.onnx -o int8.onnx --data photos/ --preset imagenet\n\n"
    "\b\nExit codes: 0 done, 1 bad input, 2 wrong usage, 3 a gate was missed,\n130 interrupted.",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": WIDTH},
)
click.version_option(VERSION, message="quantkit %(version)s")(program)


def run() -> int:
    """Run the command line, and return the exit code."""
    try:
        return int(program.main(prog_name="quantkit", standalone_mode=False, windows_expand_args=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "quantkit"
        message = f"{' '.join(error.format_message().split())} See `{command} --help`."
        return fail(message, error.exit_code, "--json" in sys.argv)
    except click.Abort as error:
        interrupted.set()
        raise KeyboardInterrupt from error
    except OSError as error:
        return fail(f"The help cannot be printed: {error.strerror}. Check where the output leads.", 1, False)
