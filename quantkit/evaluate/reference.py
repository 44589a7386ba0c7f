"""The reference gives the float model's outputs on a set of samples."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.events import track
from quantkit.core.types import Feed, Outputs, Runner, Sample
from quantkit.data.dataset import Dataset, feeds
from quantkit.runtime.providers import Runtime


class Reference:
    """A reference runs the float model, and keeps up to `memory` bytes of outputs for later comparisons."""

    def __init__(
        self, open_float: Callable[[], Runner], dataset: Dataset, memory: int = 0, runtime: Runtime | None = None
    ) -> None:
        self.open_float = open_float
        self.dataset = dataset
        self.memory = memory
        self.runtime = runtime or Runtime()
        self._remembered: dict[int, Outputs] = {}
        self._tried: dict[int, Outputs] = {}
        self._bytes = 0
        self._runner: Runner | None = None

    @property
    def runner(self) -> Runner:
        self._runner = self._runner or self.open_float()
        return self._runner

    def outputs(self, sample: Sample, feed: Feed) -> Outputs:
        """Return the float model's outputs for a sample, from memory if they were kept."""
        if sample.index in self._remembered:
            return self._remembered[sample.index]
        outputs = self._tried.pop(sample.index, None) or self.runner.run(feed)
        size = sum(map(_bytes_of, outputs.values()))
        if self._bytes + size < self.memory:
            self._bytes += size
            # A copy does not hold on to the session's arena.
            self._remembered[sample.index] = {
                name: output.copy() if isinstance(output, np.ndarray) else output for name, output in outputs.items()
            }
        return outputs

    def try_first(self) -> None:
        """Run the first sample to see that the float model takes it, and hold its outputs until they are asked for."""
        sample, feed = self.first()
        if sample.index not in self._remembered:
            self._tried = {sample.index: self.runner.run(feed)}

    def release(self) -> None:
        """Free the session's copy of the weights; it is opened again if it is needed."""
        self._tried = {}
        self._runner = None

    def first(self) -> tuple[Sample, Feed]:
        """Return the first sample that can be read, with its feed."""
        found = next(feeds(self.dataset.samples), None)
        if found is None:
            raise QuantkitError("None of the samples for checking can be read. Mend or remove them.")
        return found

    def beside(self, runner: Runner, samples: Sequence[Sample]) -> Iterator[tuple[Sample, Feed, Outputs, Outputs]]:
        """Yield each sample with its feed, the float model's outputs and those of `runner`."""
        for sample, feed in feeds(track(samples, "Checking against float", len(samples))):
            yield sample, feed, self.outputs(sample, feed), runner.run(feed)


def _bytes_of(output: Any) -> int:
    return sum(map(_bytes_of, output)) if isinstance(output, list) else getattr(output, "nbytes", 0)
