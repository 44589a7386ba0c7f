"""This module keeps, on disk, a bounded sample of the very rows that matrix products read."""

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
from quantkit.runtime.session import Settings, first_accepted

# GPTQ's Hessian needs a few times as many rows as a wide layer has columns.
_MOST_ROWS = 8192
# A run's largest token is always among its rows, and must not be most of them.
_FEWEST_ROWS_A_RUN = 8
# This many are enough to show how skewed a tensor is.
_SYNTHETIC_ROWS = 128
_LARGEST_INT16 = 32767


class _Store:
    """The store keeps rows as int16 with a scale each, which holds any magnitude in half the space of float32."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._runs: defaultdict[str, list[Callable[[], Feed]]] = defaultdict(list)
        # For each tensor that a stress input reached, this holds the lowest and the highest value of each channel.
        self.extremes: dict[str, Array] = {}

    def widen(self, name: str, rows: Array) -> None:
        """Widen a tensor's per-channel extremes so that they hold these rows."""
        if not len(rows):
            return
        low = rows.min(0)
        high = rows.max(0)
        if name in self.extremes:
            earlier_low, earlier_high = self.extremes[name]
            low = np.minimum(earlier_low, low)
            high = np.maximum(earlier_high, high)
        self.extremes[name] = np.stack([low, high])

    def add(self, name: str, rows: Array) -> None:
        """Write one run's rows to disk, unless they hold NaN or values so large that they must be a mask."""
        peaks = np.maximum(rows.max(1, keepdims=True, initial=1e-30), -rows.min(1, keepdims=True, initial=0))
        steps = peaks / _LARGEST_INT16
        if len(rows) and steps.max() * _LARGEST_INT16 < LARGEST_SIGNAL:
            scaled = rows * (1 / steps)
            qvalues = np.rint(scaled, out=scaled).astype(np.int16)
            self._runs[name].append(self._spool.put({"rows": qvalues, "steps": steps}))

    def sources(self) -> dict[str, RowSource]:
        """Return, for each tensor, a function that reads its rows back as float32."""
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
    """Run the model on the data, and keep an equal share of each sample's rows of these tensors.

    Only the tensors that the first usable stress feed reaches get their extremes, and so can get a fixed range.
    """
    if not tensors:
        return {}
    store = _Store()
    taps = Taps(model, map(name_of, tensors), runtime, label, Settings(plan_memory=False))
    for name, arrays in _first_run(taps, stress).items():
        for array in arrays:
            store.widen(name, _as_rows(array))
    samples = data.subsample(_MOST_ROWS // _FEWEST_ROWS_A_RUN).samples
    rows_per_sample = _MOST_ROWS // len(samples)
    for _, feed in feeds(track(samples, "Calibrating", len(samples))):
        for name, arrays in taps.run(feed).items():
            # A tensor in a loop comes once for each turn.
            most_turns = max(1, rows_per_sample // _FEWEST_ROWS_A_RUN)
            for array in evenly(arrays, most_turns):
                rows = Rows(_as_rows(array))
                if name in store.extremes:
                    store.widen(name, rows.values)
                rows_per_turn = max(rows_per_sample // len(arrays), _FEWEST_ROWS_A_RUN)
                store.add(name, rows.subsample(rows_per_turn).values)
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
    """Return the tapped tensors for the first feed that the model runs on, or nothing if it runs on none."""
    _, tapped = first_accepted(taps.run, feeds) or (None, {})
    return tapped
