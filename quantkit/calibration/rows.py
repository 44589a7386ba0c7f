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
MOST_ROWS = 8192
# A run's largest token is always among its rows, and must not be most of them.
_FEWEST_ROWS_A_RUN = 8
# This many are enough to show how skewed a tensor is.
_SYNTHETIC_ROWS = 128
_LARGEST_INT16 = 32767
_ALL = slice(None)


class RowStore:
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

    def widen_by_stress(self, taps: Taps, stress: Iterable[Feed]) -> None:
        """Give extremes to the tensors that the first usable stress feed reaches."""
        for name, arrays in _first_run(taps, stress).items():
            for array in arrays:
                self.widen(name, as_rows(array))

    def add_share(self, tapped: dict[str, list[Array]], count: int) -> None:
        """Keep about `count` rows of each tensor of one run. All its rows widen the extremes, where there are any."""
        for name, arrays in tapped.items():
            # A tensor in a loop comes once for each turn.
            most_turns = max(1, count // _FEWEST_ROWS_A_RUN)
            for array in evenly(arrays, most_turns):
                rows = Rows(as_rows(array))
                if name in self.extremes:
                    self.widen(name, rows.values)
                rows_per_turn = max(count // len(arrays), _FEWEST_ROWS_A_RUN)
                self.add(name, rows.subsample(rows_per_turn).values)

    def add(self, name: str, rows: Array) -> bool:
        """Write one run's rows to disk, and return whether they were written.

        They are left out if they hold NaN, or values so large that they must be a mask.
        """
        peaks = np.maximum(rows.max(1, keepdims=True, initial=1e-30), -rows.min(1, keepdims=True, initial=0))
        steps = peaks / _LARGEST_INT16
        is_signal = len(rows) > 0 and steps.max() * _LARGEST_INT16 < LARGEST_SIGNAL
        if not is_signal:
            return False
        scaled = rows * (1 / steps)
        qvalues = np.rint(scaled, out=scaled).astype(np.int16)
        self._runs[name].append(self._spool.put({"rows": qvalues, "steps": steps}))
        return True

    def sources(self) -> dict[str, RowSource]:
        """Return, for each tensor, a function that reads its rows back as float32."""
        return {name: partial(self._read, name) for name in self._runs}

    def sources_at(self, places: Array) -> dict[str, RowSource]:
        """Return the sources of each tensor's rows at these places alone, and widen any extremes by those rows."""
        for name in self._runs.keys() & self.extremes.keys():
            self.widen(name, self._read(name, places).values)
        return {name: partial(self._read, name, places) for name in self._runs}

    def _read(self, name: str, places: Array | slice = _ALL) -> Rows:
        runs = [load() for load in self._runs[name]]
        qvalues = np.concatenate([run["rows"] for run in runs])[places]
        steps = np.concatenate([run["steps"] for run in runs])[places]
        values = np.multiply(qvalues, steps, dtype=np.float32)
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
    store = RowStore()
    taps = Taps(model, map(name_of, tensors), runtime, label, Settings(plan_memory=False))
    store.widen_by_stress(taps, stress)
    samples = data.subsample(MOST_ROWS // _FEWEST_ROWS_A_RUN).samples
    for _, feed in feeds(track(samples, "Calibrating", len(samples))):
        store.add_share(taps.run(feed), rows_for_each_sample(len(samples)))
    return store.sources()


def collect_synthetic_rows(
    model: ir.Model, tensors: Sequence[ir.Value], alternatives: Iterable[Feed], runtime: Runtime, label: str
) -> dict[str, RowSource]:
    """Return a few rows of each tensor, from the first of these generated feeds that the model runs on."""
    store = RowStore()
    taps = Taps(model, map(name_of, tensors), runtime, label, Settings("none", arena=False))
    for name, arrays in _first_run(taps, alternatives).items():
        for array in arrays[:1]:
            store.add(name, Rows(as_rows(array)).subsample(_SYNTHETIC_ROWS).values)
    return store.sources()


def rows_for_each_sample(samples: int) -> int:
    """Return how many rows of a tensor are kept from each of this many samples."""
    return MOST_ROWS // samples


def as_rows(array: Array) -> Array:
    """Flatten all the axes but the last, so that each token is a row."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def _first_run(taps: Taps, feeds: Iterable[Feed]) -> dict[str, list[Array]]:
    """Return the tapped tensors for the first feed that the model runs on, or nothing if it runs on none."""
    _, tapped = first_accepted(taps.run, feeds) or (None, {})
    return tapped
