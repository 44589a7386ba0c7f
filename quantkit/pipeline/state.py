"""The state is what each run algorithm takes and gives back. It is never changed in place."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import onnx_ir as ir

from quantkit.backend.context import ModelContext
from quantkit.backend.draft import Draft
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.scheme import Form, Scheme
from quantkit.core.types import Runner
from quantkit.data.dataset import Dataset
from quantkit.evaluate.runners import open_quantized, open_runner
from quantkit.graph.save import saved_size
from quantkit.passes.fusion.fuse import with_fixed_sizes
from quantkit.pipeline.build import Builder, Built, Solved, planned_for
from quantkit.pipeline.config import PipelineConfig
from quantkit.report.models import Fitting, Repair, Rounding
from quantkit.workloads.race import Lap
from quantkit.workloads.samples import Samples
from quantkit.workloads.workload import Workload


@dataclass(frozen=True)
class Part:
    """A part is one ONNX file of the model, such as an encoder, at some stage of its quantization."""

    context: ModelContext
    # Calibration sets this.
    measured: Draft | None = None
    # This is the model of the context's assignment, once an algorithm has needed it.
    built: Built | None = None
    # This is that model, loaded, where several algorithms in a row run it.
    session: Runner | None = None

    @property
    def draft(self) -> Draft:
        assert self.measured is not None, "this step belongs after calibration"
        return self.measured

    @cached_property
    def base_with_fixed_sizes(self) -> ir.Model:
        """Return the float model with its shape arithmetic folded, or that model itself if nothing folds."""
        return with_fixed_sizes(self.context.base)

    def reassigned(self, choices: Mapping[str, Choice]) -> "Part":
        """Return the part with these precisions for some nodes, and without the model that was built before."""
        if not choices:
            return self
        return Part(self.context.reassigned(choices), self.measured)

    def switched_to(self, form: Form) -> "Part":
        """Return the part under another of its schemes, with the statistics that it has."""
        if form == self.context.scheme.kind:
            return self
        # What SmoothQuant chose for one scheme's layers does not suit another's.
        measured = replace(self.measured, smoothings={}) if self.measured else None
        return Part(self.context.switched_to(form), measured)

    def replanned(self) -> "Part":
        """Return the part with a draft whose plan is that of the part's assignment, if it has a draft yet."""
        return replace(self, measured=planned_for(self.context, self.measured)) if self.measured else self


# These are keyed by the name of a part, and then by that of a node.
Choices = Mapping[str, Mapping[str, Choice]]


