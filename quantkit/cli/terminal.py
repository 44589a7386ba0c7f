"""This module shows messages and progress on stderr: as a live bar on a terminal, and as plain lines elsewhere."""

import sys
import threading
import time
from typing import TYPE_CHECKING

from quantkit.cli.streams import say, tell
from quantkit.core.events import Level, Listener

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 5  # This shows that a run is alive without flooding a log.


class Terminal(Listener):
    def __init__(self, quiet: bool, verbose: bool) -> None:
        self._shown = {"warning": True, "note": not quiet, "detail": verbose}
        self._quiet = quiet
        self._bar: Progress | None = None
        self._step: str | None = None
        self._last_line_time = 0.0
        self._start_times: dict[str, float] = {}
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
            is_due = time.monotonic() - self._last_line_time > _SECONDS_BETWEEN_LINES
            if done == 0 or (done < total and is_due):
                self._last_line_time = time.monotonic()
                tell(self._progress_line(label, done, total))
        elif done >= total:
            self._show_step()
        elif done and self._bar and self._bar.tasks[0].total is not None:
            self._bar.update(self._bar.task_ids[0], completed=done)
        else:
            self._start_bar(label, done, total)

    def step(self, label: str | None) -> None:
        if self._quiet:
            return
        self._step = label
        if sys.stderr.isatty():
            self._show_step()
        elif label:
            tell(label)

    def _show_step(self) -> None:
        """Show the current step, if there is one, in place of any bar."""
        if self._step:
            self._start_bar(self._step, 0, None)
        else:
            self.close()

    def _progress_line(self, label: str, done: int, total: int) -> str:
        """Announce a task and note when it began, or say how far it is and how long it will still take."""
        if not done:
            self._start_times[label] = self._last_line_time
            return f"{label} ({total})"
        spent = self._last_line_time - self._start_times.get(label, self._last_line_time)
        seconds_left = spent * (total - done) / done
        return f"{label}: {done} of {total}, about {seconds_left:.0f} s left"

    def _start_bar(self, label: str, done: int, total: int | None) -> None:
        """Show a new bar. One without a total pulses, and gives the time spent so far."""
        from rich import progress
        from rich.console import Console

        self.close()
        columns: list[progress.ProgressColumn] = [progress.TextColumn(label), progress.BarColumn()]
        if total is None:
            columns.append(progress.TimeElapsedColumn())
        else:
            columns += [progress.MofNCompleteColumn(), progress.TimeRemainingColumn()]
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
        """Remove the progress bar, if one is shown."""
        with self._lock:
            if self._bar:
                self._bar.stop()
                self._bar = None
