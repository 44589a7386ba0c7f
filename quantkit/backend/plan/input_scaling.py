"""This module decides how the input of a layer in dynamic mode gets its scale."""

from enum import Enum, auto

from quantkit.backend.plan.parameters import Parameters
from quantkit.backend.plan.plan import Plan
from quantkit.core.modes import Mode
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import name_of
from quantkit.graph.operators import Family
from quantkit.numerics.formats import Granularity


class InputScaling(Enum):
    # The input has one scale, which was calibrated.
    FIXED = auto()
    # Each token, or each sample of a convolution, gets a scale at run time.
    PER_ROW = auto()
    # The whole batch gets one scale at run time. Only here does a row's result depend on the other rows.
    PER_BATCH = auto()


def input_scaling(layer: Layer, plan: Plan, parameters: Parameters) -> InputScaling:
    """Return how the input of this dynamic layer gets its scale."""
    # These kernels go on computing behind their products, so a row's scale could not be taken out again.
    if layer.family in (Family.RECURRENT, Family.ATTENTION):
        return InputScaling.PER_BATCH
    if plan.activations(layer.node).granularity is Granularity.TOKEN:
        return InputScaling.PER_ROW
    if name_of(layer.source) in parameters.fixed_inputs:
        return InputScaling.FIXED
    return InputScaling.PER_ROW if plan.scheme.allows_token_scales else InputScaling.PER_BATCH


def batch_dependent_layers(plan: Plan, parameters: Parameters) -> list[str]:
    """Name the layers whose result for one row depends on the other rows of the batch."""
    names = []
    for node, layer in plan.layers.items():
        if plan.mode(node) is Mode.DYNAMIC and input_scaling(layer, plan, parameters) is InputScaling.PER_BATCH:
            names.append(name_of(node))
    return names
