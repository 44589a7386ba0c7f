"""What a search works on: a single model, or the parts that generate text together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

from quantkit.core.types import Feed, Runner
from quantkit.data.dataset import Dataset
from quantkit.evaluate.runners import open_quantized
from quantkit.quantize.build import Built, build
from quantkit.quantize.draft import Draft
from quantkit.quantize.job import Job
from quantkit.quantize.plan.assignment import Choice


@dataclass(frozen=True)
class Part:
    job: Job
    draft: Draft
    # What the damage of each rounding is measured on.
    feeds: list[Feed]


@dataclass(frozen=True)
class Subject:
    """A choice holds for the node of that name in every part, as --exclude does."""

    parts: Mapping[str, Part]
    # The whole model, from a way to open each part.
    assemble: Callable[[Callable[[str], Runner]], Runner]
    # Real samples of the whole model, on which its layers can be fitted again.
    data: Dataset | None
    generates: bool

    @property
    def job(self) -> Job:
        """For the scheme and the runtime, which all parts share."""
        return next(iter(self.parts.values())).job

    def jobs(self, choices: Mapping[str, Choice]) -> dict[str, Job]:
        return {name: part.job.reassigned(choices) if choices else part.job for name, part in self.parts.items()}

    def build(self, choices: Mapping[str, Choice], fit_on: Dataset | None) -> dict[str, Built]:
        return {name: build(job, self.parts[name].draft, fit_on) for name, job in self.jobs(choices).items()}

    def runner(self, built: Mapping[str, Built]) -> Runner:
        target, runtime = self.job.scheme.target, self.job.runtime
        return self.assemble(cache(lambda name: open_quantized(built[name].model, target, runtime)))
