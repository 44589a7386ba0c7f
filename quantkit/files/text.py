"""These functions read text files in the encodings that editors, shells and spreadsheets save."""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from quantkit.core.errors import QuantkitError
from quantkit.files.ledger import note_input

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# A text file is limited to this many bytes. It is read whole, and its rows take about ten times as much memory.
LARGEST_TEXT = 1 << 29


def read_bytes(path: Path, most: int = -1) -> bytes:
    """Read a file, or its first `most` bytes, and note it as an input."""
    with reading(path) as file:
        return file.read(most)


@contextmanager
def reading(path: Path) -> Iterator[BufferedReader]:
    """Open a file and note it as an input. A failure to read it becomes an error that names it."""
    note_input(path)
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise QuantkitError(f"{path}: cannot be read: {error.strerror}. Check the path.") from error


def is_readable(file: Path) -> bool:
    """Tell whether a file can be opened. On Windows, `os.access` sees neither permissions nor a program's lock."""
    try:
        with file.open("rb"):
            return True
    except OSError:
        return False


def decode(content: bytes) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, and turn any line ends into newlines."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in content[:2]:
        # UTF-16 without a mark shows itself by the zero byte of its first character.
        encoding = "utf-16-be" if content[0] == 0 else "utf-16-le"
    text = re.sub(r"\r+\n|\r", "\n", content.decode(encoding))
    # Some tools write a second byte order mark, or the end-of-file character of DOS.
    return text.lstrip("\ufeff").rstrip("\x1a")


def read_text(path: Path, most: int = LARGEST_TEXT) -> str:
    if path.is_file() and path.stat().st_size > most:
        raise QuantkitError(f"{path}: is larger than the limit of {most >> 20} MiB for such a file. Pass a part of it.")
    try:
        return decode(read_bytes(path))
    except UnicodeError as error:
        raise QuantkitError(f"{path}: is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the lines that are not blank, stripped, each with its number."""
    return [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]


def read_json(path: Path, most: int = LARGEST_TEXT) -> Any:
    try:
        return json.loads(read_text(path, most))
    except (ValueError, RecursionError) as error:
        raise QuantkitError(f"{path}: is not valid JSON: {error}.") from error
