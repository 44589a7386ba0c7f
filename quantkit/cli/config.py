"""Options from a TOML or JSON file: shared ones at the top, a command's own under its name."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from quantkit.cli.options import Flag
from quantkit.core.errors import QuantkitError, UsageError, suggestion
from quantkit.files.text import read_json, read_text
from quantkit.options.kinds import FLAG, PATH

# Each gives the samples or ranges, so a later one takes the place of an earlier one.
SOURCES = ("data", "random", "reader", "calibration")


def read_config(path: Path, commands: Mapping[str, click.Command], name: str) -> dict[str, Any]:
    """The named command's values by parameter, as the command line would give them."""
    settings = _parse(path)
    parameters = {
        key: {each.name: each for each in command.params if each.name and each.name != "config"}
        for key, command in commands.items()
    }
    layers: list[dict[str, Any]] = [{}, {}]
    for key, value in settings.items():
        section = key.replace("_", "-")
        if section in commands and isinstance(value, dict):
            entries = [_entry(path, inner, each, section, parameters) for inner, each in value.items()]
            layers[1] |= entries if section == name else []
        else:
            layers[0] |= [_entry(path, key, value, None, parameters)]
    shared, own = layers
    if (name == "quantize-static" and own.keys() & SOURCES) or own.keys() & SOURCES[:3]:
        shared = {key: value for key, value in shared.items() if key not in SOURCES}
    if name == "bench":
        shared.pop("calibration", None)  # there it means a table for TensorRT, which must be asked for
    return {
        key: _as_given(path, parameters[name][key], value)
        for key, value in (shared | own).items()
        if key in parameters[name]
    }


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


def _entry(
    path: Path, key: str, value: Any, section: str | None, parameters: Mapping[str, Mapping[str, click.Parameter]]
) -> tuple[str, Any]:
    name = key.replace("-", "_")
    if name == "per_tensor" and isinstance(value, bool):
        name, value = "per_channel", not value
    homes = [command for command, known in parameters.items() if name in known]
    if homes and section in (None, *homes):
        return name, value
    valid = [
        each.replace("_", "-") for command, known in parameters.items() if section in (None, command) for each in known
    ]
    place = f" under [{section}]" if section else ""
    belongs = f" It belongs under [{'] or ['.join(homes)}]." if homes else ""
    nearest = suggestion(key, valid if section else [*valid, *parameters])
    raise UsageError(f"{path}: {key!r} is not an option{place}.{belongs} {nearest}")


def _as_given(path: Path, parameter: click.Parameter, value: Any) -> Any:
    kind = parameter.option.kind if isinstance(parameter, Flag) else PATH
    joiner, key = kind.joiner, str(parameter.name).replace("_", "-")

    def text(each: Any) -> str:
        if isinstance(each, list) and joiner:
            return joiner.join(map(text, each))
        if each is None or isinstance(each, list | dict):
            raise UsageError(f"{path}: {key!r} cannot be {each!r}. Give it the value that its flag takes.")
        # Unlike pathlib's, this leaves a user that does not exist as it is.
        return str(path.parent / os.path.expanduser(str(each))) if kind.is_path else str(each)  # noqa: PTH111

    if kind is FLAG:
        if not isinstance(value, bool):
            raise UsageError(f"{path}: {key!r} must be true or false, not {value!r}.")
        return value
    if not parameter.multiple and parameter.nargs == 1:
        return text(value)
    if isinstance(value, dict):
        return [f"{name}={text(each)}" for name, each in value.items()]
    return [text(each) for each in (value if isinstance(value, list) else [value])]
