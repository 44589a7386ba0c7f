"""From a plan and statistics to a quantized model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantkit.algorithms.reconstruction.layers import refit, refittable_layers
from quantkit.backend.context import ModelContext, obstacles
from quantkit.backend.draft import Draft
from quantkit.backend.emit.long_prompts import split_long_prompts
from quantkit.backend.emit.model import emit
from quantkit.backend.emit.other_weights import store_other_weights
from quantkit.backend.emit.siblings import join_siblings
from quantkit.backend.plan.input_scaling import batch_dependent_layers
from quantkit.backend.plan.parameters import Parameters
from quantkit.backend.plan.plan import Placement, Plan
from quantkit.backend.plan.precision import Reason
from quantkit.calibration.statistics import Statistics
from quantkit.core.events import warn
from quantkit.data.dataset import Dataset
from quantkit.graph.nodes import name_of
from quantkit.graph.trained import is_trained
from quantkit.pipeline.rewrite import rewrite
from quantkit.pipeline.solve import solve_parameters
from quantkit.report.figures import counted


@dataclass(frozen=True)
class Built:
    model: ir.Model
    # How each node was emitted, by its name.
    placements: Mapping[str, Placement]
    # How many places each accuracy step changed.
    steps: Mapping[str, int]
    # Whether this run stored any of the user's weights in fewer bits, and whether it put any node on integers.
    has_quantized_weights: bool
    has_quantized_nodes: bool
    # The layers that find one scale for a whole batch at run time.
    batch_dependent: Sequence[str] = ()


@dataclass(frozen=True)
class Solved:
    """A rewritten float model with all its numbers. Emitting uses it up."""

    plan: Plan
    parameters: Parameters
    steps: Mapping[str, int]
    is_fused: bool = False

    def emitted(self) -> Built:
        placements = self.plan.by_name()
        batch_dependent = batch_dependent_layers(self.plan, self.parameters)
        tables = any(each.reason is Reason.TABLE for each in placements.values())
        any_weights = bool(self.plan.layers) or tables or is_trained(self.plan.model)
        plan = join_siblings(self.plan, self.parameters) if self.is_fused else self.plan
        if store_other_weights(plan):
            plan, any_weights = plan.edited({}), True
        model = emit(plan, self.parameters)
        if self.is_fused:
            split_long_prompts(model)
        return Built(model, placements, self.steps, any_weights, bool(self.plan.quantized_inputs), batch_dependent)


def planned_for(context: ModelContext, draft: Draft) -> Draft:
    """The draft's plan is made again only if the context has been given another assignment."""
    if draft.plan.assignment is context.assignment:
        return draft
    draft = replace(draft, model=context.base, planned=context.plan(draft.statistics))
    if any(name_of(layer.source) not in draft.rows for layer in draft.plan.fitted_on_rows()):
        return replace(draft, rows={**draft.token_rows(), **draft.rows})
    return draft


def solve(context: ModelContext, measured: Draft, fit_on: Dataset | None = None) -> Solved:
    draft, steps = rewrite(planned_for(context, measured))
    refitted = refittable_layers(draft.plan) if fit_on else []
    parameters = solve_parameters(draft, {layer.weight.value for layer in refitted})
    if fit_on is not None:
        parameters = refit(draft.plan, refitted, parameters, fit_on.samples, context.runtime)
    return Solved(draft.plan, parameters, steps | {"bias-correction": len(parameters.biases)}, context.is_fused)


def build(context: ModelContext, measured: Draft, fit_on: Dataset | None = None) -> Built:
    return solve(context, measured, fit_on).emitted()


def as_measured(context: ModelContext, plan: Plan, statistics: Statistics) -> Plan:
    """The plan itself, unless calibration met a tensor that no grid can hold."""
    obstacle = obstacles(statistics)
    if not any(map(obstacle, plan.measured())):
        return plan
    revised = context.plan(statistics)
    if lost := [node for node in revised.layers if revised.placements[node].reason is Reason.UNBOUNDED]:
        warn(
            f"The model itself computes non-finite or enormous values around {counted(len(lost), 'weighted node')}, "
            f"such as {lost[0].name!r}, so they compute in float."
        )
    return revised
