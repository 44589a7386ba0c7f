"""This module keeps arrays in an unnamed file, so that memory does not grow with them."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np

from quantkit.core.errors import full_temporary_folder
from quantkit.core.types import Array, Feed


@dataclass(frozen=True)
class _Place:
    """A place says where an array's bytes start in the file, and how to read them."""

    start: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Spool:
    """A spool appends arrays to a temporary file, and reads them back on demand from any thread."""

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise full_temporary_folder(error) from error
        self._lock = threading.Lock()
        self._last: dict[str, tuple[Array, _Place]] = {}
        weakref.finalize(self, _close, self._file)

    def put(self, arrays: Feed, unchanging: bool = False) -> Callable[[], Feed]:
        """Store the arrays, and return a function that reads them back.

        With `unchanging`, the caller promises not to modify them, so one that is put again by its name is stored once.
        """
        with self._lock:
            places = {name: self._write(name, array) for name, array in arrays.items()}
            if unchanging:
                self._last |= {name: (array, places[name]) for name, array in arrays.items()}
            else:
                self._last = {}
        return partial(self._read, places)

    def _write(self, name: str, array: Array) -> _Place:
        """Append an array to the file, unless this very object is the last that was stored under its name."""
        if name in self._last and self._last[name][0] is array:
            return self._last[name][1]
        plain = array.astype(str) if array.dtype.hasobject else array
        try:
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(np.ascontiguousarray(plain).reshape(-1).view(np.uint8).data)
            self._file.flush()
        except OSError as error:
            raise full_temporary_folder(error) from error
        return _Place(start, plain.shape, plain.dtype)

    def _read(self, places: Mapping[str, _Place]) -> Feed:
        arrays = {name: np.empty(place.shape, place.dtype) for name, place in places.items()}
        with self._lock:
            for name, place in places.items():
                self._file.seek(place.start)
                self._file.readinto(arrays[name].reshape(-1).view(np.uint8).data)
        return arrays


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing tries the failed write again.
        file.close()
