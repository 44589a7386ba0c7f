"""Parsers for the values of flags. Each also takes the form that a config file gives it."""

import re
from collections.abc import Callable
from typing import Any

import click


class Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, form: str, example: str, parse: Callable[[str], Any], joiner: str = ",") -> None:
        self.name, self.joiner = form, joiner
        self._example, self._parse = example, parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(str(value).strip())
        except ValueError:
            self.fail(f"{value!r} is not of the form {self.name}, such as {self._example}.", param, ctx)


def _sizes(text: str) -> tuple[int, ...]:
    sizes = tuple(map(int, re.split(r"[xX,]", text)))
    if min(sizes) < 1:
        raise ValueError
    return sizes


def _size(text: str) -> tuple[int, ...]:
    sizes = _sizes(text)
    if len(sizes) > 2:
        raise ValueError
    return sizes if len(sizes) == 2 else sizes * 2


def _number(text: str) -> float:
    numerator, _, denominator = text.partition("/")
    if denominator and not float(denominator):
        raise ValueError
    return float(numerator) / float(denominator or 1)


def _pair(name: str, value: str) -> tuple[str, str]:
    if not name or not value:
        raise ValueError
    return name, value


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, sizes = _pair(*text.rpartition("=")[::2])
    return name, _sizes(sizes)


def _shard(text: str) -> tuple[int, int]:
    index, count = map(int, text.split("/"))
    return index, count


SIZE = Parsed("N|HxW", "224 or 480x640", _size, "x")
NUMBERS = Parsed("X[,X,X]", "0.5 or 0.485,0.456,0.406", lambda text: tuple(map(_number, text.split(","))))
NAMES = Parsed("TYPE,...", "Conv,MatMul", lambda text: tuple(name.strip() for name in text.split(",") if name.strip()))
SHAPE = Parsed("NAME=SHAPE", "images=1x3x640x640", _shape, "x")
SETTING = Parsed("KEY=VALUE", "device_id=1", lambda text: _pair(*text.partition("=")[::2]))
SHARD = Parsed("I/N", "2/4", _shard, "/")
# Files are checked where they are read, so that a missing one is bad input (exit 1), not wrong usage.
PATH = click.Path(readable=False)
HOOK = Parsed("FILE.py:FUNCTION", "samples.py:load", str)
