"""The numbers that fill in a plan."""

from dataclasses import dataclass, field

import onnx_ir as ir

from quantkit.backend.plan.plan import QParamsId
from quantkit.core.types import Array
from quantkit.numerics.qparams import BlockWeight, QParams, QuantizedWeight


@dataclass(frozen=True)
class Parameters:
    qparams: dict[QParamsId, QParams]
    weights: dict[ir.Value, QuantizedWeight | BlockWeight]
    # The float biases that take the place of these layers' own.
    biases: dict[ir.Node, Array]
    # The calibrated inputs of layers in dynamic mode, by the tensor's name.
    fixed_inputs: dict[str, QParams] = field(default_factory=dict)
    # For those whose rows get scales of their own, how far below zero a row's range goes for each unit above.
    row_skews: dict[str, float] = field(default_factory=dict)
