"""Give each run of a program the same standard input, though a pipe can be read only once."""

import os
import select
import stat
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_STDIN = 0
_CHUNK_BYTES = 1 << 16
# The feeder of a silent pipe looks this often whether the program has ended.
_POLL_SECONDS = 0.02
# A feeder is not waited for longer than this. A process that the program left behind may hold its pipe full.
_JOIN_SECONDS = 2


class ReplayedInput:
    """A file is rewound for each run, a pipe is kept as it is read, and a terminal gives nothing.

    A pipe is not read to its end first, since many callers leave one open that they never write to.
    """

    def __init__(self, copy: Path) -> None:
        self._copy = copy
        copy.touch()
        try:
            self._mode = os.fstat(_STDIN).st_mode if sys.__stdin__ else 0
        except OSError:
            self._mode = 0
        self._start = os.lseek(_STDIN, 0, os.SEEK_CUR) if stat.S_ISREG(self._mode) else 0

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Yield the `stdin` for a process that ends within the block."""
        if stat.S_ISREG(self._mode):
            os.lseek(_STDIN, self._start, os.SEEK_SET)
            yield _STDIN
        elif stat.S_ISFIFO(self._mode) or stat.S_ISSOCK(self._mode):
            reading_end, writing_end = os.pipe()
            has_ended = threading.Event()
            feeder = threading.Thread(target=self._feed, args=(writing_end, has_ended), daemon=True)
            feeder.start()
            try:
                yield reading_end
            finally:
                has_ended.set()
                os.close(reading_end)
                feeder.join(_JOIN_SECONDS)
        else:
            yield subprocess.DEVNULL

    def _feed(self, writing_end: int, has_ended: threading.Event) -> None:
        """Write what earlier runs were given, and then whatever more arrives, which is kept for the later ones."""
        # A write fails if the program ends before it has read everything.
        with self._copy.open("r+b") as copy, suppress(OSError), os.fdopen(writing_end, "wb") as pipe:
            while not has_ended.is_set():
                chunk = copy.read(_CHUNK_BYTES)
                if not chunk:
                    if not _can_be_read():
                        continue
                    chunk = os.read(_STDIN, _CHUNK_BYTES)
                    if not chunk:
                        return
                    copy.write(chunk)
                    copy.flush()
                pipe.write(chunk)
                pipe.flush()


def _can_be_read() -> bool:
    """Wait a moment, and tell whether a read of the standard input would return at once."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        try:
            waiting_bytes = _winapi.PeekNamedPipe(msvcrt.get_osfhandle(_STDIN))[0]
        except OSError:  # The pipe has ended.
            return True
        if not waiting_bytes:
            time.sleep(_POLL_SECONDS)
        return bool(waiting_bytes)
    return bool(select.select([_STDIN], [], [], _POLL_SECONDS)[0])
