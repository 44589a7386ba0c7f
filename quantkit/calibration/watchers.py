"""Keep the rows of a part's layer inputs while samples are drawn, so that calibration need not run them again.

A watcher stands in for the float part. Afterwards it is shown the feeds to calibrate on, and gives rows only if it has
seen just those.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.calibration.rows import MOST_ROWS, RowStore, as_rows, rows_for_each_sample
from quantkit.core.types import Array, Feed
from quantkit.data.dataset import Dataset, feed_digest, feeds
from quantkit.data.generated import is_cache
from quantkit.graph.nodes import name_of
from quantkit.graph.taps import Taps
from quantkit.numerics.tokens import RowSource
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Settings

# Sampled texts to check on are watched too. Past this many rows, only a share is wanted, which a later run takes.
_MOST_WATCHED_ROWS = 2 * MOST_ROWS


class Watcher(ABC):
    """A watcher runs a float part, and stores rows of these tensors as it does."""

    def __init__(self, model: ir.Model, tensors: Sequence[ir.Value], runtime: Runtime, label: str) -> None:
        self._names = [name_of(value) for value in tensors]
        self._taps = Taps(model, self._names, runtime, label, Settings(plan_memory=False), with_outputs=True)
        self._store = RowStore()

    def run(self, feed: Feed) -> dict[str, Any]:
        outputs, tapped = self._taps.run_with_outputs(feed)
        self._keep(feed, tapped)
        return outputs

    @abstractmethod
    def _keep(self, feed: Feed, tapped: dict[str, list[Array]]) -> None:
        """Store the rows of one run."""

    @abstractmethod
    def rows_for(self, data: Dataset, stress: Iterable[Feed]) -> dict[str, RowSource]:
        """Return each tensor's rows on these feeds, or nothing if the runs that were watched do not cover them."""


class FeedWatcher(Watcher):
    """This watcher is for a part that first runs once on each of `count` samples to fit on, as an encoder does."""

    def __init__(self, model: ir.Model, tensors: Sequence[ir.Value], count: int, runtime: Runtime, label: str) -> None:
        super().__init__(model, tensors, runtime, label)
        self._count = count
        self._digests: list[bytes] = []

    def _keep(self, feed: Feed, tapped: dict[str, list[Array]]) -> None:
        if len(self._digests) < self._count:
            self._digests.append(feed_digest(feed))
            self._store.add_share(tapped, rows_for_each_sample(self._count))

    def rows_for(self, data: Dataset, stress: Iterable[Feed]) -> dict[str, RowSource]:
        digests = [feed_digest(feed) for _, feed in feeds(data.samples)]
        # The extremes that a stress feed asks for need every row, and only a share of them was kept.
        if any(stress) or len(digests) != self._count or digests != self._digests:
            return {}
        return self._store.sources()


class SamplingWatcher(Watcher):
    """This watcher is for a decoder that writes batches of texts through its cache.

    A causal decoder computes the same rows for a token whether it reads its text at once or step by step.
    """

    def __init__(self, model: ir.Model, tensors: Sequence[ir.Value], runtime: Runtime, label: str) -> None:
        super().__init__(model, tensors, runtime, label)
        # Each batch is a list of steps. A step has its tokens, and the place of each among the stored rows.
        self._batches: list[list[tuple[Array, Array]]] = []
        self._row_count = 0
        self._has_every_row = True

    def _keep(self, feed: Feed, tapped: dict[str, list[Array]]) -> None:
        tokens = feed["input_ids"]
        has_row_for_each_token = all(_has_row_for_each(tokens, tapped.get(name, ())) for name in self._names)
        if not has_row_for_each_token or self._row_count + tokens.size > _MOST_WATCHED_ROWS:
            self._has_every_row = False
        if not self._has_every_row:
            return
        has_empty_cache = any(is_cache(name) and not array.size for name, array in feed.items())
        if has_empty_cache or not self._batches:
            self._batches.append([])
        places = self._row_count + np.arange(tokens.size).reshape(tokens.shape)
        self._batches[-1].append((tokens, places))
        self._row_count += tokens.size
        for name in self._names:
            self._has_every_row &= self._store.add(name, as_rows(tapped[name][0]))

    def rows_for(self, data: Dataset, stress: Iterable[Feed]) -> dict[str, RowSource]:
        if not self._has_every_row:
            return {}
        places_by_text = self._places_by_text()
        most_rows = rows_for_each_sample(len(data.samples))
        places = []
        for _, feed in feeds(data.samples):
            text = tuple(feed["input_ids"].ravel().tolist())
            if text not in places_by_text or len(text) > most_rows:
                return {}
            places.append(places_by_text[text])
        self._store.widen_by_stress(self._taps, stress)
        return self._store.sources_at(np.concatenate(places))

    def _places_by_text(self) -> dict[tuple[int, ...], Array]:
        """Return, for each text that the decoder has read, where its rows lie among those that were stored."""
        places_by_text = {}
        for steps in self._batches:
            texts = np.hstack([tokens for tokens, _ in steps])
            text_places = np.hstack([places for _, places in steps])
            for text, places in zip(texts, text_places, strict=True):
                places_by_text[tuple(text.tolist())] = places
        return places_by_text


def _has_row_for_each(tokens: Array, arrays: Sequence[Array]) -> bool:
    """Return whether a tensor was computed once, as [batch, tokens, channels]. An expert of a mixture has fewer."""
    return len(arrays) == 1 and arrays[0].shape[:-1] == tokens.shape