@dataclass(frozen=True)
class State:
    """The state holds a run's parts and samples, as the algorithms so far have left them."""

    workload: Workload
    config: PipelineConfig
    builder: Builder
    parts: Mapping[str, Part]
    # Algorithms add to this through `reporting`, and none reads it.
    _facts: Fitting
    drawn: Samples | None = None
    # This says which samples, if any, the weights are reconstructed on. A saved plan records it.
    rounding: Rounding = "default"
    # These are the nodes that were given more precision unasked, and what that gained.
    repair: Repair | None = None
    # This is the built model's timing, where a search has measured it.
    lap: Lap | None = None

    @property
    def samples(self) -> Samples:
        assert self.drawn is not None, "this step belongs after the samples are drawn"
        return self.drawn

    @property
    def scheme(self) -> Scheme:
        """Return the first part's scheme. All the parts have its target."""
        return self.schemes[0]

    @property
    def schemes(self) -> list[Scheme]:
        return [part.context.scheme for part in self.parts.values()]

    @property
    def forms(self) -> list[Form]:
        """Return the forms of the schemes that the run chooses from. The parts are calibrated for the first."""
        context = next(iter(self.parts.values())).context
        return list(context.alternatives) or [context.scheme.kind]

    @property
    def plans(self) -> list[Plan]:
        """Return each part's latest plan. Before calibration, that takes every tensor to have a usable range."""
        return [part.measured.plan if part.measured else part.context.plan() for part in self.parts.values()]

    @property
    def has_calibrated_layers(self) -> bool:
        """Return whether any layer runs on integers with static quantization parameters."""
        return any(plan.integer_layers() for plan in self.plans)

    @property
    def fits_layers_on_rows(self) -> bool:
        """Return whether any layer is fitted on rows of its input, and there are real samples to give those."""
        has_samples = self.config.fits and self.workload.has_real_samples
        return has_samples and any(plan.fitted_on_rows() for plan in self.plans)

    def reporting(self, **facts: Any) -> "State":
        """Return the state with these fields of the report set."""
        return replace(self, _facts=replace(self._facts, **facts))

    def report(self) -> Fitting:
        """Return what the summary says of the algorithms, once they have all run."""
        steps: Counter[str] = Counter()
        for part in self.parts.values():
            if part.built:
                steps.update(part.built.steps)
        return replace(self._facts, steps=dict(steps), repair=self.repair)

    def reassigned(self, choices: Choices) -> "State":
        """Return the state with these precisions for some nodes. The parts that change have to be built again."""
        return replace(self, parts={name: part.reassigned(choices.get(name, {})) for name, part in self.parts.items()})

    def replanned(self) -> "State":
        """Return the state with a plan for each part's present scheme and assignment."""
        return replace(self, parts={name: part.replanned() for name, part in self.parts.items()})

    def switched_to(self, form: Form) -> "State":
        """Return the state with every part under another of its schemes."""
        return replace(self, parts={name: part.switched_to(form) for name, part in self.parts.items()})

    def with_settings(self, **settings: Any) -> "State":
        """Return the state with these fields of every scheme changed. The parts have to be built again."""
        parts = {name: Part(part.context.with_settings(**settings), part.measured) for name, part in self.parts.items()}
        return replace(self, parts=parts)

    def built_sizes(self) -> dict[str, int]:
        """Return the bytes that each built part would take on disk."""
        return {name: saved_size(part.built.model) for name, part in self.parts.items() if part.built}

    def unbuilt(self) -> "State":
        """Return the state without its quantized models."""
        return replace(self, parts={name: Part(part.context, part.measured) for name, part in self.parts.items()})

    def closed(self) -> "State":
        """Return the state without the sessions of its quantized models."""
        return replace(self, parts={name: replace(part, session=None) for name, part in self.parts.items()})

    def open_float(self, name: str) -> Runner:
        """Load a float part, as the algorithms so far have left it."""
        context = self.parts[name].context
        return open_runner(context.base, context.runtime, context.source.label)

    def open_built(self, name: str) -> Runner:
        """Load a quantized part, unless it is loaded already."""
        part = self.parts[name]
        assert part.built is not None
        return part.session or open_quantized(part.built.model, part.context.scheme.target, part.context.runtime)

    def runner(self) -> Runner:
        """Return a runner of the whole quantized model."""
        return self.workload.runner(self.open_built)

    def solve(self, part: Part) -> Solved:
        """Find a part's quantization parameters and integer weights, without emitting its model."""
        return self.builder.solve(part.context, part.draft)

    def built(self) -> "State":
        """Return the state with a quantized model for each part. Only the missing ones are built."""
        parts = {}
        for name, part in self.parts.items():
            parts[name] = replace(part, built=part.built or self.builder.build(part.context, part.draft))
        return replace(self, parts=parts)

    def opened(self) -> "State":
        """Return the state with each part's model loaded. It stays so until the part changes."""
        parts = {name: replace(part, session=self.open_built(name)) for name, part in self.parts.items()}
        return replace(self, parts=parts)

    def refitted(self, samples: Dataset, rounding: Rounding) -> "State":
        """Return the state with each part built again, and reconstructed layer by layer on these samples."""
        part_feeds = self.workload.part_feeds(samples, cache(self.open_float))
        real_feeds = {name: feeds for name, feeds in part_feeds.items() if feeds.real}
        parts = {}
        for name, part in self.parts.items():
            built = self.builder.build(part.context, part.draft, real_feeds.get(name))
            parts[name] = Part(part.context, part.measured, built)
        return replace(self, parts=parts, rounding=rounding)
