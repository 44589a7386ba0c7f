"""The ledger lists the files that a command reads and those that it will write, so that none is ever both.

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

_Identity = tuple[int, int] | Path


@dataclass
class _Ledger:
    read: set[_Identity] = field(default_factory=set)
    # These outputs exist already, and will be overwritten.
    replaced: dict[_Identity, Path] = field(default_factory=dict)
    # These are the resolved paths of all outputs.
    places: set[Path] = field(default_factory=set)


_ledger: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)
_watching: ContextVar[bool] = ContextVar("watching", default=False)


@contextmanager
def keeping_ledger() -> Iterator[None]:
    """Track the block's inputs and outputs. A block inside another shares that one's ledger."""
    token = _ledger.set(_ledger.get() or _Ledger())
    try:
        yield
    finally:
        _ledger.reset(token)


def _identity(path: Path) -> _Identity | None:
    """Return a file's device and inode, or None if it cannot be found."""
    try:
        facts = path.stat()
    except (OSError, ValueError):
        return None
    # Some network and cloud drives of Windows give every file the inode 0.
    return (facts.st_dev, facts.st_ino) if facts.st_ino else path.resolve()


def _refusal(output: Path) -> UsageError:
    return UsageError(f"{output}: is an input of this command and is never overwritten. Choose another name.")


def note_input(path: Path) -> None:
    """Record that the command reads this file, and refuse it if it is also an output."""
    ledger = _ledger.get()
    if ledger is None:
        return
    identity = _identity(path)
    if identity is None:
        return
    if identity in ledger.replaced:
        raise _refusal(ledger.replaced[identity])
    ledger.read.add(identity)


def is_input(path: Path) -> bool:
    ledger = _ledger.get()
    return ledger is not None and _identity(path) in ledger.read


def note_output(path: Path) -> None:
    """Record that the command will write this file, and refuse it if it is an input or another output."""
    ledger = _ledger.get()
    if ledger is None:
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
    """Count as an input every file that the user's own code opens from Python inside the block."""
    _install_hook()
    token = _watching.set(True)
    try:
        yield
    finally:
        _watching.reset(token)


@cache
def _install_hook() -> None:
    """Add the audit hook that notes opened files. Python cannot remove such a hook, so it is added only once."""

    def hear(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and _watching.get() and isinstance(details[0], str | PathLike):
            note_input(Path(os.fsdecode(details[0])))

    sys.addaudithook(hear)
