"""The numbers that fill in a plan."""

from dataclasses import dataclass

import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.numerics.grids import BlockWeight, Grid, QuantizedWeight


@dataclass(frozen=True)
class Parameters:
    # By the tensor that owns the grid.
    grids: dict[ir.Value, Grid]
    weights: dict[ir.Value, QuantizedWeight | BlockWeight]
    # The float biases that take the place of these layers' own.
    biases: dict[ir.Node, Array]
