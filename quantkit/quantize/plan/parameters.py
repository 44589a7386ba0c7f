"""The numbers that fill in a plan."""

from dataclasses import dataclass

import onnx_ir as ir

from quantkit.core.numerics.qparams import BlockWeight, QParams, QuantizedWeight
from quantkit.core.types import Array
from quantkit.quantize.plan.plan import QParamsId


@dataclass(frozen=True)
class Parameters:
    qparams: dict[QParamsId, QParams]
    weights: dict[ir.Value, QuantizedWeight | BlockWeight]
    # The float biases that take the place of these layers' own.
    biases: dict[ir.Node, Array]
