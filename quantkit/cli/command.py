"""What every command does around its API function: the config file, output, errors and exit codes."""

import contextlib
import json
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click

import quantkit
from quantkit.cli import options
from quantkit.cli.config import SOURCES, read_config
from quantkit.cli.layout import Block, as_markdown, as_text
from quantkit.cli.streams import fail, interrupted, put, say, stdout_to_stderr, tell
from quantkit.cli.terminal import Terminal
from quantkit.core.errors import GateError, QuantkitError, UsageError, one_line
from quantkit.core.events import listening
from quantkit.files.ledger import keeping_ledger, note_input

# Turns the command's typed result into blocks; the flag is --verbose.
Renderer = Callable[[Any, bool], Sequence[Block]]


class Command(click.Command):
    def __init__(
        self,
        name: str,
        summary: str,
        details: str,
        examples: Sequence[str],
        params: Iterable[click.Parameter],
        render: Renderer,
    ) -> None:
        super().__init__(name, params=[*params, *options.common()], help=f"{summary}\n\n{details}", short_help=summary)
        self.examples, self._render = examples, render

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, records in self.option_groups(ctx).items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=26)
        with formatter.section("Examples"):
            formatter.write("".join(f"  {line}\n" for example in self.examples for line in example.split("\n")))

    def option_groups(self, ctx: click.Context) -> dict[str, list[tuple[str, str]]]:
        groups: dict[str, list[tuple[str, str]]] = {heading: [] for heading in ("Options", "Data")}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (record := parameter.get_help_record(ctx)):
                heading = parameter.option.heading if isinstance(parameter, options.Flag) else "Output"
                groups.setdefault(heading, []).append(record)
        groups["Output"] = groups.pop("Output")
        return {heading: records for heading, records in groups.items() if records}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[0]
        config, only_asks = given.get("config"), ctx.resilient_parsing or given.get("help") is True
        if isinstance(config, str) and not only_asks:
            assert ctx.parent is not None and isinstance(ctx.parent.command, click.Group) and self.name
            try:
                defaults = read_config(Path(config), ctx.parent.command.commands, self.name)
            except QuantkitError as error:
                ctx.exit(self._fail(error, given.get("json") is True, verbose=False))
            rivals = SOURCES if self.name == "quantize-static" else SOURCES[:3]
            if any(isinstance(given.get(key), str | list) for key in rivals):
                defaults = {key: value for key, value in defaults.items() if key not in rivals}
            ctx.default_map = defaults
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        values = {
            key: value for key, value in ctx.params.items() if value is not None and value != () and key != "config"
        }
        as_json, quiet, verbose, markdown = (
            bool(values.pop(key, False)) for key in ("json", "quiet", "verbose", "markdown")
        )
        terminal = Terminal(quiet, verbose)
        try:
            if as_json and markdown:
                raise UsageError("--json and --markdown both choose the output's form. Pass one of them.")
            if "output" in ctx.params and not values.get("output") and not values.get("dry_run"):
                raise UsageError("No output was named. Pass -o FILE, or --dry-run to see the plan.")
            with (
                contextlib.closing(terminal),
                listening(terminal),
                stdout_to_stderr(),
                keeping_ledger(),
            ):
                if config := ctx.params.get("config"):
                    note_input(Path(config))
                ending = getattr(quantkit, str(self.name).replace("-", "_"))(**values)
        except GateError as error:
            ending = error
        except Exception as error:
            if interrupted.is_set():
                raise KeyboardInterrupt from error
            ctx.exit(self._fail(error, as_json, verbose))
        is_delivered = True
        if as_json:
            is_delivered = put(json.dumps(ending.report, indent=2, allow_nan=False))
        elif not (quiet and "output" in values and not values.get("dry_run") and not isinstance(ending, GateError)):
            from quantkit.api.command import outcome_of

            is_delivered = put((as_markdown if markdown else as_text)(self._render(outcome_of(ending), verbose)))
        if isinstance(ending, GateError):
            say("gate missed", str(ending))
            ctx.exit(ending.exit_code)
        if not is_delivered:
            ctx.exit(1)

    def _fail(self, error: Exception, as_json: bool, verbose: bool) -> int:
        if verbose:
            tell(traceback.format_exc().rstrip())
        message = str(error)
        if isinstance(error, MemoryError):
            message = "Out of memory. Try a smaller --input-shape or --size, or a machine with more."
        elif isinstance(error, OSError):
            cause = f"{error.filename or 'A file'}: {error.strerror or error}"
            message = f"{cause}. Check the path, and the free space there and in TMPDIR."
        elif not isinstance(error, QuantkitError):
            message = (
                f"A bug in quantkit: {type(error).__name__}: {one_line(error)}. "
                "Please report it with the traceback that --verbose prints."
            )
        return fail(message, getattr(error, "exit_code", 1), as_json, self.name)
