"""This module records a program. It imports neither onnx nor the runtime, so that the program starts at once."""

import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from quantkit.commands.launch import find_program
from quantkit.commands.record import describe_recording, recording
from quantkit.core.errors import QuantkitError
from quantkit.core.events import Level, Listener, listening, warn
from quantkit.options.catalog import RecordOptions, StrPath
from quantkit.options.declaration import declared
from quantkit.recorder import layout
from quantkit.report.recordings import InspectedRecording


class _Warner(Listener):
    """This listener turns quantkit's warnings into Python's."""

    def message(self, level: Level, text: str) -> None:
        if level == "warning":
            warnings.warn(f"quantkit: {text}", stacklevel=1)


@contextmanager
def record(output: StrPath, *, limit: int | None = None) -> Iterator[None]:
    """Keep a sample of what this block, and any Python process that it starts, feeds to ONNX Runtime."""
    sample_limit = layout.DEFAULT_LIMIT if limit is None else declared(RecordOptions)["limit"].checked("limit", limit)
    with listening(_Warner()), recording(output, sample_limit, in_this_process=True) as run, listening():
        try:
            yield
        except SystemExit as ending:
            run.has_succeeded = not ending.code
            raise
        run.has_succeeded = True


def record_command(output: StrPath, command: Sequence[str], limit: int | None) -> tuple[int, InspectedRecording]:
    """Run and record a program. Return its exit code, which is negative for a signal, and what was recorded."""
    executable = find_program(command[0])
    code = None
    try:
        with recording(output, limit or layout.DEFAULT_LIMIT, in_this_process=False) as run:
            code = _run(executable, command)
            run.has_succeeded = code == 0
        return code, describe_recording(run.kept_in)
    except (QuantkitError, OSError) as error:
        if code is None:
            raise
        warn(f"The recording failed: {error}")
        return code, InspectedRecording(str(output), layout.VERSION, False, 0, 0, layout.BYTES_A_MODEL, [], [])


def _run(executable: str, command: Sequence[str]) -> int:
    """Run a program with this process's streams and descriptors, pass signals on to it, and return its exit code."""
    child = subprocess.Popen(command, executable=executable, close_fds=False)

    def pass_on(number: int, frame: object) -> None:
        # The terminal sends Ctrl-C, Ctrl-\ and Ctrl-Break to the program too, which must not get them twice.
        came_from_keyboard = signal.Signals(number).name in ("SIGINT", "SIGQUIT", "SIGBREAK") and _has_the_terminal()
        if not came_from_keyboard:
            child.send_signal(number)

    names = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGBREAK", "SIGUSR1", "SIGUSR2")
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    earlier_handlers = {number: signal.signal(number, pass_on) for number in numbers}
    try:
        return child.wait()
    finally:
        for number, handler in earlier_handlers.items():
            signal.signal(number, handler)


def _has_the_terminal() -> bool:
    """Tell whether this process is in the foreground of a terminal."""
    if sys.platform == "win32":
        return True
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
