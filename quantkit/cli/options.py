"""This module makes Click's parameters from the options' declarations."""

from typing import Any

import click

from quantkit.options.declaration import Option, declared, flag_of
from quantkit.options.kinds import FILE, FLAG, Kind

_PATH = click.Path(readable=False)


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    """This type lets Click read a flag's text with the parser of the option's kind."""

    def __init__(self, kind: Kind) -> None:
        self.name = kind.form
        self._kind = kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._kind.parse(str(value))
        except ValueError:
            self.fail(f"it must be {self._kind.wanted}, not {value!r}.", param, ctx)


class Flag(click.Option):
    """A flag is the Click form of a declared option. It has no default, so that one that is absent shows."""

    def __init__(self, key: str, option: Option, short: str | None = None, required: bool = False) -> None:
        self.option = option
        kind = option.kind
        name = flag_of(key)
        if option.opposite:
            name += f"/{flag_of(option.opposite)}"
        settings: dict[str, Any] = {} if kind.is_repeatable or required else {"default": None}
        if kind is FLAG:
            settings["is_flag"] = True
        else:
            parser = _click_type(kind)
            settings |= {"type": parser, "metavar": kind.form, "multiple": kind.is_repeatable, "required": required}
        choices = f" One of: {', '.join(kind.choices)}." if kind.choices else ""
        super().__init__([short, name] if short else [name], help=option.help + choices, **settings)


def _click_type(kind: Kind) -> "click.Choice[str] | click.Path | _Parsed":
    if kind.choices:
        return click.Choice(kind.choices)
    return _PATH if kind.is_path else _Parsed(kind)


def flags(group: type) -> list[click.Parameter]:
    """Return a flag for each option of a TypedDict in the catalog."""
    return [Flag(key, option) for key, option in declared(group).items()]


def model_argument(name: str = "model", **settings: Any) -> click.Argument:
    return click.Argument([name], type=_PATH, **settings)


def output(what: str, required: bool = True) -> Flag:
    return Flag("output", Option("Options", FILE, f"Where to write {what}."), "-o", required)


def markdown() -> Flag:
    return Flag("markdown", Option("Options", FLAG, "Print Markdown, for a CI summary."))


def common() -> list[click.Parameter]:
    """Return the flags that every command has."""
    lines = {
        "json": (FLAG, "Print one JSON object."),
        "quiet": (FLAG, "Print no progress, notes or summary of a written file; warnings and errors remain."),
        "verbose": (FLAG, "Print more, and tracebacks."),
        "config": (FILE, "Read options from a TOML or JSON file. Flags win."),
    }
    return [Flag(key, Option("Output", *line)) for key, line in lines.items()]
