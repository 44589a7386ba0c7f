"""This module shows messages and progress on stderr: as a live bar on a terminal, and as plain lines elsewhere."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from quantkit.cli.streams import say, tell
from quantkit.core.events import Level, Listener

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_OF_SILENCE = 10.0  # A line this often shows that a run is alive without flooding a log.
_SECONDS_BETWEEN_LOOKS = 1.0  # Waking this seldom does not disturb a model that is being timed.


@dataclass
class _Activity:
    """An activity is a task that counts its items, or a step of unknown length, which has no total."""

    label: str
    total: int | None = None
    done: int = 0
    start_time: float = field(default_factory=time.monotonic)

    def status(self, run_seconds: float) -> str:
        """Say how far the activity is and how long it will still take, or else how long the run has taken."""
        if not (self.total and self.done):
            return f"{self.label}: {run_seconds:.0f} s into the run"
        spent = time.monotonic() - self.start_time
        seconds_left = spent * (self.total - self.done) / self.done
        return f"{self.label}: {self.done} of {self.total}, about {seconds_left:.0f} s left"


class Terminal(Listener):
    """A log names each activity once, however many models repeat it, and names it again only to break a silence."""

    def __init__(self, quiet: bool, verbose: bool) -> None:
        self._shown = {"warning": True, "note": not quiet, "detail": verbose}
        self._quiet = quiet
        self._bar: Progress | None = None
        # These have begun and not ended. The last one is the one that is shown.
        self._activities: list[_Activity] = []
        self._announced: set[str] = set()
        self._start_time = time.monotonic()
        self._last_output_time = self._start_time
        self._lock = threading.Lock()

    def message(self, level: Level, text: str) -> None:
        if self._shown[level]:
            with self._lock:
                if self._bar:
                    self._bar.stop()
                say(level, text)
                self._last_output_time = time.monotonic()
                if self._bar:
                    self._bar.start()

    def progress(self, label: str, done: int, total: int) -> None:
        if self._quiet:
            return
        with self._lock:
            task = next((known for known in reversed(self._activities) if known.total and known.label == label), None)
            if done >= total:
                self._end(task)
            elif task is None or done == 0:
                self._begin(_Activity(label, total, done))
            else:
                task.done = done
                if self._bar and task is self._activities[-1]:
                    self._bar.update(self._bar.task_ids[0], completed=done)

    def step(self, label: str | None) -> None:
        if self._quiet:
            return
        with self._lock:
            if label:
                self._begin(_Activity(label))
            else:
                self._end(next((known for known in reversed(self._activities) if known.total is None), None))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Break every long silence in the block, even between activities, and remove the bar at its end."""
        has_ended = threading.Event()
        whole_run = _Activity("Working")

        def watch() -> None:
            while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
                with self._lock:
                    self._break_silence(self._activities[-1] if self._activities else whole_run)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            has_ended.set()
            watcher.join()
            self._activities = []
            self._redraw()

    def _break_silence(self, activity: _Activity) -> None:
        is_due = time.monotonic() - self._last_output_time >= _SECONDS_OF_SILENCE
        if self._quiet or self._bar or not is_due:
            return
        if sys.stderr.isatty():
            self._start_bar(activity)
        else:
            self._log(activity.status(time.monotonic() - self._start_time))

    def _begin(self, activity: _Activity) -> None:
        self._activities.append(activity)
        if sys.stderr.isatty():
            self._redraw()
        elif activity.label not in self._announced:
            self._announced.add(activity.label)
            self._log(activity.label)

    def _end(self, activity: _Activity | None) -> None:
        self._activities = [known for known in self._activities if known is not activity]
        self._redraw()

    def _log(self, line: str) -> None:
        tell(line)
        self._last_output_time = time.monotonic()

    def _redraw(self) -> None:
        """Remove the bar, and on a terminal show that of the latest activity, if there is one."""
        if self._bar:
            self._bar.stop()
            self._bar = None
            self._last_output_time = time.monotonic()
        if self._activities and sys.stderr.isatty():
            self._start_bar(self._activities[-1])

    def _start_bar(self, activity: _Activity) -> None:
        """Show a bar with a running clock. It pulses if there is only one item, or no total."""
        from rich import progress
        from rich.console import Console

        total = None if activity.total == 1 else activity.total
        columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
        columns.append(progress.TimeElapsedColumn())
        if total:
            columns += [progress.MofNCompleteColumn(), progress.TimeRemainingColumn()]
        self._bar = progress.Progress(
            *columns,
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            refresh_per_second=4,
            get_time=time.monotonic,
        )
        self._bar.add_task(activity.label, total=total, completed=activity.done)
        self._bar.tasks[0].start_time = activity.start_time
        self._bar.start()
