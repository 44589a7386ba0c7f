"""A bounded sample of the very rows that matrix products read, kept on disk."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.calibration.statistics import LARGEST_SIGNAL
from quantkit.core.events import track
from quantkit.core.types import Array, Feed
from quantkit.data.dataset import Dataset, feeds
from quantkit.files.spool import Spool
from quantkit.graph.nodes import name_of
from quantkit.graph.taps import Taps
from quantkit.numerics.subsampling import evenly
from quantkit.numerics.tokens import Rows, RowSource
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import RunFailure, Settings

# A few times a wide layer's columns, which is what GPTQ's covariance needs.
_MOST_ROWS = 8192
# A run's largest token is always among its rows, and must not be most of them.
_FEWEST_ROWS_A_RUN = 8
# Enough to show which way a tensor leans.
_SYNTHETIC_ROWS = 128


class _Store:
    """16-bit integers with a scale a row, which hold any magnitude in half the space and convert quickly."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._runs: defaultdict[str, list[Callable[[], Feed]]] = defaultdict(list)
        # For each tensor that was stressed, the lowest and the highest value of each channel.
        self.extremes: dict[str, Array] = {}

    def widen(self, name: str, rows: Array) -> None:
        if len(rows):
            own = np.stack([rows.min(0), rows.max(0)])
            both = np.concatenate([self.extremes.get(name, own), own])
            self.extremes[name] = np.stack([both.min(0), both.max(0)])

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
        extremes = self.extremes.get(name)
        is_usable = extremes is not None and np.abs(extremes).max() < LARGEST_SIGNAL
        return Rows(values, extremes if is_usable else None)


def collect_rows(
    model: ir.Model, tensors: Sequence[ir.Value], data: Dataset, stress: Iterable[Feed], runtime: Runtime, label: str
) -> dict[str, RowSource]:
    """Only the tensors that the first usable stress feed reaches get their extremes, and so can get a fixed range."""
    if not tensors:
        return {}
    store = _Store()
    taps = Taps(model, map(name_of, tensors), runtime, label, Settings(plan_memory=False))
    for name, arrays in _first_run(taps, stress).items():
        for array in arrays:
            store.widen(name, _as_rows(array))
    samples = data.subsample(_MOST_ROWS // _FEWEST_ROWS_A_RUN).samples
    quota = _MOST_ROWS // len(samples)
    for _, feed in feeds(track(samples, "Calibrating", len(samples))):
        for name, arrays in taps.run(feed).items():
            # A tensor in a loop comes once for each turn.
            for array in evenly(arrays, max(1, quota // _FEWEST_ROWS_A_RUN)):
                rows = Rows(_as_rows(array))
                if name in store.extremes:
                    store.widen(name, rows.values)
                store.add(name, rows.subsample(max(quota // len(arrays), _FEWEST_ROWS_A_RUN)).values)
    return store.sources()


def collect_synthetic_rows(
    model: ir.Model, tensors: Sequence[ir.Value], alternatives: Iterable[Feed], runtime: Runtime, label: str
) -> dict[str, RowSource]:
    """Return a few rows of each tensor, from the first of these generated feeds that the model runs on."""
    store = _Store()
    taps = Taps(model, map(name_of, tensors), runtime, label, Settings("none", arena=False))
    for name, arrays in _first_run(taps, alternatives).items():
        for array in arrays[:1]:
            store.add(name, Rows(_as_rows(array)).subsample(_SYNTHETIC_ROWS).values)
    return store.sources()


def _as_rows(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _first_run(taps: Taps, feeds: Iterable[Feed]) -> dict[str, list[Array]]:
    for feed in feeds:
        try:
            return taps.run(feed)
        except RunFailure:
            continue
    return {}
