"""These functions list a folder's files, where some of its entries may be links."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn

# File managers leave these behind, so they do not count as the user's files.
_LITTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")


def entries_of(folder: Path) -> list[str]:
    """List all that removing the folder would remove: its files, and its links as such."""
    return sorted(path.relative_to(folder).as_posix() for path in _entries(folder)) if folder.is_dir() else []


def _entries(folder: Path) -> Iterator[Path]:
    for path in _children(folder):
        if path.is_dir() and not _is_link(path):
            yield from _entries(path)
        else:
            yield path


def _is_link(folder: Path) -> bool:
    """Tell whether a folder is a link. Unlike `is_symlink`, this also knows the junctions of Windows."""
    return folder.resolve() != folder.parent.resolve() / folder.name


def contents_of(folder: Path, without: Collection[Path] = ()) -> list[str]:
    """List the files that a reader of the folder finds, through its links too, but not in hidden folders.

    The folders in `without` are passed over, and so is a link that leads back up the tree.
    """
    found = _contents(folder, [folder.resolve()], {path.resolve() for path in without})
    return sorted(path.relative_to(folder).as_posix() for path in found)


def _contents(folder: Path, ancestors: list[Path], without: set[Path]) -> Iterator[Path]:
    """Yield the files under a folder. `ancestors` holds the real paths of the folders that led here."""
    for path in _children(folder):
        if not path.is_dir():
            yield path
            continue
        real = path.resolve()
        leads_back_up = any(ancestor.is_relative_to(real) for ancestor in ancestors)
        if path.name.startswith(".") or real in without or leads_back_up:
            continue
        if os.access(path, os.R_OK | os.X_OK):
            yield from _contents(path, [*ancestors, real], without)
        else:
            warn(f"{path}: cannot be listed, and is left out. Check its permissions.")


def _children(folder: Path) -> list[Path]:
    """List a folder's own entries, without what file managers leave behind."""
    try:
        return [path for path in folder.iterdir() if not (_LITTER.fullmatch(path.name) and path.is_file())]
    except OSError as error:
        raise QuantkitError(f"{folder}: cannot be listed: {error.strerror}. Check its permissions.") from error
