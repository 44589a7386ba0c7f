"""The files that a command reads and those that it will write, so that none is ever both.

A file goes by its device and inode, which sees through links and other spellings of its path.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from quantkit.core.errors import UsageError

_Identity = tuple[int, int]


@dataclass
class _Ledger:
    read: set[_Identity] = field(default_factory=set)
    # The outputs that exist already, and the places of all.
    replaced: dict[_Identity, Path] = field(default_factory=dict)
    places: set[Path] = field(default_factory=set)


_ledger: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)
_watching: ContextVar[bool] = ContextVar("watching", default=False)


@contextmanager
def keeping_ledger() -> Iterator[None]:
    """Inside another, this goes on with that one's ledger."""
    token = _ledger.set(_ledger.get() or _Ledger())
    try:
        yield
    finally:
        _ledger.reset(token)


def _identity(path: Path) -> _Identity | None:
    try:
        facts = path.stat()
    except (OSError, ValueError):
        return None
    return facts.st_dev, facts.st_ino


def _refusal(output: Path) -> UsageError:
    return UsageError(f"{output}: is an input of this command and is never overwritten. Choose another name.")


def note_input(path: Path) -> None:
    if (ledger := _ledger.get()) and (identity := _identity(path)):
        if identity in ledger.replaced:
            raise _refusal(ledger.replaced[identity])
        ledger.read.add(identity)


def is_input(path: Path) -> bool:
    return (ledger := _ledger.get()) is not None and _identity(path) in ledger.read


def note_output(path: Path) -> None:
    if not (ledger := _ledger.get()):
        return
    if is_input(path):
        raise _refusal(path)
    if path.resolve() in ledger.places:
        raise UsageError(f"{path}: is named for two outputs. Give each its own name.")
    ledger.places.add(path.resolve())
    if identity := _identity(path):
        ledger.replaced[identity] = path


@contextmanager
def watching_user_code() -> Iterator[None]:
    """What the user's own code opens from Python is an input too."""
    _install_hook()
    token = _watching.set(True)
    try:
        yield
    finally:
        _watching.reset(token)


@cache
def _install_hook() -> None:
    def hear(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and _watching.get() and isinstance(details[0], str | PathLike):
            note_input(Path(os.fsdecode(details[0])))

    sys.addaudithook(hear)
