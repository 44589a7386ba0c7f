"""A bounded sample of the very rows that matrix products read, kept on disk."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.calibration.statistics import LARGEST_SIGNAL
from quantkit.core.events import track
from quantkit.core.numerics.tokens import Rows, RowSource
from quantkit.core.spool import Spool
from quantkit.core.types import Array, Feed, Sample
from quantkit.graph.nodes import name_of
from quantkit.graph.taps import Taps
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Settings

_MOST_ROWS, _FEWEST_ROWS_A_RUN = 8192, 192


class _Store:
    """Half floats with a scale a row, which hold any magnitude in half the space."""

    def __init__(self) -> None:
        self._spool, self._runs = Spool(), defaultdict[str, list[Callable[[], Feed]]](list)
        self._counts: Counter[str] = Counter()

    def add(self, name: str, rows: Array) -> None:
        peaks = np.abs(rows).max(1, keepdims=True, initial=1e-30)
        if len(rows) and self._counts[name] < _MOST_ROWS and peaks.max() < LARGEST_SIGNAL:
            self._counts[name] += len(rows)
            self._runs[name].append(self._spool.put({"rows": (rows / peaks).astype(np.float16), "peaks": peaks}))

    def sources(self) -> dict[str, RowSource]:
        return {name: partial(self._read, name) for name in self._runs}

    def _read(self, name: str) -> Rows:
        runs = (load() for load in self._runs[name])
        return Rows.joined([Rows(run["rows"] * run["peaks"], np.zeros(1, int)) for run in runs])


def collect_rows(
    model: ir.Model, tensors: Sequence[ir.Value], samples: Sequence[Sample], runtime: Runtime, label: str
) -> dict[str, RowSource]:
    if not tensors:
        return {}
    store, taps = _Store(), Taps(model, map(name_of, tensors), runtime, label, Settings(plan_memory=False))
    quota = max(_FEWEST_ROWS_A_RUN, _MOST_ROWS // len(samples))
    for sample in track(samples, "Calibrating", len(samples)):
        feed = sample.load()
        for name, arrays in taps.run(feed).items() if feed is not None else ():
            for rows in (array.reshape(-1, array.shape[-1]) for array in arrays):
                # An even spread that starts with the first token, which is often the largest.
                store.add(name, rows[np.arange(min(quota, len(rows))) * len(rows) // max(min(quota, len(rows)), 1)])
    return store.sources()
