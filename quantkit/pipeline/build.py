"""The builder turns a calibrated draft into a quantized model: it rewrites, solves and emits.

It knows no algorithm. The pipeline hands it those that were chosen.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from quantkit.backend.context import ModelContext
from quantkit.backend.draft import Draft, Pass, run_passes
from quantkit.backend.emit.float16 import narrow_to_float16
from quantkit.backend.emit.gpu_fills import fill_on_gpu
from quantkit.backend.emit.gpu_opset import lower_opset_for_gpu
from quantkit.backend.emit.long_prompts import split_long_prompts
from quantkit.backend.emit.model import emit
from quantkit.backend.emit.other_weights import store_other_weights
from quantkit.backend.emit.siblings import join_siblings
from quantkit.backend.plan.float16 import Peaks
from quantkit.backend.plan.input_scaling import batch_dependent_layers
from quantkit.backend.plan.parameters import Parameters
from quantkit.backend.plan.placement import float_placement
from quantkit.backend.plan.plan import Placement, Plan
from quantkit.backend.plan.precision import IN_FLOAT16, Reason
from quantkit.core.types import Sample
from quantkit.data.dataset import Dataset
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import name_of
from quantkit.graph.trained import is_trained
from quantkit.pipeline.solve import BiasCorrector, Problem, RowRounder, Solver, round_rows_to_nearest, round_weights
from quantkit.runtime.providers import Runtime


@dataclass(frozen=True)
class Built:
    """A built part holds its quantized model, and what the summary says of it."""

    model: ir.Model
    # This says how each node was emitted, by its name.
    placements: Mapping[str, Placement]
    # This says how many places each algorithm changed.
    steps: Mapping[str, int]
    # These say whether this run stored any of the user's weights in fewer bits, and put any node on integers.
    has_quantized_weights: bool
    has_quantized_nodes: bool
    # These layers find one scale for a whole batch at run time.
    batch_dependent: Sequence[str] = ()
    # In a model that was narrowed to float16, these nodes stay in float32.
    in_float32: Mapping[str, Reason] = field(default_factory=dict)


@dataclass(frozen=True)
class Solved:
    """A solved part is a rewritten float model with all its quantization parameters and integer weights."""

    plan: Plan
    parameters: Parameters
    steps: Mapping[str, int]
    is_fused: bool = False
    peaks: Peaks = field(default_factory=dict)

    def emitted(self) -> Built:
        """Turn the float model into the quantized one. This works in place, so it can be called only once."""
        plan = self.plan
        placements = plan.by_name()
        batch_dependent = batch_dependent_layers(plan, self.parameters)
        has_tables = any(placement.reason is Reason.TABLE for placement in placements.values())
        has_quantized_weights = bool(plan.layers) or has_tables or is_trained(plan.model)
        if self.is_fused:
            plan = join_siblings(plan, self.parameters)
        if plan.scheme.kind != "float16" and store_other_weights(plan):
            plan = plan.edited({})
            has_quantized_weights = True
        model = emit(plan, self.parameters)
        if self.is_fused:
            split_long_prompts(model)
        has_quantized_nodes = bool(self.plan.quantized_inputs)
        built = Built(model, placements, self.steps, has_quantized_weights, has_quantized_nodes, batch_dependent)
        if plan.scheme.in_float16:
            built = self._narrowed(built)
        if plan.scheme.target.gpu_kernels:
            fill_on_gpu(built.model, plan.scheme.target.gpu_kernels)
            lower_opset_for_gpu(built.model)
        return built

    def _narrowed(self, built: Built) -> Built:
        """Put a built model into float16, and note which of its nodes stay in float32."""
        reasons = narrow_to_float16(built.model, self.plan.assignment, self.peaks)
        built = replace(built, in_float32={name: reason for name, reason in reasons.items() if reason})
        if self.plan.scheme.kind == "float16":
            placements = {name: float_placement(reason) for name, reason in reasons.items()}
        elif self.plan.scheme.target.has_only_blocks:
            placements = dict(built.placements)
            for name, placement in built.placements.items():
                if placement.reason in (Reason.NO_BLOCK_KERNEL, Reason.TIED) and name not in built.in_float32:
                    placements[name] = Placement(IN_FLOAT16, placement.reason)
        else:
            return built
        has_halved_weights = any(
            value.dtype == ir.DataType.FLOAT16 for value in built.model.graph.initializers.values()
        )
        return replace(built, placements=placements, has_quantized_weights=has_halved_weights)


@dataclass(frozen=True)
class Reconstructor:
    """A reconstructor fits layers again on samples, once every layer has its first parameters."""

    choose_layers: Callable[[Plan], list[Layer]]
    fit: Callable[[Plan, list[Layer], Parameters, Sequence[Sample], Runtime], Parameters]


@dataclass(frozen=True)
class Builder:
    """The builder holds the algorithms that act in each build, in the order of its fields."""

    # Each pass maps to the name under which the summary counts its changes, or to None.
    passes: Mapping[Pass, str | None] = field(default_factory=dict)
    solvers: Sequence[Solver] = ()
    # These two work on the weights that no solver has quantized.
    round_rows: RowRounder = round_rows_to_nearest
    correct_biases: BiasCorrector | None = None
    # This one acts only in a build that is given samples.
    reconstructor: Reconstructor | None = None

    def with_passes(self, *passes: Pass, counted_as: str | None = None) -> "Builder":
        return replace(self, passes={**self.passes, **dict.fromkeys(passes, counted_as)})

    def with_solver(self, solver: Solver) -> "Builder":
        return replace(self, solvers=(*self.solvers, solver))

    def build(self, context: ModelContext, calibrated: Draft, fit_on: Dataset | None = None) -> Built:
        return self.solve(context, calibrated, fit_on).emitted()

    def solve(self, context: ModelContext, calibrated: Draft, fit_on: Dataset | None = None) -> Solved:
        """Rewrite a copy of the part and find all its numbers. With samples, reconstruct its layers on them too."""
        draft, steps = self.rewrite(planned_for(context, calibrated))
        layers_to_refit = self.reconstructor.choose_layers(draft.plan) if self.reconstructor and fit_on else []
        parameters = Parameters({}, {}, {})
        problem = Problem(draft, parameters, {layer.weight.value for layer in layers_to_refit})
        for solver in self.solvers:
            solver(problem)
        round_weights(problem, self.round_rows, self.correct_biases)
        if self.reconstructor and fit_on is not None:
            parameters = self.reconstructor.fit(
                draft.plan, layers_to_refit, parameters, fit_on.samples, context.runtime
            )
        # Reconstruction replaces biases too, so they are counted last.
        steps["bias-correction"] = len(parameters.biases)
        return Solved(draft.plan, parameters, steps, context.is_fused, draft.peaks)

    def rewrite(self, calibrated: Draft) -> tuple[Draft, dict[str, int]]:
        """Run the passes on a copy of the draft. Return it, and how many places each algorithm changed."""
        plan = calibrated.plan.clone()
        draft, places = run_passes(replace(calibrated, model=plan.model, planned=plan), self.passes)
        steps: dict[str, int] = {}
        for rewrite, name in self.passes.items():
            if name is not None:
                steps[name] = steps.get(name, 0) + places[rewrite]
        return draft, steps


def planned_for(context: ModelContext, draft: Draft) -> Draft:
    """Return the draft with a plan for the context's scheme and assignment, which may differ from calibration's."""
    if draft.plan.assignment is context.assignment and draft.plan.scheme is context.scheme:
        return draft
    draft = replace(draft, model=context.base, planned=context.plan(draft.statistics))
    lacks_rows = any(name_of(layer.source) not in draft.rows for layer in draft.plan.fitted_on_rows())
    if lacks_rows:
        return replace(draft, rows={**draft.more_rows(), **draft.rows})
    return draft
