"""The float model's outputs on a set of samples."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.events import track
from quantkit.core.types import Feed, Outputs, Runner, Sample
from quantkit.data.dataset import Dataset, feeds
from quantkit.runtime.providers import Runtime


class Reference:
    """Outputs are remembered only as far as `memory` bytes, which pays where many models are compared."""

    def __init__(
        self, open_float: Callable[[], Runner], dataset: Dataset, memory: int = 0, runtime: Runtime | None = None
    ) -> None:
        self.open_float = open_float
        self.dataset = dataset
        self.memory = memory
        self.runtime = runtime or Runtime()
        self._remembered: dict[int, Outputs] = {}
        self._bytes = 0
        self._runner: Runner | None = None

    @property
    def runner(self) -> Runner:
        self._runner = self._runner or self.open_float()
        return self._runner

    def outputs(self, sample: Sample, feed: Feed) -> Outputs:
        if sample.index in self._remembered:
            return self._remembered[sample.index]
        outputs = self.runner.run(feed)
        if self._bytes + (size := sum(map(_bytes_of, outputs.values()))) < self.memory:
            self._bytes += size
            # A copy does not hold on to the session's arena.
            self._remembered[sample.index] = {
                name: each.copy() if isinstance(each, np.ndarray) else each for name, each in outputs.items()
            }
        return outputs

    def release(self) -> None:
        """Free the session's copy of the weights; it is opened again if it is needed."""
        self._runner = None

    def first(self) -> tuple[Sample, Feed]:
        found = next(feeds(self.dataset.samples), None)
        if found is None:
            raise QuantkitError("None of the samples for checking can be read. Mend or remove them.")
        return found

    def beside(self, runner: Runner, samples: Sequence[Sample]) -> Iterator[tuple[Sample, Feed, Outputs, Outputs]]:
        for sample, feed in feeds(track(samples, "Checking", len(samples))):
            yield sample, feed, self.outputs(sample, feed), runner.run(feed)


def _bytes_of(output: Any) -> int:
    return sum(map(_bytes_of, output)) if isinstance(output, list) else getattr(output, "nbytes", 0)
