"""The plan: how each node runs and why. Which tensor gets which grid, and each weight's format, follow from that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantkit.backend.plan.assignment import Assignment
from quantkit.backend.plan.precision import IN_FLOAT, Precision, Reason
from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.weight_formats import choose_formats
from quantkit.core.modes import Mode
from quantkit.core.types import Range
from quantkit.graph.layers import Layer, find_layers
from quantkit.graph.nodes import (
    all_values,
    clip_bounds,
    input_of,
    is_constant,
    is_float,
    name_of,
    names_of,
    only_moves_values,
    op,
    sole_reader,
)
from quantkit.graph.operators import Family
from quantkit.graph.roles import is_multiplier
from quantkit.numerics.formats import TensorFormat

# The tensor whose range sets a grid, and the grid's format.
QParamsId = tuple[ir.Value, TensorFormat]


@dataclass(frozen=True)
class Placement:
    precision: Precision = IN_FLOAT
    reason: Reason | None = None
    # Which of its inputs the node reads from a grid.
    quantized_inputs: tuple[int, ...] = ()
    rounds_output: bool = False
    # The Relu or Clip behind it, whose work its output's grid does.
    fused: ir.Node | None = None


class Plan:
    """A value: `edited` gives the plan for the graph as a pass has left it. A node with no placement is float."""

    def __init__(
        self, model: ir.Model, scheme: Scheme, assignment: Assignment, placements: Mapping[ir.Node, Placement]
    ) -> None:
        self.model, self.scheme, self.assignment = model, scheme, assignment
        self.placements = {node: placements.get(node) or Placement() for node in model.graph.all_nodes()}
        placed = self.placements.items()
        # The layers whose weights are quantized, in graph order.
        self.layers = {node: layer for node, layer in find_layers(model).items() if self.precision(node).weights}
        self.formats = choose_formats({layer: self.precision(node) for node, layer in self.layers.items()}, scheme)
        self.quantized_inputs = {node: each.quantized_inputs for node, each in placed if each.quantized_inputs}
        self.fused = {node: each.fused for node, each in placed if each.fused}
        # The tensors that a node writes onto a grid. With a fused Relu or Clip, that is the activation's output.
        self.quantized_outputs = {
            node: tuple(value for value in (each.fused or node).outputs if value.type is None or is_float(value))
            for node, each in placed
            if each.rounds_output
        }
        self.writers = {value: node for node, outputs in self.quantized_outputs.items() for value in outputs}
        # Each tensor on a grid, and the tensor whose range sets that grid.
        self.owners: dict[ir.Value, ir.Value] = {}
        # What a grid must not exceed, because it stands in for a fused activation.
        self.bounds: dict[ir.Value, Range] = {}
        self._assign_owners()

    def edited(self, placements: Mapping[ir.Node, Placement]) -> "Plan":
        return Plan(self.model, self.scheme, self.assignment, {**self.placements, **placements})

    def clone(self) -> "Plan":
        """The same plan, for a copy of its model."""
        model = self.model.clone()
        twins = dict(zip(self.placements, model.graph.all_nodes(), strict=True))
        placements = {
            twins[node]: replace(each, fused=twins[each.fused]) if each.fused else each
            for node, each in self.placements.items()
        }
        return Plan(model, self.scheme, self.assignment, placements)

    def precision(self, node: ir.Node) -> Precision:
        return self.placements[node].precision

    def mode(self, node: ir.Node) -> Mode:
        return self.precision(node).mode

    def activations(self, node: ir.Node) -> TensorFormat:
        """The format in which a node on integers reads and writes its tensors."""
        found = self.precision(node).activations
        assert found is not None
        return found

    def qparams_id(self, node: ir.Node, value: ir.Value) -> QParamsId:
        """Where a tensor's writer and its reader get different answers, the edge between them converts."""
        return self.owners[value], self.activations(node)

    def qparams(self) -> list[QParamsId]:
        found = (
            self.qparams_id(node, value)
            for node, slots in self.quantized_inputs.items()
            for value in (*(input_of(node, slot) for slot in slots), *self.quantized_outputs.get(node, ()))
        )
        return list(dict.fromkeys(found))

    def integer_layers(self) -> list[Layer]:
        return [layer for node, layer in self.layers.items() if self.mode(node) is Mode.INTEGER]

    def fitted_on_rows(self) -> list[Layer]:
        """The matrix products that need no calibrated range, and so are fitted on rows of their input."""

        def is_fitted(layer: Layer) -> bool:
            own = self.placements[layer.node]
            if own.precision.mode is Mode.STORED:
                # Falling back to float arithmetic must not cost a layer its careful rounding.
                return own.reason in (Reason.REPAIR, Reason.PLAN) and layer.reads_tokens
            return own.precision.mode in (Mode.DYNAMIC, Mode.BLOCKS) and layer.family is Family.MATRIX

        return [
            each for each in self.layers.values() if is_fitted(each) and each.is_linear and not is_constant(each.source)
        ]

    def by_name(self) -> dict[str, Placement]:
        """A node that a pass merged into another has that one's placement."""
        merged = {name: each for node, each in self.placements.items() for name in names_of(node)}
        return merged | {name_of(node): each for node, each in self.placements.items()}

    def measured(self) -> list[ir.Value]:
        """The tensors whose statistics this plan needs, or one that leaves more nodes in float."""
        if self.scheme.target.npu_ops:
            return [value for value in all_values(self.model) if is_float(value) and not is_constant(value)]
        sources = {layer.source for layer in self.integer_layers()}
        moved = {value for value, node in self.writers.items() if only_moves_values(node)}
        return [
            value
            for value in self.owners
            if not is_constant(value) and not is_multiplier(value) and (value in sources or value not in moved)
        ]

    def _assign_owners(self) -> None:
        owners = self.owners
        for node, slots in self.quantized_inputs.items():
            inputs = [input_of(node, slot) for slot in slots]
            for value in inputs:
                owners.setdefault(value, value)
            for value in self.quantized_outputs.get(node, ()):
                owners[value] = owners[inputs[0]] if only_moves_values(node) else value
                if bounds := clip_bounds(self.fused.get(node)):
                    self.bounds[value] = bounds
            if op(node) == "Concat":
                self._share_concat_qparams(node, inputs)
        for value in reversed(owners):
            owners[value] = owners[owners[value]]

    def _share_concat_qparams(self, concat: ir.Node, inputs: list[ir.Value]) -> None:
        """An input that nothing else reads is written straight onto the output's grid, and so is rounded only once."""
        output = concat.outputs[0]
        bounds = {self.bounds.get(self.owners[value]) for value in inputs}
        if len(bounds) == 1 and (shared := bounds.pop()):
            self.bounds[output] = shared
        for value in inputs:
            is_computed = value in self.writers or (value.producer() is not None and not is_multiplier(value))
            own = is_computed and self.owners[value] is value and sole_reader(value) is concat
            if own and self.bounds.get(value) == self.bounds.get(output):
                self.owners[value] = output
