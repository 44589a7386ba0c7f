"""The plan says how each node runs and why. Each tensor's quantizer and each weight's format follow from that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantkit.backend.plan.assignment import Assignment
from quantkit.backend.plan.precision import IN_FLOAT, Precision, Reason
from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.weight_formats import choose_formats
from quantkit.core.modes import Mode
from quantkit.core.types import Range
from quantkit.data.generated import is_cache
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

# Quantization parameters are identified by the tensor whose range sets them, and by their format.
QParamsId = tuple[ir.Value, TensorFormat]
# Where a smaller share of a model's weights can be fitted, its samples are better spent on checking it.
_WORTH_FITTING = 0.1


@dataclass(frozen=True)
class Placement:
    """A placement says how one node runs, and why if that is not as asked."""

    precision: Precision = IN_FLOAT
    reason: Reason | None = None
    # The node reads the inputs in these slots quantized.
    quantized_inputs: tuple[int, ...] = ()
    # This is true if the node quantizes its own output.
    rounds_output: bool = False
    # This is the Relu or Clip behind the node, if the output's quantizer does its work.
    fused: ir.Node | None = None


class Plan:
    """A plan holds the placement of every node in a model. A node that is given none stays float.

    It is never changed: `edited` returns the plan for the graph as a pass has left it.
    """

    def __init__(
        self, model: ir.Model, scheme: Scheme, assignment: Assignment, placements: Mapping[ir.Node, Placement]
    ) -> None:
        self.model = model
        self.scheme = scheme
        self.assignment = assignment
        self.placements = {node: placements.get(node) or Placement() for node in model.graph.all_nodes()}
        # These are the layers whose weights are quantized, in graph order.
        self.layers = {node: layer for node, layer in find_layers(model).items() if self.precision(node).weights}
        self.formats = choose_formats({layer: self.precision(node) for node, layer in self.layers.items()}, scheme)
        self.quantized_inputs: dict[ir.Node, tuple[int, ...]] = {}
        self.fused: dict[ir.Node, ir.Node] = {}
        # These are the tensors that each node quantizes. With a fused Relu or Clip, that is the activation's output.
        self.quantized_outputs: dict[ir.Node, tuple[ir.Value, ...]] = {}
        # This is the inverse: the node that quantizes each of those tensors.
        self.writers: dict[ir.Value, ir.Node] = {}
        for node, placement in self.placements.items():
            if placement.quantized_inputs:
                self.quantized_inputs[node] = placement.quantized_inputs
            if placement.fused:
                self.fused[node] = placement.fused
            if placement.rounds_output:
                last = placement.fused or node
                outputs = tuple(value for value in last.outputs if value.type is None or is_float(value))
                self.quantized_outputs[node] = outputs
                self.writers |= dict.fromkeys(outputs, node)
        # Each quantized tensor has an owner, which is the tensor whose range sets its quantization parameters.
        self.owners: dict[ir.Value, ir.Value] = {}
        # A quantizer that replaces a fused activation must not exceed that activation's bounds.
        self.bounds: dict[ir.Value, Range] = {}
        self._assign_owners()

    def edited(self, placements: Mapping[ir.Node, Placement]) -> "Plan":
        """Return the plan for the model's current graph, with these placements added or replaced."""
        return Plan(self.model, self.scheme, self.assignment, {**self.placements, **placements})

    def clone(self) -> "Plan":
        """Return the same plan for a copy of its model."""
        model = self.model.clone()
        copies = dict(zip(self.placements, model.graph.all_nodes(), strict=True))
        placements = {}
        for node, placement in self.placements.items():
            if placement.fused:
                placement = replace(placement, fused=copies[placement.fused])
            placements[copies[node]] = placement
        return Plan(model, self.scheme, self.assignment, placements)

    @property
    def decodes(self) -> bool:
        """Whether the model reads a cache, and so often runs on a single token."""
        return any(is_cache(name_of(value)) for value in self.model.graph.inputs)

    def precision(self, node: ir.Node) -> Precision:
        return self.placements[node].precision

    def mode(self, node: ir.Node) -> Mode:
        return self.precision(node).mode

    def activations(self, node: ir.Node) -> TensorFormat:
        """Return the format in which a node on integers reads and writes its tensors."""
        found = self.precision(node).activations
        assert found is not None
        return found

    def qparams_id(self, node: ir.Node, value: ir.Value) -> QParamsId:
        """Identify the quantization parameters with which a node reads or writes a tensor.

        Where a tensor's writer and its reader get different answers, the edge between them converts.
        """
        return self.owners[value], self.activations(node)

    def qparams(self) -> list[QParamsId]:
        """List each set of quantization parameters that the activations need, once and in graph order."""
        ids = []
        for node, slots in self.quantized_inputs.items():
            inputs = [input_of(node, slot) for slot in slots]
            for value in (*inputs, *self.quantized_outputs.get(node, ())):
                ids.append(self.qparams_id(node, value))
        return list(dict.fromkeys(ids))

    def integer_layers(self) -> list[Layer]:
        """Return the layers that run on integers with calibrated activations."""
        return [layer for node, layer in self.layers.items() if self.mode(node) is Mode.INTEGER]

    def fitted_on_rows(self) -> list[Layer]:
        """Return the matrix products that need no calibrated range, and so are fitted on rows of their input."""
        return [layer for layer in self.layers.values() if self._is_fitted_on_rows(layer)]

    def _is_fitted_on_rows(self, layer: Layer) -> bool:
        placement = self.placements[layer.node]
        if placement.precision.mode is Mode.STORED:
            # Falling back to float arithmetic must not cost a layer its careful rounding.
            is_candidate = placement.reason in (Reason.REPAIR, Reason.PLAN) and layer.reads_tokens
        else:
            is_candidate = placement.precision.mode in (Mode.DYNAMIC, Mode.BLOCKS) and layer.family is Family.MATRIX
        return is_candidate and layer.is_linear and not is_constant(layer.source)

    def by_name(self) -> dict[str, Placement]:
        """Return the placements by node name. A node that a pass merged into another has that one's placement."""
        named: dict[str, Placement] = {}
        for node, placement in self.placements.items():
            named |= dict.fromkeys(names_of(node), placement)
        # A node's own name wins over one that another node inherited.
        for node, placement in self.placements.items():
            named[name_of(node)] = placement
        return named

    def measured(self) -> list[ir.Value]:
        """Return the tensors to calibrate. They serve this plan, and any that leaves more nodes in float."""
        if self.scheme.target.npu_ops:
            # Shape inference gives no type to what follows an operator that only the runtime knows.
            floats = [value for value in all_values(self.model) if is_float(value) or value in self.owners]
            return [value for value in floats if not is_constant(value)]
        layer_inputs = {layer.source for layer in self.integer_layers()}
        moved = {value for value, node in self.writers.items() if only_moves_values(node)}
        tensors = []
        for value in self.owners:
            has_known_range = is_constant(value) or is_multiplier(value)
            # A tensor that is only moved shares its input's range, but a layer needs statistics of its own input.
            if not has_known_range and (value in layer_inputs or value not in moved):
                tensors.append(value)
        return tensors

    def _assign_owners(self) -> None:
        """Fill in `owners` and `bounds`. A node that only moves values passes its input's owner on."""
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
        # An owner may since have been given to a Concat's output, so each chain is followed to its end.
        for value in reversed(owners):
            owners[value] = owners[owners[value]]

    def _share_concat_qparams(self, concat: ir.Node, inputs: list[ir.Value]) -> None:
        """Give a Concat's output parameters to each input that nothing else reads, so that it is rounded only once."""
        output = concat.outputs[0]
        bounds = {self.bounds.get(self.owners[value]) for value in inputs}
        if len(bounds) == 1 and (shared := bounds.pop()):
            self.bounds[output] = shared
        for value in inputs:
            is_computed = value in self.writers or (value.producer() is not None and not is_multiplier(value))
            is_exclusive = is_computed and self.owners[value] is value and sole_reader(value) is concat
            if is_exclusive and self.bounds.get(value) == self.bounds.get(output):
                self.owners[value] = output


def is_worth_fitting(plans: Sequence[Plan]) -> bool:
    """Return whether enough of the weights are fitted on rows of their inputs to pay for a pass over the samples."""
    fitted_weights = 0
    all_weights = 0
    for plan in plans:
        fitted_weights += sum(layer.weight.size for layer in plan.fitted_on_rows())
        all_weights += sum(layer.weight.size for layer in plan.layers.values() if layer.is_linear)
    return fitted_weights > _WORTH_FITTING * all_weights
