"""Arrays kept in an unnamed file, so that memory does not grow with them."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from quantkit.core.errors import full_temporary_folder
from quantkit.core.types import Array, Feed


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._last: dict[str, tuple[Array, int]] = {}
        weakref.finalize(self, self._file.close)

    def put(self, arrays: Feed, unchanging: bool = False) -> Callable[[], Feed]:
        """Returns what reads them back. An `unchanging` array that the last call also had is stored once."""
        with self._lock:
            starts = {name: self._write(name, array) for name, array in arrays.items()}
            self._last = {name: (array, starts[name]) for name, array in arrays.items()} if unchanging else {}
        return partial(self._read, starts)

    def _write(self, name: str, array: Array) -> int:
        if name in self._last and self._last[name][0] is array:
            return self._last[name][1]
        try:
            start = self._file.seek(0, os.SEEK_END)
            np.lib.format.write_array(self._file, array, allow_pickle=False)
            self._file.flush()
        except OSError as error:
            raise full_temporary_folder(error) from error
        return start

    def _read(self, starts: Mapping[str, int]) -> Feed:
        arrays = {}
        with self._lock:
            for name, start in starts.items():
                self._file.seek(start)
                arrays[name] = np.lib.format.read_array(self._file, allow_pickle=False)
        return arrays
