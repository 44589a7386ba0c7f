"""This module moves staged files and folders into their places, so that a killed run can be undone by the next.

A stage is a temporary folder beside its destinations. `new` holds what is to appear there, and `earlier` takes what
that replaces. Every stage has the journal of all. The move counts as done once the first stage's journal is gone.
"""

import json
import os
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

NEW = "new"
_EARLIER = "earlier"
_JOURNAL = "journal.json"
# A virus scanner or an indexer holds a new file open for a moment. These pauses, in seconds, outlast that.
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1.0)


def move(source: Path, destination: Path) -> None:
    """Rename a file or a folder. Windows refuses that while any program has it open, so there it is tried again."""
    if sys.platform == "win32":
        for pause in _PAUSES:
            with suppress(PermissionError):
                source.replace(destination)
                return
            time.sleep(pause)
    source.replace(destination)


def publish(stages: Sequence[Path]) -> None:
    """Move the contents of every stage into place. If any move fails, undo them all."""
    names = {}
    for stage in stages:
        # The longer name goes first, so that a side file is in place before the model that names it.
        names[stage] = sorted((path.name for path in (stage / NEW).iterdir()), key=len, reverse=True)
    journal = json.dumps({str(stage): staged for stage, staged in names.items()})
    for stage in stages:
        (stage / _EARLIER).mkdir()
        (stage / _JOURNAL).write_text(journal, "utf-8")
        for file in (path for path in stage.rglob("*") if path.is_file()):
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
    try:
        for stage in stages:
            for name in names[stage]:
                _move_in(stage, name)
    except BaseException:
        _move_out(names)
        # If that was interrupted too, the journal stays, and `restore` does the rest.
        (stages[0] / _JOURNAL).unlink()
        raise
    (stages[0] / _JOURNAL).unlink()


def _move_in(stage: Path, name: str) -> None:
    """Put one staged entry in its place, and keep what it replaces in `earlier`."""
    new = stage / NEW / name
    earlier = stage / _EARLIER / name
    destination = stage.parent / name
    # Windows would refuse to replace a linked file that is mapped or read-only, and then to delete the link.
    if sys.platform != "win32" and destination.is_file():
        # A hard link keeps the old file without a moment in which the destination is missing.
        with suppress(OSError):  # Some file systems have no modes, or no hard links.
            shutil.copymode(destination, new)
            os.link(destination, earlier, follow_symlinks=False)
    if os.path.lexists(destination) and not os.path.lexists(earlier):
        move(destination, earlier)
    move(new, destination)


def _move_out(names: Mapping[Path, Sequence[str]]) -> None:
    """Undo the moves that were made, the last one first."""
    for stage, staged in reversed(list(names.items())):
        if not stage.is_dir():
            continue
        for name in reversed(staged):
            new = stage / NEW / name
            earlier = stage / _EARLIER / name
            destination = stage.parent / name
            if not new.exists() and destination.exists():
                move(destination, new)
            if os.path.lexists(earlier) and not os.path.lexists(destination):
                move(earlier, destination)


def restore(stage: Path) -> None:
    """Put back what the dead run of this stage had replaced, unless it had finished."""
    # In a shared folder, another user's journal must not move this user's files.
    if sys.platform != "win32" and stage.stat().st_uid != os.getuid():
        return
    try:
        journal = json.loads((stage / _JOURNAL).read_text("utf-8"))
        names = {Path(folder): staged for folder, staged in journal.items()}
    except (FileNotFoundError, ValueError):
        return  # Nothing is moved until every journal is whole.
    first = next(iter(names)) / _JOURNAL
    if first.exists():
        _move_out(names)
        first.unlink()
