"""The kinds of value that an option takes: how each is read from text, and checked however it was given.

`parse` and `check` raise ValueError or TypeError for a value that is not of the kind.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, get_args


@dataclass(frozen=True)
class Kind:
    # Its form in --help, and in words that end "must be ...".
    form: str
    wanted: str
    check: Callable[[Any], Any]
    parse: Callable[[str], Any] = str
    choices: tuple[str, ...] = ()
    # What joins a config file's list into the flag's text.
    joiner: str | None = None
    is_repeatable: bool = False
    # Whether it starts with a path, which in a config file is relative to that file.
    is_path: bool = False


def _require(condition: object, value: Any) -> Any:
    if not condition:
        raise ValueError
    return value


def _items(value: Any) -> list[Any]:
    single = isinstance(value, str | bytes | PathLike) or not isinstance(value, Iterable)
    return [value] if single else list(value)


def _flag(value: Any) -> bool:
    return bool(_require(not isinstance(value, str) and value in (0, 1), value))


def _fraction(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    return float(numerator) / float(_require(float(denominator or 1), denominator or 1))


def number(form: str, low: float = -math.inf, high: float = math.inf, whole: bool = False) -> Kind:
    def check(value: Any) -> float:
        figure = float(_require(not isinstance(value, str | bytes | bool) and abs(value) < 1e300, value))
        _require(math.isfinite(figure) and low <= figure <= high and (figure.is_integer() or not whole), value)
        return int(value) if whole else figure

    bounds = f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}" if low > -math.inf else ""
    return Kind(form, f"a number{bounds}{', with no fraction' * whole}", check, int if whole else float)


def choice(names: Any, form: str = "NAME") -> Kind:
    choices = get_args(names)
    return Kind(form, f"one of {', '.join(choices)}", lambda value: _require(value in choices, value), choices=choices)


def text(form: str) -> Kind:
    return Kind(form, "text that is not empty", lambda value: _require(isinstance(value, str) and value, value))


def path(form: str = "PATH") -> Kind:
    """Files are checked where they are read, so that a missing one is bad input (exit 1), not wrong usage."""
    return Kind(
        form, "a path", lambda value: _require(isinstance(value, str | PathLike) and value, value), is_path=True
    )


def repeated(kind: Kind) -> Kind:
    return replace(kind, check=lambda value: tuple(map(kind.check, _items(value))), is_repeatable=True)


def _listed(item: Kind, form: str, example: str, lengths: range, joiner: str = ",") -> Kind:
    def check(value: Any) -> tuple[Any, ...]:
        items = tuple(map(item.check, _items(value)))
        _require(len(items) in lengths, items)
        return items

    def parse(given: str) -> tuple[Any, ...]:
        parts = re.split("[xX,]" if joiner == "x" else joiner, given)
        return check(item.parse(part.strip()) for part in parts if part.strip())

    return Kind(form, f"of the form {form}, such as {example}", check, parse, joiner=joiner)


def _named(item: Kind, form: str, example: str, split: Callable[[str, str], tuple[str, str, str]]) -> Kind:
    def parse(given: str) -> tuple[str, Any]:
        name, _, value = split(given, "=")
        return _require(name and value, name), item.parse(value)

    def check(value: Any) -> dict[str, Any]:
        return {name: item.check(each) for name, each in dict(_require(not isinstance(value, str), value)).items()}

    wanted = f"of the form {form}, such as {example}"
    return Kind(form, wanted, check, parse, joiner=item.joiner, is_repeatable=True)


def _samples(value: Any) -> Any:
    # What else it holds is found out as it is read.
    return _require(not isinstance(value, str) or value, value)


def _stored(value: Any) -> Any:
    return value if isinstance(value, bytes) else PATH.check(value)


_ANY_LENGTH = range(1 << 16)
FLAG = Kind("", "true or false", _flag)
COUNT, NATURAL = number("N", 1, whole=True), number("N", 0, whole=True)
PATH, FILE = path(), path("FILE")
HOOK = replace(text("FILE.py:FUNCTION"), is_path=True)
SAMPLES = replace(PATH, check=_samples)
CALIBRATION = replace(PATH, check=_stored)
SIZE = _listed(COUNT, "N|HxW", "224 or 480x640", range(1, 3), "x")
NUMBERS = _listed(replace(number("X"), parse=_fraction), "X[,X,X]", "0.5 or 0.485,0.456,0.406", _ANY_LENGTH[1:])
TYPES = _listed(text("TYPE"), "TYPE,...", "Conv,MatMul", _ANY_LENGTH)
SHARD = _listed(NATURAL, "I/N", "2/4", range(2, 3), "/")
SHAPES = _named(_listed(COUNT, "SHAPE", "1x3", _ANY_LENGTH, "x"), "NAME=SHAPE", "images=1x3x640x640", str.rpartition)
SETTINGS = _named(Kind("VALUE", "text", str), "KEY=VALUE", "device_id=1", str.partition)
