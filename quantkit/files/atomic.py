"""Files written here appear whole or not at all, and a killed run cannot leak scratch space for long.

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
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from quantkit.core.errors import QuantkitError
from quantkit.files.journal import NEW, move, publish, restore
from quantkit.files.locks import hold, is_abandoned, locked

_MARK = ".quantkit-tmp-"


def _sweep(folder: Path, younger_than: float = -math.inf) -> None:
    """Remove the temporary files that dead runs left in a folder, except those younger than so many seconds."""
    for path in folder.glob(f"{_MARK}*"):
        with suppress(OSError):
            if path.is_symlink() or time.time() - path.stat().st_mtime < younger_than:
                continue
            if not is_abandoned(path):
                continue
            if path.is_dir():
                _remove_stage(path)
            else:
                path.unlink()


def _remove_stage(stage: Path) -> None:
    """Remove a staging folder, after putting back whatever an unfinished move had replaced."""
    restore(stage)
    try:
        shutil.rmtree(stage)
    except PermissionError:  # What was replaced may have been read-only.
        for folder, folders, files in os.walk(stage):
            for path in (Path(folder, name) for name in (*folders, *files)):
                # Elsewhere a file's mode does not matter, and it may be shared with a hard link of the user's.
                if not path.is_symlink() and (path.is_dir() or sys.platform == "win32"):
                    path.chmod(0o700)
        # Windows cannot delete a replaced file that a program still maps. A later sweep takes it.
        shutil.rmtree(stage, ignore_errors=sys.platform == "win32")


class Pending:
    """This temporary file lies beside its destination, so that one rename can put it in place."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"{_MARK}{secrets.token_hex(8)}"
        with locked(folder):
            _sweep(folder)
            self.file: BinaryIO = self._path.open("xb")
            hold(self.file.fileno())

    def flush(self) -> None:
        self.file.flush()
        os.fsync(self.file.fileno())

    def publish(self, destination: Path) -> None:
        """Put the file in the destination's place, with the permissions of any file that it replaces."""
        self.flush()
        if sys.platform == "win32":
            # Only a closed file can be renamed, and the folder's lock keeps other runs from sweeping it meanwhile.
            with locked(self._path.parent):
                self.file.close()
                move(self._path, destination)
        else:
            with suppress(OSError):  # There may be nothing to replace, and some file systems have no modes.
                shutil.copymode(destination, self._path)
            move(self._path, destination)

    def discard(self) -> None:
        with suppress(OSError):
            self.file.close()
        self._path.unlink(missing_ok=True)


@contextmanager
def drafting(destination: Path) -> Iterator[Pending]:
    """Yield a temporary file, which is removed afterwards unless it was published."""
    with _writing(destination):
        destination.parent.mkdir(parents=True, exist_ok=True)
        draft = Pending(destination.parent)
        try:
            yield draft
        finally:
            draft.discard()


@contextmanager
def _writing(destination: Path) -> Iterator[None]:
    """Turn an OSError in the block into an error that names the destination."""
    try:
        yield
    except OSError as error:
        fix = "Free some space"
        if isinstance(error, PermissionError):
            fix = "Check its permissions"
            if sys.platform == "win32":
                fix = "Close any program that has it open, check its permissions"
        cause = (error.strerror or str(error)).rstrip(".")
        raise QuantkitError(f"{destination}: cannot be written: {cause}. {fix}, or choose another path.") from error


class Staging:
    """A staging collects drafts of files and folders, which then take their places together."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._stages: dict[Path, Path] = {}
        # These are entered around the move, while other runs wait their turn.
        self.around_move: list[AbstractContextManager[None]] = []

    @contextmanager
    def draft_of(self, destination: Path) -> Iterator[Path]:
        """Yield the path at which to write a draft. Files written beside it will appear beside the destination."""
        folder = destination.parent.resolve()
        with _writing(destination):
            if folder not in self._stages:
                folder.mkdir(parents=True, exist_ok=True)
                stage = folder / f"{_MARK}{secrets.token_hex(8)}"
                with locked(folder):
                    # On Windows, files would keep a private folder's permissions after they have left it.
                    stage.mkdir(0o777 if sys.platform == "win32" else 0o700)
                    self._cleanup.enter_context(locked(stage))
                    self._cleanup.callback(_remove_stage, stage)
                (stage / NEW).mkdir()
                self._stages[folder] = stage
            yield self._stages[folder] / NEW / destination.name

    def publish(self) -> None:
        """Move every draft into place. The folders are locked in sorted order, so that two runs cannot deadlock."""
        with ExitStack() as turns:
            for folder in sorted(self._stages):
                turns.enter_context(locked(folder))
            for context in self.around_move:
                turns.enter_context(context)
            publish(list(self._stages.values()))


@contextmanager
def staging(main: Path) -> Iterator[Staging]:
    """Publish what the block drafts, if it ends well. Errors in moving the drafts name `main`."""
    with _writing(main), ExitStack() as cleanup:
        staged = Staging(cleanup)
        yield staged
        staged.publish()


def write_bytes(destination: Path, content: bytes) -> None:
    """Write a file so that it appears whole or not at all."""
    with drafting(destination) as draft:
        draft.file.write(content)
        draft.publish(destination)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder. If this run is killed, a later one removes it."""
    parent = Path(tempfile.gettempdir())
    # The age covers the moment between a folder's creation and its lock.
    _sweep(parent, younger_than=5)
    # Windows cannot delete a file that a session still maps. A later sweep takes it.
    with tempfile.TemporaryDirectory(prefix=_MARK, dir=parent, ignore_cleanup_errors=True) as name, locked(Path(name)):
        # The folder is one level down, so that a draft in it does not wait for the lock that this run holds.
        inner = Path(name, "work")
        inner.mkdir()
        yield inner
