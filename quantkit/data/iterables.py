"""Samples from Python: an iterable of feeds, or one of ONNX Runtime's data readers."""

import tempfile
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Feed, InputSpec
from quantkit.data.arrays import with_batch_axes
from quantkit.data.samples import Item, as_feed


class _Spool:
    """Feeds kept in an unnamed file: an iterable can be read only once, and memory must not grow with it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def put(self, feed: Feed) -> int:
        start = self._file.tell()
        for array in feed.values():
            np.save(self._file, array, allow_pickle=False)
        return start

    def get(self, start: int, names: Sequence[str]) -> Feed:
        with self._lock:
            self._file.seek(start)
            return {name: np.load(self._file, allow_pickle=False) for name in names}


def iterable_items(source: Any, specs: Sequence[InputSpec], limit: int | None) -> list[Item]:
    if hasattr(source, "get_next"):
        source = iter(source.get_next, None)
    if isinstance(source, Mapping | str | np.ndarray) or not isinstance(source, Iterable):
        raise QuantkitError(
            f"The data is a {type(source).__name__}. Pass a list or other iterable of dicts of input name to array."
        )
    spool, items = _Spool(), []
    for index, given in enumerate(islice(source, limit)):
        name = f"sample {index}"
        feed = with_batch_axes(as_feed(name, given, specs), specs)
        whole = all(spec.fits(feed[spec.name].shape) for spec in specs)
        items.append(Item(name, partial(spool.get, spool.put(feed), list(feed)), is_row=not whole))
    return items
