"""The call sequences of a recording are samples. Any choice among them still runs each of the recorded models."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quantkit.core.types import Feed, Sample
from quantkit.data.dataset import Dataset
from quantkit.data.recording import CallSequence

# A sample holds the calls of its sequence under this key.
CALLS = "quantkit.calls"


@dataclass(frozen=True)
class SequenceLoader:
    """This loads a sequence's calls into an array of objects, since a feed holds only arrays."""

    sequence: CallSequence

    def __call__(self) -> Feed:
        calls = self.sequence.load()
        array = np.empty(len(calls), object)
        array[:] = calls
        return {CALLS: array}


def models_of(sample: Sample) -> frozenset[str]:
    """Return the digests of the models that a sample runs, without reading its arrays."""
    assert isinstance(sample.load, SequenceLoader)
    return frozenset(call.model for call in sample.load.sequence.calls)


class Sequences(Dataset):
    """A program may run one model far less often than another, so a blind choice of samples could pass it over."""

    def subsample(self, count: int) -> Dataset:
        chosen = super().subsample(count)
        return replace(chosen, samples=_with_each_kind(chosen.samples, self.samples))

    def split(self, held_out: int, seed: int) -> tuple[Dataset, Dataset]:
        """Hold out samples so that each kind of sequence is on both sides, or is fitted on if there is only one."""
        _, drawn = super().split(held_out, seed)
        held = {sample.index for sample in drawn.samples}
        for alike in _by_kind(self.samples).values():
            if len(alike) > 1 and not any(sample.index in held for sample in alike):
                held.add(alike[-1].index)
        for alike in _by_kind(self.samples).values():
            if len(held) > 1 and all(sample.index in held for sample in alike):
                held.remove(alike[0].index)
        to_fit = [sample for sample in self.samples if sample.index not in held]
        to_check = [sample for sample in self.samples if sample.index in held]
        return replace(self, samples=to_fit), replace(self, samples=to_check)


def _by_kind(samples: Sequence[Sample]) -> dict[frozenset[str], list[Sample]]:
    """Group the samples by the set of models that they run."""
    groups = defaultdict(list)
    for sample in samples:
        groups[models_of(sample)].append(sample)
    return groups


def _with_each_kind(chosen: Sequence[Sample], available: Sequence[Sample]) -> Sequence[Sample]:
    """Exchange samples of the most frequent kind for one of each kind that is missing, as far as there is room."""
    groups = _by_kind(chosen)
    for kind, alike in _by_kind(available).items():
        most_frequent = max(groups.values(), key=len, default=[])
        if kind not in groups and len(most_frequent) > 1:
            most_frequent.pop()
            groups[kind] = [alike[len(alike) // 2]]
    kept = {sample.index for alike in groups.values() for sample in alike}
    return [sample for sample in available if sample.index in kept]
