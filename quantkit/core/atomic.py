"""Files that appear whole or not at all, and scratch space that a killed run cannot leak for long.

A run holds a lock on each of its temporary files. One that can be locked belongs to a dead run, and is swept.
"""

import math
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from quantkit.core.errors import QuantkitError
from quantkit.core.ledger import note_output

_MARK = ".quantkit-tmp-"

if sys.platform == "win32":

    def _lock(descriptor: int, wait: bool) -> bool:
        # Windows refuses to delete an open file, which protects a live run as a lock would.
        return True
else:
    import fcntl

    def _lock(descriptor: int, wait: bool) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            return False
        return True


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Take turns with other runs in this folder, where the file system has locks."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError:
        yield
        return
    try:
        _lock(descriptor, wait=True)
        yield
    finally:
        os.close(descriptor)


def _sweep(folder: Path, younger_than: float = -math.inf) -> None:
    for path in folder.glob(f"{_MARK}*"):
        with suppress(OSError):
            if path.is_symlink() or time.time() - path.stat().st_mtime < younger_than:
                continue
            descriptor = os.open(path, os.O_RDONLY)
            abandoned = _lock(descriptor, wait=False)
            os.close(descriptor)
            if abandoned:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


class Pending:
    """A temporary file beside its destination."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{_MARK}{secrets.token_hex(8)}"
        with locked(folder):
            _sweep(folder)
            self.file: BinaryIO = self._path.open("xb")
            _lock(self.file.fileno(), wait=True)

    def flush(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self, destination: Path) -> None:
        self.flush()
        with suppress(OSError):  # there may be nothing to replace, and some file systems have no modes
            shutil.copymode(destination, self._path)
        if sys.platform == "win32":
            self.file.close()
        self._path.replace(destination)

    @property
    def is_published(self) -> bool:
        return not self._path.exists()

    def discard(self) -> None:
        with suppress(OSError):
            self.file.close()
        self._path.unlink(missing_ok=True)


@contextmanager
def drafting(destination: Path) -> Iterator[Pending]:
    """A draft that is removed unless it was published."""
    try:
        draft = Pending(destination.parent)
        try:
            yield draft
        finally:
            draft.discard()
    except OSError as error:
        raise QuantkitError(
            f"{destination}: cannot be written: {error.strerror or error}. Free some space, or choose another path."
        ) from error


@contextmanager
def drafting_folder(destination: Path) -> Iterator[Path]:
    """A folder that takes the destination's place when the block ends well."""
    with (
        drafting(destination),
        tempfile.TemporaryDirectory(prefix=_MARK, dir=destination.parent) as name,
        locked(Path(name)),
    ):
        draft, earlier = Path(name, "new"), Path(name, "earlier")
        draft.mkdir()
        yield draft
        try:
            if destination.exists():
                destination.rename(earlier)
            draft.rename(destination)
        finally:
            if earlier.exists() and not destination.exists():
                earlier.rename(destination)


def write_bytes(destination: Path, content: bytes) -> None:
    with drafting(destination) as draft:
        draft.file.write(content)
        draft.publish(destination)


def writable(output: str | PathLike[str] | None) -> Path | None:
    """The output's path. Fails now, before the work, if it could not be written; the ledger guards the inputs."""
    if output is None:
        return None
    destination = Path(output)
    if destination.is_dir():
        raise QuantkitError(f"{destination}: is a folder. Give the output a file name.")
    if destination.exists() and not destination.is_file():
        raise QuantkitError(f"{destination}: is not a regular file. Give the output a file name.")
    note_output(destination)
    if not destination.parent.is_dir():
        raise QuantkitError(f"{destination}: the folder {destination.parent} does not exist. Create it first.")
    with drafting(destination):
        return destination


@contextmanager
def scratch_folder() -> Iterator[Path]:
    parent = Path(tempfile.gettempdir())
    # The age covers the moment between a folder's creation and its lock.
    _sweep(parent, younger_than=5 if sys.platform != "win32" else 86400)
    with tempfile.TemporaryDirectory(prefix=_MARK, dir=parent) as name, locked(Path(name)):
        # One level down, so that a draft in it does not wait for the lock that this run holds.
        (inner := Path(name, "work")).mkdir()
        yield inner
