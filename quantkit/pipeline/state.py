"""What every step takes and gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from quantkit.backend.context import ModelContext
from quantkit.backend.draft import Draft
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.scheme import Scheme
from quantkit.core.types import Runner
from quantkit.data.dataset import Dataset
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.runners import open_quantized, open_runner
from quantkit.options.catalog import Effort, Loader
from quantkit.pipeline.build import Built, Solved, build, planned_for, solve
from quantkit.pipeline.ranges import Ranges
from quantkit.report.models import Fitting, Repair, Rounding
from quantkit.workloads.samples import GivenSamples, Samples
from quantkit.workloads.workload import Workload


@dataclass(frozen=True)
class TuningConfig:
    """Which steps run, and what they go by."""

    ranges: Ranges
    given: GivenSamples
    evaluation: EvaluationConfig
    # Whether the samples fit the model, and do not only check it.
    fits: bool
    fuses: bool = True
    repairs: bool = False
    rescues: bool = False
    effort: Effort = "default"
    search: bool = False
    max_float: float | None = None
    plan: Path | None = None
    loader: Loader | None = None


@dataclass(frozen=True)
class Part:
    context: ModelContext
    measured: Draft | None = None
    # The model of the context's assignment, once a step has needed it.
    built: Built | None = None
    # That model, loaded, where several steps in a row run it.
    session: Runner | None = None

    @property
    def draft(self) -> Draft:
        assert self.measured is not None, "this step belongs after calibration"
        return self.measured

    def reassigned(self, choices: Mapping[str, Choice]) -> "Part":
        return Part(self.context.reassigned(choices), self.measured) if choices else self

    def replanned(self) -> "Part":
        """With a draft that has the plan of its own assignment."""
        return replace(self, measured=planned_for(self.context, self.draft))


# For each part, by the names of its nodes.
Choices = Mapping[str, Mapping[str, Choice]]


@dataclass(frozen=True)
class State:
    workload: Workload
    config: TuningConfig
    parts: Mapping[str, Part]
    # What the summary says of the steps.
    fitting: Fitting
    drawn: Samples | None = None
    rounding: Rounding = "default"
    repair: Repair | None = None

    def solve(self, part: Part) -> Solved:
        return solve(part.context, part.draft)

    @property
    def samples(self) -> Samples:
        assert self.drawn is not None, "this step belongs after the samples are drawn"
        return self.drawn

    @property
    def scheme(self) -> Scheme:
        return next(iter(self.parts.values())).context.scheme

    def reporting(self, **facts: Any) -> "State":
        return replace(self, fitting=replace(self.fitting, **facts))

    def reassigned(self, choices: Choices) -> "State":
        return replace(self, parts={name: part.reassigned(choices.get(name, {})) for name, part in self.parts.items()})

    def open_float(self, name: str) -> Runner:
        """A part as the steps so far have left it."""
        context = self.parts[name].context
        return open_runner(context.base, context.runtime, context.source.label)

    def open_built(self, name: str) -> Runner:
        part = self.parts[name]
        assert part.built is not None
        return part.session or open_quantized(part.built.model, part.context.scheme.target, part.context.runtime)

    def runner(self) -> Runner:
        """The quantized model, from end to end."""
        return self.workload.runner(self.open_built)

    def built(self) -> "State":
        """With a model for each part."""
        parts = {
            name: replace(part, built=part.built or build(part.context, part.draft))
            for name, part in self.parts.items()
        }
        return replace(self, parts=parts)

    def opened(self) -> "State":
        """With each part's model loaded, and kept so until it changes."""
        parts = {name: replace(part, session=self.open_built(name)) for name, part in self.parts.items()}
        return replace(self, parts=parts)

    def refitted(self, samples: Dataset, rounding: Rounding) -> "State":
        """With each part built again, and fitted layer by layer on these samples."""
        fed = self.workload.part_feeds(samples, cache(self.open_float))
        real = {name: feeds for name, feeds in fed.items() if feeds.real}
        parts = {
            name: Part(part.context, part.measured, build(part.context, part.draft, real.get(name)))
            for name, part in self.parts.items()
        }
        return replace(self, parts=parts, rounding=rounding)
