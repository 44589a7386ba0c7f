"""Add up the time that a process spends in each model, in files that outlast the process however it ends."""

from __future__ import annotations

import mmap
import os
import struct
import threading
from pathlib import Path
from typing import NamedTuple


class Tally(NamedTuple):
    """A tally counts the sessions and the calls of one model, and the seconds that they took."""

    sessions: float = 0
    load_seconds: float = 0
    calls: float = 0
    seconds: float = 0
    # This counts the loads and the calls that raised an error.
    failures: float = 0

    def plus(self, other: Tally) -> Tally:
        return Tally(*(own + added for own, added in zip(self, other)))


# A file holds one tally, and then the name of its model.
_COUNTERS = struct.Struct(f"<{len(Tally._fields)}d")
_SUFFIX = ".tally"


class Tallies:
    """Each tally is a mapped file. An update thus costs no system call, and a worker that is killed loses none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.restart()

    def restart(self) -> None:
        """Begin with no files, as a forked process must, which would otherwise write to those of its parent."""
        self._lock = threading.RLock()
        self._files: dict[str, mmap.mmap] = {}

    def add(self, model: str, tally: Tally) -> None:
        with self._lock:
            if model not in self._files:
                self._files[model] = self._new_file(model)
            file = self._files[model]
            stored = Tally(*_COUNTERS.unpack_from(file))
            _COUNTERS.pack_into(file, 0, *tally.plus(stored))

    def _new_file(self, model: str) -> mmap.mmap:
        with (self._folder / f"{os.urandom(8).hex()}{_SUFFIX}").open("x+b") as file:
            file.write(bytes(_COUNTERS.size) + model.encode(errors="surrogatepass"))
            file.flush()
            return mmap.mmap(file.fileno(), 0)


def read_tallies(folder: Path) -> dict[str, Tally]:
    """Sum each model's tallies over all the processes that wrote into a folder."""
    totals: dict[str, Tally] = {}
    for path in folder.glob(f"*{_SUFFIX}"):
        content = path.read_bytes()
        if len(content) > _COUNTERS.size:
            model = content[_COUNTERS.size :].decode(errors="surrogatepass")
            stored = Tally(*_COUNTERS.unpack_from(content))
            totals[model] = totals.get(model, Tally()).plus(stored)
    return totals
