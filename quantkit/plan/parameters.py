"""The numbers that fill in a plan."""

from dataclasses import dataclass

import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.numerics.grids import BlockWeight, Grid, QuantizedWeight
from quantkit.plan.plan import GridId


@dataclass(frozen=True)
class Parameters:
    grids: dict[GridId, Grid]
    weights: dict[ir.Value, QuantizedWeight | BlockWeight]
    # The float biases that take the place of these layers' own.
    biases: dict[ir.Node, Array]
