"""Decide what a file that is named as an output may replace.

Naming a file is permission to replace it. But nobody means to put a table where a model was, or to break another model.
"""

import os
import re
import sys
from collections.abc import Iterator
from enum import Enum
from pathlib import Path

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.files.atomic import drafting
from quantkit.files.ledger import note_output
from quantkit.files.text import is_readable
from quantkit.options.catalog import StrPath
from quantkit.recorder.identity import side_locations

# Each kind of file can be recognised within this many bytes.
_HEAD_BYTES = 256
# Windows takes such a name for a device or for a hidden stream of another file, or refuses it, or shortens it.
_RESERVED_ON_WINDOWS = re.compile(r'(?i)^(con|prn|aux|nul|com[1-9]|lpt[1-9])(\.|$)|[<>:"|?*]|[^.][. ]$')


class FileKind(Enum):
    """These kinds of file take long to make again, so only a file of the same kind may replace one."""

    MODEL = "an ONNX model"
    CALIBRATION = "a calibration file"
    PLAN = "a saved plan"


_BEGINNINGS = {
    # A model starts with its IR version, and then the tag of its producer, domain, model version, description, graph
    # or opset.
    FileKind.MODEL: re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]"),
    # A calibration file is a zip archive, whose first member's name follows a header of 30 bytes.
    FileKind.CALIBRATION: re.compile(rb"PK.{28}calibration\.json", re.DOTALL),
    FileKind.PLAN: re.compile(rb'\{\s*"format":\s*"quantkit-plan"'),
}


def writable(output: StrPath | None, kind: FileKind | None = None) -> Path | None:
    """Return the output's path, or fail before the work if it could not be written.

    The path is noted in the ledger, which refuses an output that is also an input.
    """
    if output is None:
        return None
    destination = Path(output)
    require_usable_name(destination)
    if destination.is_dir():
        raise QuantkitError(f"{destination}: is a folder. Give the output a file name.")
    if destination.exists() and not destination.is_file():
        raise QuantkitError(f"{destination}: is not a regular file. Give the output a file name.")
    note_output(destination)
    with drafting(first_to_create(destination)):
        require_overwritable(destination, kind)
    return destination


def first_to_create(output: Path) -> Path:
    """Return the outermost missing folder on an output's path, or else the output itself.

    Missing folders are made only when the output is written, so that a run that fails leaves none behind.
    """
    first = output
    for folder in output.parents:
        if folder.is_dir():
            break
        if os.path.lexists(folder):
            raise QuantkitError(f"{output}: {folder} is not a folder. Choose another path.")
        if folder.name == "..":
            # Such a path leads to no file yet, so the checks could not see what it would replace.
            raise QuantkitError(f"{output}: goes through a folder that does not exist. Write the path without '..'.")
        require_usable_name(folder)
        first = folder
    return first


def require_usable_name(output: Path) -> None:
    """Refuse a name under which Windows would not store a file."""
    if sys.platform == "win32" and _RESERVED_ON_WINDOWS.search(output.name):
        raise UsageError(
            f'{output}: Windows reserves names such as NUL and AUX, the characters <>:"|?* and a final dot or space. '
            "Choose another name."
        )


def require_overwritable(file: Path, new_kind: FileKind | None) -> None:
    """Refuse a file of another kind than its replacement, and one that holds a model's weights."""
    if not file.is_file():
        return
    kind = _kind_of(file)
    if kind and kind is not new_kind:
        raise UsageError(f"{file}: is {kind.value}, and this output is not. Choose another name.")
    model = None if kind else next(models_reading(file), None)
    if model:
        raise UsageError(f"{file}: holds the weights of {model.name}, and is never overwritten. Choose another name.")


def models_reading(side_file: Path) -> Iterator[Path]:
    """Find the models that name this side file. They name it by a path from their folder, and so lie beside it."""
    for path in sorted(side_file.parent.iterdir()):
        if _kind_of(path) is not FileKind.MODEL:
            continue
        if any(Path(location).name == side_file.name for location in side_locations(path)):
            yield path


def _kind_of(path: Path) -> FileKind | None:
    """Recognise a file by its first bytes. Return None for any other kind, and for one that cannot be read."""
    if not (path.is_file() and is_readable(path)):
        return None
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    for kind, beginning in _BEGINNINGS.items():
        if beginning.match(head):
            return kind
    return None
