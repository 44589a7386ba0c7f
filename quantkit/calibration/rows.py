"""A bounded sample of the very rows that matrix products read, kept on disk."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.calibration.statistics import LARGEST_SIGNAL
from quantkit.core.events import track
from quantkit.core.numerics.tokens import Rows, RowSource
from quantkit.core.spool import Spool
from quantkit.core.spread import evenly
from quantkit.core.types import Array, Feed
from quantkit.data.dataset import Dataset, feeds
from quantkit.graph.nodes import name_of
from quantkit.graph.taps import Taps
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Settings

# A few times a wide layer's columns, which is what GPTQ's covariance needs.
_MOST_ROWS = 8192
# A run's largest token is always among its rows, and must not be most of them.
_FEWEST_ROWS_A_RUN = 8


class _Store:
    """16-bit integers with a scale a row, which hold any magnitude in half the space and convert quickly."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._runs: defaultdict[str, list[Callable[[], Feed]]] = defaultdict(list)

    def add(self, name: str, rows: Array) -> None:
        steps = np.maximum(rows.max(1, keepdims=True, initial=1e-30), -rows.min(1, keepdims=True, initial=0)) / 32767
        if len(rows) and steps.max() * 32767 < LARGEST_SIGNAL:
            scaled = rows * (1 / steps)
            self._runs[name].append(
                self._spool.put({"rows": np.rint(scaled, out=scaled).astype(np.int16), "steps": steps})
            )

    def sources(self) -> dict[str, RowSource]:
        return {name: partial(self._read, name) for name in self._runs}

    def _read(self, name: str) -> Rows:
        runs = [load() for load in self._runs[name]]
        values = np.concatenate([run["rows"] for run in runs], dtype=np.float32)
        values *= np.concatenate([run["steps"] for run in runs])
        return Rows(values)


def collect_rows(
    model: ir.Model, tensors: Sequence[ir.Value], data: Dataset, runtime: Runtime, label: str
) -> dict[str, RowSource]:
    if not tensors:
        return {}
    store = _Store()
    taps = Taps(model, map(name_of, tensors), runtime, label, Settings(plan_memory=False))
    samples = data.spread(_MOST_ROWS // _FEWEST_ROWS_A_RUN).samples
    quota = _MOST_ROWS // len(samples)
    for _, feed in feeds(track(samples, "Calibrating", len(samples))):
        for name, arrays in taps.run(feed).items():
            # A tensor in a loop comes once for each turn.
            for array in evenly(arrays, max(1, quota // _FEWEST_ROWS_A_RUN)):
                rows = Rows(array.reshape(math.prod(array.shape[:-1]), array.shape[-1]))
                store.add(name, rows.spread(max(quota // len(arrays), _FEWEST_ROWS_A_RUN)).values)
    return store.sources()
