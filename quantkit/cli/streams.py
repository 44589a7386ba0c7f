"""Writing to stdout and stderr, either of which may be closed or full."""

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
    """A stream that was closed gets the null device, or the next file to be opened would take its place."""
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """What a user's reader or metric prints must not get into the result, even from a child process or from C."""
    own = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(own, 1)
        os.close(own)


def _write(stream: TextIO, text: str) -> OSError | None:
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
    """Control characters and undecodable bytes in a name are shown as escapes, not obeyed."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def tell(line: str) -> None:
    """Messages that nobody can read are no reason to stop."""
    _write(sys.stderr, line)


def say(kind: str, text: str) -> None:
    is_plain = os.environ.get("NO_COLOR") or kind not in _COLOURS or not sys.stderr.isatty()
    label = f"{kind}:" if is_plain else f"\x1b[{_COLOURS[kind]};1m{kind}:\x1b[0m"
    tell(f"{label} {printable(text)}")


def put(text: str) -> bool:
    """Whether a result was delivered. A reader that has left, as `head` does, wanted no more."""
    error = _write(sys.stdout, text)
    if error is None or isinstance(error, BrokenPipeError):
        return True
    say("error", f"The result cannot be printed: {error.strerror}. Check where the standard output leads.")
    return False


def fail(message: str, code: int, as_json: bool, command: str | None = None) -> int:
    say("error", message)
    if as_json:
        command = command or next((word for word in sys.argv[1:2] if not word.startswith("-")), None)
        put(json.dumps({"schema": SCHEMA, "status": "error", "command": command, "error": message}, indent=2))
    return code
