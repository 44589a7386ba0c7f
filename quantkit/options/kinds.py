"""Each option takes a kind of value, which says how it is parsed from text, and checked however it was given.

`parse` and `check` raise ValueError or TypeError for a value that is not of the kind.
"""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, get_args

# A model whose name starts with this is on the Hugging Face Hub.
HUB_PREFIX = "hf://"


@dataclass(frozen=True)
class Kind:
    # `form` is shown in --help, and `wanted` completes the sentence "It must be ...".
    form: str
    wanted: str
    check: Callable[[Any], Any]
    parse: Callable[[str], Any] = str
    choices: tuple[str, ...] = ()
    # This joins a config file's list into the flag's text.
    joiner: str | None = None
    is_repeatable: bool = False
    # Whether it starts with a path, which in a config file is relative to that file.
    is_path: bool = False


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _accepting(is_valid: Callable[[Any], object]) -> Callable[[Any], Any]:
    """Make a check that returns a valid value unchanged."""

    def check(value: Any) -> Any:
        _require(is_valid(value))
        return value

    return check


def _items(value: Any) -> list[Any]:
    """Return the items of a collection, or a list of the one value that is not a collection."""
    single = isinstance(value, str | bytes | PathLike) or not isinstance(value, Iterable)
    return [value] if single else list(value)


def _flag(value: Any) -> bool:
    _require(not isinstance(value, str) and value in (0, 1))
    return bool(value)


def _fraction(text: str) -> float:
    """Parse a number, or a fraction such as 1/255."""
    numerator, _, denominator = text.partition("/")
    divisor = float(denominator or 1)
    _require(divisor != 0)
    return float(numerator) / divisor


def number(form: str, low: float = -math.inf, high: float = math.inf, whole: bool = False) -> Kind:
    """Make the kind of a finite number between two bounds, both included."""

    def check(value: Any) -> float:
        # The bound keeps a huge integer from overflowing a float.
        _require(not isinstance(value, str | bytes | bool) and abs(value) < 1e300)
        figure = float(value)
        _require(math.isfinite(figure) and low <= figure <= high)
        if not whole:
            return figure
        _require(figure.is_integer())
        return int(value)

    wanted = "a number"
    if high < math.inf:
        wanted += f" from {low:g} to {high:g}"
    elif low > -math.inf:
        wanted += f" of at least {low:g}"
    if whole:
        wanted += ", with no fraction"
    return Kind(form, wanted, check, int if whole else float)


def choice(names: Any, form: str = "NAME") -> Kind:
    """Make the kind that takes one of the strings of a Literal type."""
    choices = get_args(names)
    return Kind(form, f"one of {', '.join(choices)}", _accepting(lambda value: value in choices), choices=choices)


def text(form: str) -> Kind:
    return Kind(form, "text that is not empty", _accepting(lambda value: isinstance(value, str) and value))


def path(form: str = "PATH") -> Kind:
    """Make the kind of a path. A file is checked where it is read, so that a missing one exits with 1 and not 2."""
    return Kind(form, "a path", _accepting(lambda value: isinstance(value, str | PathLike) and value), is_path=True)


def repeated(kind: Kind) -> Kind:
    """Make a kind whose flag may be given several times. Its value is a tuple."""
    return replace(kind, check=lambda value: tuple(map(kind.check, _items(value))), is_repeatable=True)


def _listed(item: Kind, form: str, example: str, lengths: range, joiner: str = ",") -> Kind:
    """Make the kind of a list that is written as one word, such as 1x3x224x224 or Conv,MatMul."""

    def check(value: Any) -> tuple[Any, ...]:
        items = tuple(map(item.check, _items(value)))
        _require(len(items) in lengths)
        return items

    def parse(given: str) -> tuple[Any, ...]:
        parts = re.split("[xX,]" if joiner == "x" else joiner, given)
        return check(item.parse(part.strip()) for part in parts if part.strip())

    return Kind(form, f"of the form {form}, such as {example}", check, parse, joiner=joiner)


def _named(item: Kind, form: str, example: str, split: Callable[[str, str], tuple[str, str, str]]) -> Kind:
    """Make the kind of a mapping that is written as repeated NAME=VALUE flags. `split` chooses which = divides."""

    def parse(given: str) -> tuple[str, Any]:
        name, _, value = split(given, "=")
        _require(name and value)
        return name, item.parse(value)

    def check(value: Any) -> dict[str, Any]:
        _require(not isinstance(value, str))
        return {name: item.check(entry) for name, entry in dict(value).items()}

    wanted = f"of the form {form}, such as {example}"
    return Kind(form, wanted, check, parse, joiner=item.joiner, is_repeatable=True)


def _samples(value: Any) -> Any:
    """Refuse only an empty path. Whatever else is given as samples is checked as it is read."""
    _require(not isinstance(value, str) or value)
    return value


def _stored(value: Any) -> Any:
    """Accept a calibration as its bytes or as a path."""
    return value if isinstance(value, bytes) else PATH.check(value)


_ANY_LENGTH = range(1 << 16)
FLAG = Kind("", "true or false", _flag)
COUNT = number("N", 1, whole=True)
NATURAL = number("N", 0, whole=True)
PATH = path()
FILE = path("FILE")
HOOK = replace(text("FILE.py:FUNCTION"), is_path=True)
SAMPLES = replace(PATH, check=_samples)
CALIBRATION = replace(PATH, check=_stored)
SIZE = _listed(COUNT, "N|HxW", "224 or 480x640", range(1, 3), "x")
NUMBERS = _listed(replace(number("X"), parse=_fraction), "X[,X,X]", "0.5 or 0.485,0.456,0.406", _ANY_LENGTH[1:])
TYPES = _listed(text("TYPE"), "TYPE,...", "Conv,MatMul", _ANY_LENGTH)
SHARD = _listed(NATURAL, "I/N", "2/4", range(2, 3), "/")
SHAPES = _named(_listed(COUNT, "SHAPE", "1x3", _ANY_LENGTH, "x"), "NAME=SHAPE", "images=1x3x640x640", str.rpartition)
SETTINGS = _named(Kind("VALUE", "text", str), "KEY=VALUE", "device_id=1", str.partition)


_SIZE_TEXT = re.compile(r"(\d+\.?\d*|\.\d+) *(%|[kmg]i?b?|b?)")
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3}


def size_in_bytes(size: int | str, whole: int) -> int:
    """Return the bytes that a size such as 30MB or 2GiB stands for. A percentage is a share of `whole`."""
    found = _SIZE_TEXT.fullmatch(str(size).strip().lower())
    if found is None:
        raise ValueError
    amount = float(found[1])
    unit = found[2].removesuffix("b")
    if unit == "%":
        return int(whole * amount / 100)
    # A fraction with no unit was probably meant as a share.
    _require(unit or amount.is_integer())
    base = 1024 if unit.endswith("i") else 1000
    return int(amount * base ** _POWERS[unit.removesuffix("i")])


def _file_size(value: Any) -> Any:
    _require(size_in_bytes(value, whole=1_000_000) > 0)
    return value


FILE_SIZE = Kind("SIZE", "a size such as 30MB, or a share such as 25%", _file_size, _file_size)
