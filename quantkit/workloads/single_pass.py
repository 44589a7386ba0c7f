"""Most models answer each sample in one run of one part, and so have this workload."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Feed, InputSpec, Runner
from quantkit.data.config import DataConfig, SampleKind
from quantkit.data.dataset import Dataset, feeds, open_dataset
from quantkit.data.generated import generated_samples
from quantkit.data.preprocessing import Preprocessing
from quantkit.data.recording import CallSequence, is_recording
from quantkit.data.samples import Item, batched, limited
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.evaluator import Evaluator, open_evaluator
from quantkit.evaluate.ranked_rows import find_rankings
from quantkit.evaluate.reference import Reference
from quantkit.graph.nodes import input_specs
from quantkit.options.catalog import Shapes
from quantkit.runtime.session import Session
from quantkit.workloads.bundle import data_specs, facts_of, recording_of
from quantkit.workloads.workload import OpenPart, Phase, Workload

# This many are enough to show that the result runs, on more than one input.
_SMOKE_SAMPLES = 2
# The float outputs from which the task is detected are cached up to this size, so that they are not computed twice.
_REMEMBERED_BYTES = 32 << 20
# Timing takes turns among this many, so that no one sample's shape decides it.
_TIMED_SAMPLES = 16
# A model that ran among others may have many calls in each recorded sequence, so only this many are read.
_MOST_RECORDED = 1024


class SinglePass(Workload):
    """This workload has one part, and feeds it each sample as it is."""

    @property
    def _name(self) -> str:
        """Return the name of the only part."""
        return next(iter(self.bundle.parts))

    def runners(self, open_part: OpenPart) -> list[Runner]:
        return [open_part(self._name)]

    def open_samples(self, data: DataConfig, preprocessing: Preprocessing | None = None) -> Dataset | None:
        if data.path and is_recording(data.path):
            return self._recorded(data.path, data)
        return open_dataset(data, facts_of(self.entry, data.input_shape), preprocessing)

    def _recorded(self, path: Path, data: DataConfig) -> Dataset:
        """Return a sample for each call of this model in a recording."""
        model = self.entry.digest()
        specs = data_specs(self.entry, data.input_shape)
        items: list[Item] = []
        for sequence in recording_of(path, self.bundle).sequences:
            for index, call in enumerate(sequence.calls):
                if call.model == model:
                    items.append(Item(f"call {len(items)}", partial(_recorded_feed, sequence, index), is_row=False))
        return Dataset(batched(limited(items, data.limit, data.seed), specs), kind=SampleKind.RECORDED, unit="call")

    def affordable(self, samples: Dataset) -> Dataset:
        return samples.subsample(_MOST_RECORDED) if samples.kind is SampleKind.RECORDED else samples

    def synthetic_samples(
        self, open_part: OpenPart, shapes: Shapes, to_fit: bool, varied: bool = False
    ) -> tuple[Dataset | None, Dataset]:
        """Return random inputs, which show that a model runs but are no use for fitting."""
        specs = data_specs(self.entry, {**shapes, **self.data.input_shape})
        return None, Dataset(generated_samples(specs, _SMOKE_SAMPLES, self.data.seed), real=False)

    def part_feeds(self, samples: Dataset, open_part: OpenPart) -> dict[str, Dataset]:
        return {self._name: samples}

    def evaluator(self, samples: Dataset, config: EvaluationConfig) -> Evaluator:
        reference = Reference(partial(self.open_float, self._name), samples, _REMEMBERED_BYTES, self.runtime)
        facts = facts_of(self.entry, self.data.input_shape)
        evaluator = open_evaluator(reference, facts, config, find_rankings(self.entry.model))
        # The task is known at this point, so no further outputs need to be cached.
        reference.memory = 0
        return evaluator

    def phases(self, open_part: Callable[[str], Session], samples: Dataset | None, batch: int | None) -> list[Phase]:
        """Return one phase, which runs a few samples in turn. Their rows are repeated or cut to fill `batch`."""
        samples = samples or self.synthetic_samples(open_part, {}, to_fit=False)[1].subsample(1)
        timed = [feed for _, feed in feeds(samples.subsample(_TIMED_SAMPLES).samples)]
        dynamic_inputs = {spec.name for spec in input_specs(self.entry.model) if _has_dynamic_batch(spec)}
        own_batch = _batch_size(timed[0], dynamic_inputs)
        if not dynamic_inputs and batch not in (None, own_batch):
            raise QuantkitError(
                f"{self.entry.label}: has a fixed batch of {own_batch}, so --batch-size {batch} cannot run. "
                "Export it with a dynamic batch."
            )
        if batch:
            timed = [_resized(feed, dynamic_inputs, batch) for feed in timed]
        session = open_part(self._name)
        rows = batch or own_batch
        return [Phase(None, [session.bound(feed) for feed in timed], count=rows, batch=rows, feed=timed[0])]


def _has_dynamic_batch(spec: InputSpec) -> bool:
    return spec.shape is None or spec.shape[:1] == (None,)


def _batch_size(feed: Feed, dynamic_inputs: set[str]) -> int:
    """Return the length of the first input with a dynamic batch, or of the first input if there are none."""
    for name, array in feed.items():
        if (name in dynamic_inputs or not dynamic_inputs) and array.ndim:
            return len(array)
    return 1


def _resized(feed: Feed, names: set[str], batch: int) -> Feed:
    """Return a feed in which the named inputs have `batch` rows, by repeating or dropping rows."""
    return feed | {name: np.resize(feed[name], (batch, *feed[name].shape[1:])) for name in names}


def _recorded_feed(sequence: CallSequence, index: int) -> Feed:
    """Read the stored inputs of one call of a sequence."""
    call = sequence.load()[index]
    return {name: given.array for name, given in call.inputs.items() if given.array is not None}
