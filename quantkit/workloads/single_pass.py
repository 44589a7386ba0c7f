"""A model that answers each sample in one run."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Feed, Runner
from quantkit.data.config import DataConfig, SampleKind
from quantkit.data.dataset import Dataset, feeds, open_dataset
from quantkit.data.generated import generated_samples
from quantkit.data.recipe import Preprocessing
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

# Enough to show that the result runs, on more than one input.
_SMOKE_SAMPLES = 2
# For float's outputs on the samples that show its task, so that they are not computed twice.
_REMEMBERED_BYTES = 32 << 20
# Timing takes turns among this many, so that no one sample's shape decides it.
_TIMED_SAMPLES = 16
# A model in a chain may have many calls in each stretch.
_MOST_RECORDED = 1024


class SinglePass(Workload):
    @property
    def _name(self) -> str:
        return next(iter(self.bundle.parts))

    def runners(self, open_part: OpenPart) -> list[Runner]:
        return [open_part(self._name)]

    def open_samples(self, data: DataConfig, recipe: Preprocessing | None = None) -> Dataset | None:
        if data.path and is_recording(data.path):
            return self._recorded(data.path, data)
        return open_dataset(data, facts_of(self.entry, data.input_shape), recipe)

    def _recorded(self, path: Path, data: DataConfig) -> Dataset:
        """Each of its calls is a sample."""
        model, specs = self.entry.digest(), data_specs(self.entry, data.input_shape)
        places = [
            (stretch, place)
            for stretch in recording_of(path, self.bundle).stretches
            for place, call in enumerate(stretch.calls)
            if call.model == model
        ]
        items = [
            Item(f"call {number}", partial(_recorded_feed, *each), is_row=False) for number, each in enumerate(places)
        ]
        return Dataset(batched(limited(items, data.limit, data.seed), specs), kind=SampleKind.RECORDED, unit="call")

    def affordable(self, samples: Dataset) -> Dataset:
        return samples.subsample(_MOST_RECORDED) if samples.kind is SampleKind.RECORDED else samples

    def synthetic_samples(self, open_part: OpenPart, shapes: Shapes, to_fit: bool) -> tuple[Dataset | None, Dataset]:
        specs = data_specs(self.entry, {**shapes, **self.data.input_shape})
        return None, Dataset(generated_samples(specs, _SMOKE_SAMPLES, self.data.seed), real=False)

    def part_feeds(self, samples: Dataset, open_part: OpenPart) -> dict[str, Dataset]:
        return {self._name: samples}

    def evaluator(self, samples: Dataset, config: EvaluationConfig) -> Evaluator:
        reference = Reference(partial(self.open_float, self._name), samples, _REMEMBERED_BYTES, self.runtime)
        facts = facts_of(self.entry, self.data.input_shape)
        evaluator = open_evaluator(reference, facts, config, find_rankings(self.entry.model))
        reference.memory = 0
        return evaluator

    def phases(self, open_part: Callable[[str], Session], samples: Dataset | None, batch: int | None) -> list[Phase]:
        some = samples or self.synthetic_samples(open_part, {}, to_fit=False)[1].subsample(1)
        timed = [feed for _, feed in feeds(some.subsample(_TIMED_SAMPLES).samples)]
        free = {spec.name for spec in input_specs(self.entry.model) if spec.shape is None or spec.shape[:1] == (None,)}
        batched = (array for name, array in timed[0].items() if name in free or not free)
        own_batch = next((len(array) for array in batched if array.ndim), 1)
        if not free and batch not in (None, own_batch):
            raise QuantkitError(
                f"{self.entry.label}: has a fixed batch of {own_batch}, so --batch-size {batch} cannot run. "
                "Export it with a dynamic batch."
            )
        if batch:
            timed = [
                feed | {name: np.resize(feed[name], (batch, *feed[name].shape[1:])) for name in free} for feed in timed
            ]
        session = open_part(self._name)
        return [Phase(None, [session.bound(feed) for feed in timed], batch or own_batch, batch or own_batch, timed[0])]


def _recorded_feed(stretch: CallSequence, place: int) -> Feed:
    return {name: each.array for name, each in stretch.load()[place].inputs.items() if each.array is not None}
