"""The plan: how each node runs and why, and which tensors get which grid."""

from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from quantkit.core.types import Range
from quantkit.graph.layers import Layer, Weight
from quantkit.graph.nodes import is_constant
from quantkit.graph.roles import is_gate
from quantkit.plan.scheme import Scheme

# integer: on calibrated grids. dynamic: on a grid found at run time. blocks: block-wise weights and float
# activations. stored: a float kernel whose weights are stored in 8 bits. quantized: it came that way.
Mode = Literal["integer", "dynamic", "blocks", "stored", "float", "quantized"]


@dataclass(frozen=True)
class Decision:
    mode: Mode
    reason: str = ""


@dataclass(frozen=True)
class WeightFormat:
    weight: Weight
    per_channel: bool
    limit: Literal["full", "pairs", "7-bit"]
    blocks: bool = False


@dataclass(frozen=True)
class Plan:
    scheme: Scheme
    decisions: dict[ir.Node, Decision]
    # The layers whose weights are quantized, in graph order, and the format of each weight.
    layers: dict[ir.Node, Layer]
    formats: dict[ir.Value, WeightFormat]
    # Which of a node's inputs it reads from a grid.
    grid_inputs: dict[ir.Node, tuple[int, ...]] = field(default_factory=dict)
    # The tensors that a node writes onto a grid. With a fused Relu or Clip, that is the activation's output.
    grid_outputs: dict[ir.Node, tuple[ir.Value, ...]] = field(default_factory=dict)
    fused: dict[ir.Node, ir.Node] = field(default_factory=dict)
    # Each tensor on a grid, and the tensor whose range sets that grid.
    owners: dict[ir.Value, ir.Value] = field(default_factory=dict)
    # What a grid must not exceed, because it stands in for a fused activation.
    bounds: dict[ir.Value, Range] = field(default_factory=dict)

    def integer_layers(self) -> list[Layer]:
        return [layer for node, layer in self.layers.items() if self.decisions[node].mode == "integer"]

    def measured(self) -> list[ir.Value]:
        """The tensors whose statistics this plan needs, or one that leaves more nodes in float."""
        sources = {layer.source for layer in self.integer_layers()}
        moved = {value for node, outputs in self.grid_outputs.items() for value in outputs if self._moves(node, value)}
        return [
            value
            for value in self.owners
            if not is_constant(value) and not is_gate(value) and (value in sources or value not in moved)
        ]

    def _moves(self, node: ir.Node, output: ir.Value) -> bool:
        first = node.inputs[0]
        return node.op_type != "Concat" and first in self.owners and self.owners[first] is self.owners[output]
