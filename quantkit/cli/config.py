"""This module reads options from a TOML or JSON file: shared ones at the top, and a command's own under its name."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from quantkit.cli.options import Flag
from quantkit.core.errors import QuantkitError, UsageError, suggestion
from quantkit.files.text import read_json, read_text
from quantkit.options import kinds
from quantkit.options.kinds import FLAG, HUB_PREFIX, PATH

# Each of these gives the samples, so one that is named with a higher priority displaces the others.
_SAMPLE_SOURCES = ("data", "random", "reader")
_ALL_SOURCES = (*_SAMPLE_SOURCES, "calibration")


def rival_sources(command: str) -> tuple[str, ...]:
    """Return the options that displace each other. Only two commands take a calibration in place of samples."""
    return _ALL_SOURCES if command in ("quantize", "quantize-static") else _SAMPLE_SOURCES


def read_config(path: Path, commands: Mapping[str, click.Command], name: str) -> tuple[dict[str, Any], set[str]]:
    """Check the whole file, and return the named command's values as the command line would give them.

    With them come the keys whose values are shared by all commands.
    """
    settings = _parse(path)
    parameters = {command_name: _parameters_of(command) for command_name, command in commands.items()}
    shared: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key, value in settings.items():
        section = key.replace("_", "-")
        if section in commands and isinstance(value, dict):
            entries = [_checked_entry(path, option, given, section, parameters) for option, given in value.items()]
            if section == name:
                own.update(entries)
        else:
            option, given = _checked_entry(path, key, value, None, parameters)
            shared[option] = given
    if own.keys() & rival_sources(name):
        shared = {key: value for key, value in shared.items() if key not in _ALL_SOURCES}
    if name == "bench":
        # For bench it means a table for TensorRT, which must be asked for.
        shared.pop("calibration", None)
    accepted = parameters[name]
    values = {key: _as_given(path, accepted[key], value) for key, value in (shared | own).items() if key in accepted}
    return values, values.keys() - own.keys()


def _parameters_of(command: click.Command) -> dict[str, click.Parameter]:
    """Return the parameters that a config file may set, by name."""
    return {parameter.name: parameter for parameter in command.params if parameter.name and parameter.name != "config"}


def _parse(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith("{"):
        settings = read_json(path)
    else:
        try:
            settings = tomllib.loads(text)
        except tomllib.TOMLDecodeError as error:
            raise QuantkitError(f"{path}: is not valid TOML: {error}.") from error
    if not isinstance(settings, dict):
        raise UsageError(f"{path}: must hold an object of option names and their values.")
    return settings


def _checked_entry(
    path: Path, key: str, value: Any, section: str | None, parameters: Mapping[str, Mapping[str, click.Parameter]]
) -> tuple[str, Any]:
    """Return an entry's parameter name and value. Refuse a key that its section, or every command, lacks."""
    name = key.replace("-", "_")
    if name == "per_tensor" and isinstance(value, bool):
        name = "per_channel"
        value = not value
    owners = [command for command, known in parameters.items() if name in known]
    if owners and section in (None, *owners):
        return name, value
    valid: list[str] = []
    for command, known in parameters.items():
        if section in (None, command):
            valid += [option.replace("_", "-") for option in known]
    place = f" under [{section}]" if section else ""
    belongs = f" It belongs under [{'] or ['.join(owners)}]." if owners else ""
    nearest = suggestion(key, valid if section else [*valid, *parameters])
    raise UsageError(f"{path}: {key!r} is not an option{place}.{belongs} {nearest}")


def _as_given(path: Path, parameter: click.Parameter, value: Any) -> Any:
    """Turn a config value into the text that its flag takes. Paths are taken as relative to the config file."""
    kind = parameter.option.kind if isinstance(parameter, Flag) else PATH
    if parameter.type is click.UNPROCESSED:  # The words of a program's command line are no paths.
        kind = kinds.text("WORD")
    joiner = kind.joiner
    key = str(parameter.name).replace("_", "-")

    def text(item: Any) -> str:
        if isinstance(item, list) and joiner:
            return joiner.join(map(text, item))
        if item is None or isinstance(item, list | dict):
            raise UsageError(f"{path}: {key!r} cannot be {item!r}. Give it the value that its flag takes.")
        if not kind.is_path or str(item).startswith(HUB_PREFIX):
            return str(item)
        # Unlike pathlib's, this leaves a user that does not exist as it is.
        return str(path.parent / os.path.expanduser(str(item)))  # noqa: PTH111

    if kind is FLAG:
        if not isinstance(value, bool):
            raise UsageError(f"{path}: {key!r} must be true or false, not {value!r}.")
        return value
    if not parameter.multiple and parameter.nargs == 1:
        return text(value)
    if isinstance(value, dict):
        return [f"{name}={text(item)}" for name, item in value.items()]
    return [text(item) for item in (value if isinstance(value, list) else [value])]
