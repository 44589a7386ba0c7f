"""Click's parameters, made from the options' declarations."""

from typing import Any

import click

from quantkit.options.declaration import Option, declared, flag_of
from quantkit.options.kinds import FILE, FLAG, Kind

_PATH = click.Path(readable=False)


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, kind: Kind) -> None:
        self.name, self._kind = kind.form, kind

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._kind.parse(str(value))
        except ValueError:
            self.fail(f"it must be {self._kind.wanted}, not {value!r}.", param, ctx)


class Flag(click.Option):
    def __init__(self, key: str, option: Option, short: str | None = None, required: bool = False) -> None:
        kind, self.option = option.kind, option
        name = flag_of(key) + (f"/{flag_of(option.opposite)}" if option.opposite else "")
        settings: dict[str, Any] = {} if kind.is_repeatable or required else {"default": None}
        if kind is FLAG:
            settings["is_flag"] = True
        else:
            parser = click.Choice(kind.choices) if kind.choices else _PATH if kind.is_path else _Parsed(kind)
            settings |= {"type": parser, "metavar": kind.form, "multiple": kind.is_repeatable, "required": required}
        choices = f" One of: {', '.join(kind.choices)}." if kind.choices else ""
        super().__init__([short, name] if short else [name], help=option.help + choices, **settings)


def flags(group: type) -> list[click.Parameter]:
    return [Flag(key, option) for key, option in declared(group).items()]


def model_argument(name: str = "model", **settings: Any) -> click.Argument:
    return click.Argument([name], type=_PATH, **settings)


def output(what: str, required: bool = True) -> Flag:
    return Flag("output", Option("Options", FILE, f"Where to write {what}."), "-o", required)


def markdown() -> Flag:
    return Flag("markdown", Option("Options", FLAG, "Print Markdown, for a CI summary."))


def common() -> list[click.Parameter]:
    lines = {
        "json": (FLAG, "Print one JSON object."),
        "quiet": (FLAG, "Print no progress, notes or summary of a written file; warnings and errors remain."),
        "verbose": (FLAG, "Print more, and tracebacks."),
        "config": (FILE, "Read options from a TOML or JSON file. Flags win."),
    }
    return [Flag(key, Option("Output", *line)) for key, line in lines.items()]
