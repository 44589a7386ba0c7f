"""Let the chains of one folder share their encoder's runs, since they all start with the same encoder."""

from functools import cache
from typing import Any

from quantkit.core.types import Feed
from quantkit.data.dataset import feed_digest
from quantkit.workloads.workload import OpenPart

# This holds the states of about thirty clips for the smallest Whisper, and of the eight usual ones for the largest.
_MOST_KEPT_BYTES = 64 << 20


class KeepingEncoder:
    """This encoder is the first chain's. It always runs, so it can be timed, and it keeps its outputs."""

    def __init__(self, name: str, open_part: OpenPart) -> None:
        self._name = name
        self._open = cache(open_part)
        self._kept: dict[bytes, dict[str, Any]] = {}
        self._kept_bytes = 0

    def run(self, feed: Feed) -> dict[str, Any]:
        outputs = self._open(self._name).run(feed)
        self._kept_bytes += sum(output.nbytes for output in outputs.values())
        if self._kept_bytes <= _MOST_KEPT_BYTES:
            self._kept[feed_digest(feed)] = outputs
        return outputs

    def recall(self, feed: Feed) -> dict[str, Any]:
        """Return the outputs that were kept for this feed, or else run it."""
        return self._kept.get(feed_digest(feed)) or self._open(self._name).run(feed)


class RecallingEncoder:
    """This encoder is a later chain's. It runs only on the feeds whose outputs the first chain has not kept."""

    def __init__(self, first: KeepingEncoder) -> None:
        self._first = first

    def run(self, feed: Feed) -> dict[str, Any]:
        return self._first.recall(feed)
