"""Every command wraps its API function in the same way, with a config file, output, errors and exit codes."""

import json
import traceback
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import quantkit
from quantkit.cli import options
from quantkit.cli.config import read_config, rival_sources
from quantkit.cli.layout import Block, as_markdown, as_text
from quantkit.cli.streams import fail, interrupted, put, say, stdout_to_stderr, tell
from quantkit.cli.terminal import Terminal
from quantkit.core.errors import GateError, QuantkitError, UsageError, one_line
from quantkit.core.events import listening
from quantkit.files.ledger import keeping_ledger, note_input
from quantkit.options.declaration import sharing

# A renderer turns a command's typed result into blocks. Its second argument is --verbose.
Renderer = Callable[[Any, bool], Sequence[Block]]
# Under this name, click's context keeps the keys that stand at the top of the config file.
_SHARED_KEYS = "quantkit.shared_keys"


class Command(click.Command):
    """A command calls the API function of the same name, and prints the result with `render`."""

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
        self.examples = examples
        self._render = render

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, records in self.option_groups(ctx).items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=26)
        with formatter.section("Examples"):
            for example in self.examples:
                for line in example.split("\n"):
                    formatter.write(f"  {line}\n")

    def option_groups(self, ctx: click.Context) -> dict[str, list[tuple[str, str]]]:
        """Return each flag and its help under its heading. "Options" and "Data" come first, and "Output" last."""
        groups: dict[str, list[tuple[str, str]]] = {"Options": [], "Data": []}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx) if isinstance(parameter, click.Option) else None
            if record:
                heading = parameter.option.heading if isinstance(parameter, options.Flag) else "Output"
                groups.setdefault(heading, []).append(record)
        groups["Output"] = groups.pop("Output")
        return {heading: records for heading, records in groups.items() if records}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse the arguments, with the values of any --config file as their defaults."""
        given = self.make_parser(ctx).parse_args(list(args))[0]
        config = given.get("config")
        only_wants_help = ctx.resilient_parsing or given.get("help") is True
        if isinstance(config, str) and not only_wants_help:
            assert ctx.parent is not None and isinstance(ctx.parent.command, click.Group) and self.name
            try:
                defaults, ctx.meta[_SHARED_KEYS] = read_config(Path(config), ctx.parent.command.commands, self.name)
            except QuantkitError as error:
                ctx.exit(self._fail(error, given.get("json") is True, verbose=False))
            # Samples that are named on the command line displace those of the file.
            rivals = rival_sources(self.name)
            if any(isinstance(given.get(key), str | list) for key in rivals):
                defaults = {key: value for key, value in defaults.items() if key not in rivals}
            ctx.default_map = defaults
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> None:
        """Call the API function, print its result, and exit with the code that the outcome calls for."""
        values = {
            key: value for key, value in ctx.params.items() if value is not None and value != () and key != "config"
        }
        as_json = bool(values.pop("json", False))
        quiet = bool(values.pop("quiet", False))
        verbose = bool(values.pop("verbose", False))
        markdown = bool(values.pop("markdown", False))
        terminal = Terminal(quiet, verbose)
        shared_keys = ctx.meta.get(_SHARED_KEYS, ())
        not_asked_for = [key for key in shared_keys if ctx.get_parameter_source(key) is ParameterSource.DEFAULT_MAP]
        try:
            if as_json and markdown:
                raise UsageError("--json and --markdown both choose the output's form. Pass one of them.")
            if "output" in ctx.params and not values.get("output") and not values.get("dry_run"):
                raise UsageError("No output was named. Pass -o FILE, or --dry-run to see the plan.")
            with (
                terminal.watching(),
                sharing(not_asked_for),
                listening(terminal),
                stdout_to_stderr(),
                keeping_ledger(),
            ):
                if config := ctx.params.get("config"):
                    note_input(Path(config))
                api_function = getattr(quantkit, str(self.name).replace("-", "_"))
                ending = api_function(**values)
        except GateError as error:
            ending = error
        except Exception as error:
            if interrupted.is_set():
                raise KeyboardInterrupt from error
            ctx.exit(self._fail(error, as_json, verbose))
        wrote_file = "output" in values and not values.get("dry_run") and not isinstance(ending, GateError)
        is_delivered = True
        if as_json:
            is_delivered = put(json.dumps(ending.report, indent=2, allow_nan=False))
        elif not (quiet and wrote_file):
            from quantkit.api.command import outcome_of

            blocks = self._render(outcome_of(ending), verbose)
            is_delivered = put(as_markdown(blocks) if markdown else as_text(blocks))
        if isinstance(ending, GateError):
            say("gate missed", str(ending))
            ctx.exit(ending.exit_code)
        if not is_delivered:
            ctx.exit(1)

    def _fail(self, error: Exception, as_json: bool, verbose: bool) -> int:
        """Report an exception as one line that names the cause and the fix, and return the exit code."""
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
