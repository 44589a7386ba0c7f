"""Moving staged files and folders into their places, so that a killed run can be undone by the next.

A stage is a temporary folder beside its destinations. `new` holds what is to appear there, and `earlier` takes what
that replaces. Every stage has the journal of all. The move counts as done once the first stage's journal is gone.
"""

import json
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

NEW, _EARLIER, _JOURNAL = "new", "earlier", "journal.json"


def publish(stages: Sequence[Path]) -> None:
    # The longer name first: a side file is in place before the model that names it.
    names = {stage: sorted((path.name for path in (stage / NEW).iterdir()), key=len, reverse=True) for stage in stages}
    for stage in stages:
        (stage / _EARLIER).mkdir()
        (stage / _JOURNAL).write_text(json.dumps({str(each): found for each, found in names.items()}), "utf-8")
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
    new, earlier, destination = stage / NEW / name, stage / _EARLIER / name, stage.parent / name
    if destination.is_file():
        with suppress(OSError):  # some file systems have no modes, or no hard links
            shutil.copymode(destination, new)
            os.link(destination, earlier, follow_symlinks=False)
    if os.path.lexists(destination) and not os.path.lexists(earlier):
        destination.rename(earlier)
    new.replace(destination)


def _move_out(names: Mapping[Path, Sequence[str]]) -> None:
    for stage, found in reversed(list(names.items())):
        for name in reversed(found) if stage.is_dir() else ():
            new, earlier, destination = stage / NEW / name, stage / _EARLIER / name, stage.parent / name
            if not new.exists() and destination.exists():
                destination.rename(new)
            if os.path.lexists(earlier) and not os.path.lexists(destination):
                earlier.rename(destination)


def restore(stage: Path) -> None:
    """Put back what the dead run of this stage had replaced, unless it had finished."""
    # In a shared folder, another user's journal must not move this user's files.
    if sys.platform != "win32" and stage.stat().st_uid != os.getuid():
        return
    try:
        names = {Path(each): found for each, found in json.loads((stage / _JOURNAL).read_text("utf-8")).items()}
    except (FileNotFoundError, ValueError):
        return  # nothing is moved until every journal is whole
    first = next(iter(names)) / _JOURNAL
    if first.exists():
        _move_out(names)
        first.unlink()
