"""The three ways in which a command fails, and their exit codes."""

import difflib
import tempfile
from collections.abc import Iterable
from typing import Any


class QuantkitError(Exception):
    """Bad input or a failed step. The message names the cause and the fix."""

    exit_code = 1


class UsageError(QuantkitError):
    """Options that are wrong in themselves, or together."""

    exit_code = 2


class GateError(QuantkitError):
    """A result that missed a gate. `report` holds everything that was measured."""

    exit_code = 3

    def __init__(self, message: str, report: dict[str, Any]) -> None:
        super().__init__(message)
        self.report = report
        self._result: object = None


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known words."""
    near = difflib.get_close_matches(word, sorted(set(known)), n=3, cutoff=0)
    return f"Nearest: {', '.join(map(repr, near))}." if near else ""


def one_line(error: BaseException, most: int = 300) -> str:
    """A library's error text, made fit for a one-line message."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= most else text[: most - 3] + "..."


def full_temporary_folder(error: OSError) -> QuantkitError:
    return QuantkitError(
        f"The temporary folder {tempfile.gettempdir()} cannot take more: {error.strerror or error}. "
        "Point TMPDIR at a disk with room."
    )
