"""This module finds the files that hold samples, in a folder tree or in a list."""

import os
import re
from pathlib import Path

from quantkit.core.errors import QuantkitError
from quantkit.data.arrays import ARRAY_SUFFIXES
from quantkit.data.audio import AUDIO_SUFFIXES, RARE_AUDIO_SUFFIXES
from quantkit.data.images import IMAGE_SUFFIXES, RARE_IMAGE_SUFFIXES
from quantkit.files.ledger import note_input
from quantkit.files.text import read_lines

_SUFFIXES = IMAGE_SUFFIXES + AUDIO_SUFFIXES + ARRAY_SUFFIXES
_RARE_SUFFIXES = RARE_IMAGE_SUFFIXES + RARE_AUDIO_SUFFIXES


def is_test_set(path: Path) -> bool:
    """Return whether this is a test_data_set folder, in which ONNX's model zoo keeps one sample."""
    return (path / "input_0.pb").is_file()


def find_files(path: Path) -> dict[str, Path]:
    """Return each sample file or test_data_set folder, under the name that reports and labels know it by.

    `path` is a folder to search, one sample file, or a text file that lists a path on each line.
    """
    if not path.exists():
        raise QuantkitError(f"{path}: no such file or folder. Check the path.")
    if path.is_dir():
        found = {file.relative_to(path).as_posix(): file for file in _without_originals(_walk(path, set()))}
    elif path.suffix.lower() in _SUFFIXES:
        found = {path.name: path}
    else:
        found = dict(_listed_file(path, number, line) for number, line in read_lines(path) if not line.startswith("#"))
    for file in found.values():
        note_input(file)
    return found


def holds_text(path: Path) -> bool:
    """Return whether this is a file of texts, and not a sample or a list of samples."""
    if not path.is_file() or path.suffix.lower() in _SUFFIXES:
        return False
    first = next((line for _, line in read_lines(path) if not line.startswith("#")), "")
    return not first.strip("\"'").lower().endswith(_SUFFIXES)


def _walk(folder: Path, ancestors: set[Path]) -> list[Path]:
    """Return the sample files below a folder in natural order, without hidden files and without following loops."""
    real = folder.resolve()
    if real in ancestors:
        # A link leads back up the tree.
        return []
    if is_test_set(folder):
        return [folder]
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: _natural_key(entry.name))
    except OSError as error:
        raise QuantkitError(f"{folder}: cannot be listed: {error.strerror}. Check its permissions.") from error
    found = []
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            found += _walk(Path(entry), ancestors | {real})
        elif Path(entry).suffix.lower() in _SUFFIXES:
            found.append(Path(entry))
    return found


def _without_originals(files: list[Path]) -> list[Path]:
    """Leave out each file of a rare format that lies beside its copy in a common one, as a camera's raw files do."""
    copies = {file.with_suffix("") for file in files if file.suffix.lower() in _SUFFIXES and not _is_rare(file)}
    return [file for file in files if not (_is_rare(file) and file.with_suffix("") in copies)]


def _is_rare(file: Path) -> bool:
    return file.suffix.lower() in _RARE_SUFFIXES


def _natural_key(name: str) -> tuple[list[str | int], str]:
    """Return a key that sorts 2 before 10, so that numbered samples keep their order."""
    # The split puts the runs of digits at the odd indices.
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def _listed_file(listing: Path, number: int, line: str) -> tuple[str, Path]:
    """Return the name and the path of the file that a line of a list refers to.

    The line may be quoted or have Windows' separators. It is relative to the list, or else to the working directory.
    """
    unquoted = line.strip("\"'")
    for name in dict.fromkeys((line, unquoted, unquoted.replace("\\", "/"))):
        for base in (listing.parent, Path()):
            if Path(name).suffix.lower() in _SUFFIXES and os.path.isfile(base / name):  # noqa: PTH113
                return name, base / name
    raise QuantkitError(
        f"{listing}, line {number}: {line[:80]!r} is not an image, audio or array file that exists. "
        "A list holds a path a line; for lines of text, add --tokenizer."
    )
