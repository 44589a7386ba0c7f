"""These functions write to stdout and stderr, either of which may be closed or full."""

import errno
import io
import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import TextIO

from quantkit.core.version import SCHEMA

interrupted = threading.Event()
_COLOURS = {"error": 31, "gate missed": 31, "warning": 33}


def prepare() -> None:
    """Point a closed stdout or stderr at the null device, so that no file that is opened later takes its place."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Send stdout to stderr, even from a child process or C, so that a user's code cannot print into the result."""
    saved_stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved_stdout, 1)
        os.close(saved_stdout)


def _write(stream: TextIO, text: str) -> OSError | None:
    """Write a line, and return the error if that fails. A stream that failed is pointed at the null device."""
    try:
        stream.write(f"{text}\n")
        stream.flush()
    except OSError as error:
        # Python would try the rest again at exit, and change the exit code.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None


def printable(text: str) -> str:
    """Escape control characters and undecodable bytes, so that the terminal shows them and does not obey them."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def tell(line: str) -> None:
    """Write a line to stderr. A failure is ignored, since a message that nobody can read is no reason to stop."""
    _write(sys.stderr, line)


def say(kind: str, text: str) -> None:
    """Write a message to stderr, with its kind as a label that is coloured on a terminal."""
    is_coloured = kind in _COLOURS and _shows_colours()
    label = f"\x1b[{_COLOURS[kind]};1m{kind}:\x1b[0m" if is_coloured else f"{kind}:"
    tell(f"{label} {printable(text)}")


def _shows_colours() -> bool:
    """Tell whether stderr is a terminal that obeys colour codes, and the user wants them."""
    # The classic console of Windows prints the codes as text. Windows Terminal and editors set these variables.
    if sys.platform == "win32" and not os.environ.keys() & {"WT_SESSION", "TERM_PROGRAM"}:
        return False
    return sys.stderr.isatty() and not os.environ.get("NO_COLOR")


def put(text: str) -> bool:
    """Print a result, and return whether it was delivered. A pipe that its reader closed, as `head` does, counts."""
    error = _write(sys.stdout, text)
    if error is None or isinstance(error, BrokenPipeError):
        return True
    if sys.platform == "win32" and error.errno == errno.EINVAL:  # This is how Windows reports a closed pipe.
        return True
    say("error", f"The result cannot be printed: {error.strerror}. Check where the standard output leads.")
    return False


def fail(message: str, code: int, as_json: bool, command: str | None = None) -> int:
    """Report an error on stderr, and as JSON on stdout if that was asked for. Return the exit code."""
    say("error", message)
    if as_json:
        command = command or next((word for word in sys.argv[1:2] if not word.startswith("-")), None)
        put(json.dumps({"schema": SCHEMA, "status": "error", "command": command, "error": message}, indent=2))
    return code
