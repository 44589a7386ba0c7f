"""A command fails in one of three ways, each with its own exit code."""

import difflib
import tempfile
from collections.abc import Iterable
from typing import Any


class QuantkitError(Exception):
    """The input was bad, or a step failed. The message names the cause and the fix."""

    exit_code = 1


class UsageError(QuantkitError):
    """The options are wrong, in themselves or together."""

    exit_code = 2


class GateError(QuantkitError):
    """The result missed a gate. `report` holds everything that was measured."""

    exit_code = 3

    def __init__(self, message: str, report: dict[str, Any]) -> None:
        super().__init__(message)
        self.report = report
        self._result: object = None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known words nearest to a mistyped one."""
    near = difflib.get_close_matches(word, sorted(set(known)), n=3, cutoff=0)
    return f"Nearest: {', '.join(map(repr, near))}." if near else ""


def one_line(error: BaseException, most: int = 300) -> str:
    """Flatten a library's error text to one line of at most `most` characters."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= most else text[: most - 3] + "..."


def full_temporary_folder(error: OSError) -> QuantkitError:
    """Return the error that tells the user that the temporary folder is full."""
    return QuantkitError(
        f"The temporary folder {tempfile.gettempdir()} cannot take more: {error.strerror or error}. "
        "Point TMPDIR at a disk with room."
    )
