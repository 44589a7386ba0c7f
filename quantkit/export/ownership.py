"""A run replaces or deletes only files that quantkit wrote, that are unchanged, and that nothing else reads."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from quantkit.core.errors import UsageError
from quantkit.export.overwriting import models_reading
from quantkit.files.folders import entries_of
from quantkit.files.ledger import is_input
from quantkit.files.text import is_readable
from quantkit.graph.save import is_named_after_content
from quantkit.recorder.identity import hash_of_file, side_locations

MANIFEST = "quantkit-files.txt"
# A line of the manifest is as `sha256sum` writes it. Version 0.2.0 wrote the name alone.
_LINE = re.compile(r"(?:([0-9a-f]{64})  )?(.+)")


def manifest_bytes(hashes: Mapping[str, str]) -> bytes:
    """Return the content of a manifest, which lists the hash and the name of each file that quantkit wrote."""
    return "".join(f"{hashes[name]}  {name}\n" for name in sorted(hashes)).encode("utf-8", "surrogateescape")


def _read_manifest(folder: Path) -> dict[str, str | None]:
    """Return the hash of each file that a folder's manifest lists, or None where it lists only the name."""
    manifest = folder / MANIFEST
    if not manifest.is_file():
        return {}
    hashes: dict[str, str | None] = {}
    for line in manifest.read_text("utf-8", "surrogateescape").split("\n"):
        match = _LINE.fullmatch(line)
        if match:
            digest, name = match.groups()
            hashes[name] = digest
    return hashes


def unchanged_files(folder: Path, source: Path) -> dict[str, str]:
    """Return the hash of each file of an output folder that is still as quantkit wrote it from the folder `source`."""
    listed = _read_manifest(folder)
    unchanged = {}
    for name in listed.keys() & entries_of(folder):
        file = folder / name
        if file.is_symlink() or not file.is_file():
            continue
        digest = hash_of_file(file)
        if listed[name] is not None:
            is_unchanged = digest == listed[name]
        elif _was_filled_after(file, folder / MANIFEST):
            # Git and `cp` give new dates to all files. A copy of the source's own file is still no loss.
            is_unchanged = (source / name).is_file() and digest == hash_of_file(source / name)
        else:
            is_unchanged = True
        if is_unchanged:
            unchanged[name] = digest
    return unchanged


def _was_filled_after(file: Path, manifest: Path) -> bool:
    """Return whether a file has content that is newer than the manifest.

    A manifest with no hashes was written last, so anything newer was put there by someone else.
    """
    file_stat = file.stat()
    manifest_stat = manifest.stat()
    filled_at = file_stat.st_mtime_ns
    # A file that is moved in keeps its date, but not its change time. That counts unless the manifest was moved too.
    if manifest_stat.st_ctime_ns == manifest_stat.st_mtime_ns:
        filled_at = max(filled_at, file_stat.st_ctime_ns)
    return file_stat.st_size > 0 and filled_at > manifest_stat.st_mtime_ns


def require_replaceable(folder: Path, source: Path, named: Collection[str]) -> None:
    """Refuse a folder that holds anything of the user's, other than the files that are `named` as outputs."""
    listed = _read_manifest(folder)
    entries = [name for name in entries_of(folder) if name != MANIFEST and name not in named]
    foreign = [name for name in entries if name not in listed]
    if foreign:
        raise UsageError(
            f"{folder}: holds {foreign[0]}, which is no part of an earlier output, so the folder is not replaced. "
            "Move that away, or choose another folder."
        )
    changed = sorted(set(entries) - unchanged_files(folder, source).keys())
    if changed:
        verb = "was changed" if listed[changed[0]] else "was changed or copied"
        raise UsageError(
            f"{folder}: its {changed[0]} {verb} after quantkit wrote it, so the folder is not replaced. "
            "Move that away, or choose another folder."
        )


@contextmanager
def removing_spent_side_files(model: Path) -> Iterator[None]:
    """Once the block has replaced this model, delete the side files that it alone read."""
    side_files = []
    with suppress(OSError):
        if not model.is_symlink():
            for location in side_locations(model):
                is_beside_model = Path(location).name == location
                if is_beside_model:
                    side_files.append(model.parent / location)
    yield
    for file in side_files:
        # Where anything cannot be read, the file may still be needed.
        with suppress(OSError):
            is_spent = not (file.is_symlink() or is_input(file) or _may_have_reader(file))
            if is_spent and is_named_after_content(file):
                file.unlink()


def _may_have_reader(side_file: Path) -> bool:
    """Return whether a model beside this side file reads it, or a link or an unreadable file there might."""
    for path in side_file.parent.iterdir():
        if path.is_file() and (not is_readable(path) or (path.is_symlink() and path.samefile(side_file))):
            return True
    return any(models_reading(side_file))
