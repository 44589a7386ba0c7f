"""Messages and progress on stderr: a live bar on a terminal, and plain lines anywhere else."""

import sys
import threading
import time
from typing import TYPE_CHECKING

from quantkit.cli.streams import say, tell
from quantkit.core.events import Level, Listener

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 5


class Terminal(Listener):
    def __init__(self, quiet: bool, verbose: bool) -> None:
        self._shown = {"warning": True, "note": not quiet, "detail": verbose}
        self._quiet = quiet
        self._bar: Progress | None = None
        self._last_line = 0.0
        self._started: dict[str, float] = {}
        self._lock = threading.Lock()

    def message(self, level: Level, text: str) -> None:
        if self._shown[level]:
            with self._lock:
                if self._bar:
                    self._bar.stop()
                say(level, text)
                if self._bar:
                    self._bar.start()

    def progress(self, label: str, done: int, total: int) -> None:
        if self._quiet:
            return
        if not sys.stderr.isatty():
            if done == 0 or (done < total and time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES):
                self._last_line = time.monotonic()
                tell(self._line(label, done, total))
        elif done >= total:
            self.close()
        elif done and self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done)
        else:
            self._start(label, done, total)

    def _line(self, label: str, done: int, total: int) -> str:
        if not done:
            self._started[label] = self._last_line
            return f"{label} ({total})"
        spent = self._last_line - self._started.get(label, self._last_line)
        return f"{label}: {done} of {total}, about {spent * (total - done) / done:.0f} s left"

    def _start(self, label: str, done: int, total: int) -> None:
        from rich import progress
        from rich.console import Console

        self.close()
        columns = (
            progress.TextColumn(label),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
        )
        self._bar = progress.Progress(
            *columns,
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
        )
        self._bar.add_task(label, total=total, completed=done)
        self._bar.start()

    def close(self) -> None:
        with self._lock:
            if self._bar:
                self._bar.stop()
                self._bar = None
