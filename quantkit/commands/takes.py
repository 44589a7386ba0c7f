"""Each run records into a subfolder of its own, a take, and the recording's manifest names the take that counts.

One rename of that manifest thus replaces a recording, and a run that stops at any moment leaves a whole one.
"""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.data.recording import current_take, is_recording, read_manifest, sequence_files
from quantkit.files.atomic import write_bytes
from quantkit.files.locks import is_locked, locked
from quantkit.recorder import layout
from quantkit.recorder.sampler import evict

_HEAD = {"format": layout.FORMAT, "version": layout.VERSION}


@contextmanager
def new_take(folder: Path, limit: int) -> Iterator[Path]:
    """Begin a take, which other runs leave alone until the block ends."""
    if folder.exists() and not folder.is_dir():
        raise QuantkitError(f"{folder}: must be a folder or a new name.")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        with locked(folder):
            if not is_recording(folder) and not all(map(_is_take, folder.glob("[!.]*"))):
                raise UsageError(
                    f"{folder}: holds other files than a recording, so it is not used. Choose another folder."
                )
            take = _make_take(folder)
            # The lock on the take itself is left free for the writing of its manifest.
            running = take.absolute() / layout.RUNNING
            running.mkdir()
            held.callback(_remove_if_empty, running)
            held.enter_context(locked(running))
        _write_manifest(take, {"limit": limit, "complete": False})
        if not _holds_calls(folder):
            adopt(take)
        yield take


def _make_take(folder: Path) -> Path:
    """Create the first folder of take-1, take-2 and so on that does not exist yet."""
    for number in itertools.count(1):
        take = folder / f"take-{number}"
        with suppress(FileExistsError):
            take.mkdir()
            break
    return take


def _is_take(path: Path) -> bool:
    """Tell whether a folder is a take. Its name is no proof, since a user may keep recordings under such names."""
    if not re.fullmatch(layout.TAKE, path.name) or path.is_symlink():
        return False
    if not is_recording(path):
        return (path / layout.RUNNING).is_dir()
    try:
        # Only a take's manifest has this field.
        return "complete" in read_manifest(path)
    except QuantkitError:
        return False


def _holds_calls(folder: Path) -> bool:
    """Tell whether a folder holds a recording that is worth keeping."""
    try:
        return is_recording(folder) and any(path.stat().st_size for path in sequence_files(folder))
    except QuantkitError:
        return True  # It may be damaged, or of a newer version.


def _write_manifest(folder: Path, fields: Mapping[str, object]) -> None:
    write_bytes(folder / layout.MANIFEST, json.dumps({**_HEAD, **fields}).encode())


def seal(take: Path, limit: int, is_complete: bool) -> None:
    """Trim a take to its limits, and store each file's size, so that truncation can be detected."""
    for model in _model_folders(take):
        evict(model, limit)
        for marker in model.glob(f"{layout.SEED_PREFIX}*"):
            marker.unlink()
    files = {path.relative_to(take).as_posix(): path.stat().st_size for path in sequence_files(take)}
    _write_manifest(take, {"limit": limit, "complete": is_complete, "files": files})


def is_current(take: Path) -> bool:
    """Tell whether the recording's manifest names this take."""
    return _where_calls_lie(take.parent) == take


def _where_calls_lie(folder: Path) -> Path | None:
    """Return the folder that holds a recording's calls, or None if its manifest cannot be read."""
    try:
        return current_take(folder)
    except QuantkitError:
        return None


def adopt(take: Path) -> None:
    """Make this take the folder's recording."""
    folder = take.parent
    # Version 1 has no takes, and keeps its calls in the folder itself.
    holds_calls_itself = _where_calls_lie(folder) == folder
    _write_manifest(folder, {"take": take.name})
    if holds_calls_itself:
        _remove_calls(folder)


def remove_other_takes(take: Path) -> None:
    """Remove all but this take, the current one, and those that are still being recorded."""
    with locked(take.parent):
        for other in list(take.parent.iterdir()):
            if other != take and _is_take(other) and not is_current(other) and not is_locked(other / layout.RUNNING):
                remove_take(other)


def remove_take(take: Path) -> None:
    _remove_calls(take)
    (take / layout.MANIFEST).unlink(missing_ok=True)
    _remove_if_empty(take / layout.RUNNING)
    _remove_if_empty(take)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _model_folders(take: Path) -> list[Path]:
    """List the subfolders in which the recorder keeps each model's calls."""
    named = [path for path in take.iterdir() if re.fullmatch(layout.MODEL_FOLDER, path.name)]
    return [path for path in named if path.is_dir() and not path.is_symlink()]


def _remove_calls(take: Path) -> None:
    """Delete the recorder's own files. Any other file stays, and so does its folder."""
    (take / layout.FAULTS).unlink(missing_ok=True)
    for model in _model_folders(take):
        for path in list(model.iterdir()):
            if re.fullmatch(layout.MODEL_FILE, path.name):
                path.unlink(missing_ok=True)
        _remove_if_empty(model)
