"""A run replaces or deletes only files that quantkit wrote, that are unchanged, and that nothing else reads."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from quantkit.core.errors import UsageError
from quantkit.core.folders import entries_of
from quantkit.core.ledger import is_input
from quantkit.graph.save import is_named_after_content
from quantkit.recorder.identity import hash_of_file, side_locations

MANIFEST = "quantkit-files.txt"
# As `sha256sum` writes a line. Version 0.2.0 wrote the name alone.
_LINE = re.compile(r"(?:([0-9a-f]{64})  )?(.+)")
# The first field of a model is its IR version, and a protobuf holds less than 2 GiB.
_MODEL_START = b"\x08"
_LARGEST_MODEL = 1 << 31


def manifest_bytes(hashes: Mapping[str, str]) -> bytes:
    return "".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes)).encode("utf-8", "surrogateescape")


def _listed(folder: Path) -> dict[str, str | None]:
    manifest = folder / MANIFEST
    if not manifest.is_file():
        return {}
    lines = manifest.read_text("utf-8", "surrogateescape").split("\n")
    return {match[2]: match[1] for line in lines if (match := _LINE.fullmatch(line))}


def unchanged_files(folder: Path) -> dict[str, str]:
    """Return the hash of each file of an output folder that is still as quantkit wrote it."""
    listed = _listed(folder)
    unchanged = {}
    for name in listed.keys() & entries_of(folder):
        file = folder / name
        if file.is_symlink() or not file.is_file():
            continue
        digest = hash_of_file(file)
        if digest == listed[name] or (listed[name] is None and not _was_filled_after(file, folder / MANIFEST)):
            unchanged[name] = digest
    return unchanged


def _was_filled_after(file: Path, manifest: Path) -> bool:
    """A list with no hashes was written last, so what is newer than the list was put there by someone else."""
    facts = file.stat()
    return facts.st_size > 0 and facts.st_mtime_ns > manifest.stat().st_mtime_ns


def require_replaceable(folder: Path, named: Collection[str]) -> None:
    """Refuse a folder that holds anything of the user's, other than the files that are `named` as outputs."""
    listed = _listed(folder)
    entries = [name for name in entries_of(folder) if name != MANIFEST and name not in named]
    if foreign := [name for name in entries if name not in listed]:
        raise UsageError(
            f"{folder}: holds {foreign[0]}, which is no part of an earlier output, so the folder is not replaced. "
            "Move that away, or choose another folder."
        )
    if changed := sorted(set(entries) - unchanged_files(folder).keys()):
        raise UsageError(
            f"{folder}: its {changed[0]} was changed after quantkit wrote it, so the folder is not replaced. "
            "Move that away, or choose another folder."
        )


@contextmanager
def removing_spent_side_files(model: Path) -> Iterator[None]:
    """Once the block has replaced this model, delete the side files that it alone read."""
    earlier = []
    with suppress(OSError):
        if not model.is_symlink():
            earlier = [model.parent / location for location in side_locations(model) if Path(location).name == location]
    yield
    for file in earlier:
        # Where anything cannot be read, the file may still be needed.
        with suppress(OSError):
            is_spent = not (file.is_symlink() or is_input(file) or _has_reader(file))
            if is_spent and is_named_after_content(file):
                file.unlink()


def _has_reader(side_file: Path) -> bool:
    """A model names its side file by a path from its own folder, so a renamed or copied model lies in the same one."""
    for path in side_file.parent.iterdir():
        if not path.is_file():
            continue
        if path.is_symlink() and path.samefile(side_file):
            return True
        if _may_be_model(path) and side_file.name in (Path(each).name for each in side_locations(path)):
            return True
    return False


def _may_be_model(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == _MODEL_START and path.stat().st_size < _LARGEST_MODEL
