"""A folder that was calibrated on a recording can be quantized without that recording, from the stored ranges."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from quantkit.core.errors import UsageError
from quantkit.core.types import Feed, Runner, Sample
from quantkit.data.config import DataConfig
from quantkit.data.dataset import Dataset
from quantkit.data.generated import generated_samples
from quantkit.data.preprocessing import Preprocessing
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.evaluator import Evaluator
from quantkit.evaluate.parts import output_name, outputs_of, part_sample
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.runners import unseeded
from quantkit.evaluate.speed import TimedRun
from quantkit.graph.nodes import input_specs
from quantkit.options.catalog import Shapes
from quantkit.runtime.session import Session
from quantkit.workloads.bundle import data_specs
from quantkit.workloads.workload import OpenPart, Phase, Workload

# This many are enough to show that the result runs, on more than one input.
_SMOKE_SAMPLES = 2


class SeparateParts(Workload):
    """Nothing says how these parts feed each other, so each runs by itself, on generated inputs."""

    is_one_run = False

    def runners(self, open_part: OpenPart) -> list[Runner]:
        return [_EachPart(list(self.bundle.parts), cache(open_part))]

    def open_samples(self, data: DataConfig, preprocessing: Preprocessing | None = None) -> Dataset | None:
        assert not data.is_given, "samples come with a workload that knows how to feed them"
        return None

    def synthetic_samples(
        self, open_part: OpenPart, shapes: Shapes, to_fit: bool, varied: bool = False
    ) -> tuple[Dataset | None, Dataset]:
        """Return samples that hold random inputs for every part. Stored shapes do not say whose they are."""
        asked = self.data.input_shape
        unused = set(asked)
        by_part = {}
        for name, part in self.bundle.parts.items():
            own = {spec.name: asked[spec.name] for spec in input_specs(part.model) if spec.name in asked}
            unused -= own.keys()
            by_part[name] = generated_samples(data_specs(part, own), _SMOKE_SAMPLES, self.data.seed)
        if unused:
            raise UsageError(f"--input-shape: no model of {self.bundle.label} has the input {min(unused)!r}.")
        samples = []
        for alike in zip(*by_part.values(), strict=True):
            samples.append(replace(alike[0], load=partial(_load_together, dict(zip(by_part, alike, strict=True)))))
        return None, Dataset(samples, real=False)

    def part_feeds(self, samples: Dataset, open_part: OpenPart) -> dict[str, Dataset]:
        datasets = {}
        for name in self.bundle.parts:
            own = [part_sample(name, sample, _inputs_of) for sample in samples.samples]
            datasets[name] = replace(samples, samples=own)
        return datasets

    def evaluator(self, samples: Dataset, config: EvaluationConfig) -> Evaluator:
        return Evaluator(Reference(lambda: self.runner(self.open_float), samples, runtime=self.runtime), config)

    def phases(self, open_part: Callable[[str], Session], samples: Dataset | None, batch: int | None) -> list[Phase]:
        raise AssertionError("`bench` times such a folder only on a recording")


def _load_together(samples: Mapping[str, Sample]) -> Feed:
    """Load a sample of each part into one feed."""
    feed = {}
    for part, sample in samples.items():
        for name, array in (sample.load() or {}).items():
            feed[output_name(part, name)] = array
    return feed


def _inputs_of(part: str, feed: Feed) -> Feed:
    """Pick one part's inputs from a sample, in which they are named as its outputs would be."""
    return dict(outputs_of(part, feed))


@dataclass(frozen=True)
class _EachPart:
    """This runner runs each part once."""

    names: Sequence[str]
    open_part: OpenPart

    def run(self, feed: Feed) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for part in self.names:
            outputs = self.open_part(part).run(_inputs_of(part, feed))
            results |= {output_name(part, name): output for name, output in outputs.items()}
        return results

    def timed_run(self, feed: Feed) -> TimedRun:
        runner = replace(self, open_part=lambda name: unseeded(self.open_part(name)))
        return TimedRun(partial(runner.run, feed), "one run of each model on generated inputs")
