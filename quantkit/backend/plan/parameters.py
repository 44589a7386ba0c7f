"""The parameters are the numbers that fill in a plan."""

from dataclasses import dataclass, field

import onnx_ir as ir

from quantkit.backend.plan.plan import QParamsId
from quantkit.core.types import Array
from quantkit.numerics.qparams import BlockWeight, QParams, QuantizedWeight


@dataclass(frozen=True)
class Parameters:
    """These are the activations' scales and zero points, the quantized weights and the corrected biases."""

    qparams: dict[QParamsId, QParams]
    weights: dict[ir.Value, QuantizedWeight | BlockWeight]
    # These float biases take the place of these layers' own.
    biases: dict[ir.Node, Array]
    # These inputs of layers in dynamic mode have a calibrated scale. They go by the tensor's name.
    fixed_inputs: dict[str, QParams] = field(default_factory=dict)
    # Where rows get scales of their own, this says how far below zero a row's range goes for each unit above.
    row_skews: dict[str, float] = field(default_factory=dict)
