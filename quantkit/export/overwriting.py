"""What a file that is named as an output may replace.

Naming a file is leave to replace it. But nobody means to put a table where a model was, or to break another model.
"""

import os
import re
from collections.abc import Iterator
from enum import Enum
from pathlib import Path

from quantkit.core.errors import QuantkitError, UsageError
from quantkit.files.atomic import drafting
from quantkit.files.ledger import note_output
from quantkit.options.catalog import StrPath
from quantkit.recorder.identity import side_locations

_HEAD_BYTES = 256


class FileKind(Enum):
    """The files that take long to make again."""

    MODEL = "an ONNX model"
    CALIBRATION = "a calibration file"
    PLAN = "a saved plan"


_BEGINNINGS = {
    # The IR version, and then the tag of the producer, domain, model version, description, graph or opset.
    FileKind.MODEL: re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]"),
    # A zip archive, whose first member's name follows a header of 30 bytes.
    FileKind.CALIBRATION: re.compile(rb"PK.{28}calibration\.json", re.DOTALL),
    FileKind.PLAN: re.compile(rb'\{\s*"format":\s*"quantkit-plan"'),
}


def writable(output: StrPath | None, kind: FileKind | None = None) -> Path | None:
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
        require_overwritable(destination, kind)
    return destination


def require_overwritable(file: Path, new_kind: FileKind | None) -> None:
    """Refuse a file of another kind than its replacement, and one that holds a model's weights."""
    if not file.is_file():
        return
    kind = _kind_of(file)
    if kind and kind is not new_kind:
        raise UsageError(f"{file}: is {kind.value}, and this output is not. Choose another name.")
    if not kind and (model := next(models_reading(file), None)):
        raise UsageError(f"{file}: holds the weights of {model.name}, and is never overwritten. Choose another name.")


def models_reading(side_file: Path) -> Iterator[Path]:
    """Find the models that name this side file. They name it by a path from their folder, and so lie beside it."""
    for path in sorted(side_file.parent.iterdir()):
        if _kind_of(path) is FileKind.MODEL and side_file.name in (Path(each).name for each in side_locations(path)):
            yield path


def _kind_of(path: Path) -> FileKind | None:
    if not (os.access(path, os.R_OK) and path.is_file()):
        return None
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return next((kind for kind, beginning in _BEGINNINGS.items() if beginning.match(head)), None)
