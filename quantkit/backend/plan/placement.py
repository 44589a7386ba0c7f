"""This module decides where the quantizers go. Every rule looks at structure alone.

Weighted nodes are the anchors. Another node runs on integers only if it lies between two of them, joined to both
by nodes that also can. That keeps in float the head of a detector, and the masks, norms and residuals of a transformer.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.assignment import Assignment
from quantkit.backend.plan.float16 import float_types
from quantkit.backend.plan.kernels import Obstacle, decide_layers
from quantkit.backend.plan.plan import Placement, Plan
from quantkit.backend.plan.precision import IN_FLOAT16, Precision, Reason
from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.targets import Target
from quantkit.core.modes import Mode
from quantkit.graph.affine import channel_scaling, prelu_slopes
from quantkit.graph.element_types import ElementTypes
from quantkit.graph.layers import Layer, find_layers
from quantkit.graph.nodes import (
    array_of,
    attribute,
    clip_bounds,
    data_slots,
    float_slots,
    input_of,
    is_constant,
    is_convolution,
    leading_to,
    only_moves_values,
    op,
    operator_of,
    readers,
    sole_reader,
)
from quantkit.graph.roles import channel_axes, is_multiplier, swish_result
from quantkit.graph.weighted import find_products, has_weights
from quantkit.numerics.formats import TensorFormat

# A constant as large as this is a mask, and its scale would round everything else to zero.
_LARGEST_CONSTANT = 1e4


def make_plan(model: ir.Model, scheme: Scheme, assignment: Assignment, obstacle: Obstacle = lambda value: None) -> Plan:
    """Decide how each node runs: first the layers, then the nodes between them. Give a reason for each of the rest."""
    if scheme.kind == "float16":
        reasons = float_types(model, ElementTypes(model), assignment, {})
        return Plan(model, scheme, assignment, {node: float_placement(reason) for node, reason in reasons.items()})

    def tensor_obstacle(value: ir.Value) -> Reason | None:
        # The ranges of constants, and of multipliers that lie in 0..1, are known without calibration.
        return None if is_constant(value) or is_multiplier(value) else obstacle(value)

    def layer_obstacle(layer: Layer) -> Reason | None:
        reason = tensor_obstacle(layer.source)
        if reason is None and needs_quantized_output(layer.node, scheme.target):
            reason = tensor_obstacle(landing(layer.node, assignment))
        return reason

    layers = find_layers(model)
    placements = decide_layers(model, layers, scheme.target, assignment, layer_obstacle)
    for product in find_products(model):
        if product.is_quantized:
            placements[product.node] = Placement(Precision(Mode.QUANTIZED), Reason.ALREADY_QUANTIZED)
        elif product.node not in placements:
            placements[product.node] = Placement(reason=Reason.OTHER_WEIGHTS if product.weight else Reason.NO_WEIGHTS)
    weighted = {node for node, placement in placements.items() if placement.precision.mode is not Mode.FLOAT}
    _Placer(model, placements, scheme.target, assignment, tensor_obstacle).place()
    _explain_the_rest(model, placements, weighted, scheme, assignment)
    return Plan(model, scheme, assignment, placements)


def float_placement(reason: Reason | None) -> Placement:
    """Place a node of a float16 model, given the reason that it stays in float32, if it has one."""
    return Placement(reason=reason) if reason else Placement(IN_FLOAT16)


def needs_quantized_output(node: ir.Node, target: Target) -> bool:
    """Return whether the target runs this layer on integers only if its output is quantized too."""
    if target.fuses_swish and swish_result(node.outputs[0]):
        return False
    if op(node) in target.quantized_output_ops:
        return True
    # A matrix product may have a float output, but is not fused if a Relu or Clip comes next.
    is_clipped = op(sole_reader(node.outputs[0])) in ("Relu", "Clip")
    return is_clipped and bool(target.quantized_output_ops)


def fusable(node: ir.Node, assignment: Assignment) -> ir.Node | None:
    """Return the Relu or Clip behind a node, if an output quantizer can do its work. Its range must hold zero."""
    follower = sole_reader(node.outputs[0])
    bounds = clip_bounds(follower)
    if follower is None or bounds is None or not bounds[0] <= 0 <= bounds[1]:
        return None
    return None if assignment.refusal(follower) is Reason.EXCLUDED else follower


def landing(node: ir.Node, assignment: Assignment) -> ir.Value:
    """Return the tensor that the node's output quantizer would hold: its own output, or its fused activation's."""
    return (fusable(node, assignment) or node).outputs[0]


FUSED = Placement(Precision(Mode.INTEGER), Reason.FUSED)
ENCLOSED = Placement(Precision(Mode.INTEGER), Reason.ENCLOSED)


class _Placer:
    """The placer starts from the integer layers, its anchors, and places the nodes between them on integers too."""

    def __init__(
        self,
        model: ir.Model,
        placements: dict[ir.Node, Placement],
        target: Target,
        assignment: Assignment,
        obstacle: Obstacle,
    ) -> None:
        self._nodes = list(model.graph.all_nodes())
        self._placements = placements
        self._target = target
        self._assignment = assignment
        self._obstacle = obstacle
        self._anchors = {node for node, placement in placements.items() if placement.precision.mode is Mode.INTEGER}
        self._sources = {input_of(node) for node in self._anchors}
        # A model with no weights has no head to protect, so whatever can run on integers does.
        self._takes_all = assignment.default.mode is Mode.INTEGER and not (placements or has_weights(model))
        self._axes = channel_axes(model) if self._anchors and target.other_ops else {}
        # These are the tensors that their producers quantize, each with its format.
        self._produced: dict[ir.Value, TensorFormat] = {}

    def place(self) -> None:
        """Carry integers forward from each anchor as far as they go, and then undo what leads to no other anchor."""
        for node in self._nodes:
            if node in self._anchors:
                self._place_on_integers(node, self._placements[node], (0,), self._wants_quantized_output(node))
                self._fuse_swish(node)
            elif slots := self._integer_inputs(node):
                placement = Placement(self._precision_from_inputs(node, slots))
                self._place_on_integers(node, placement, slots, rounds_output=True)
        if not self._takes_all:
            self._release_dead_ends()
        if self._target.quantizes_residuals:
            self._add_residuals()
        for node in self._nodes:
            choice = self._assignment.of(node)
            if choice.reason is Reason.ATTENTION and all(self._can_quantize(input_of(node, slot)) for slot in (0, 1)):
                self._placements[node] = Placement(choice.precision, choice.reason, quantized_inputs=(0, 1))

    def _fuse_swish(self, node: ir.Node) -> None:
        """Leave a swish behind a layer to the layer's kernel. Its readers quantize its result, as if the layer had."""
        result = swish_result(node.outputs[0])
        activations = self._placements[node].precision.activations
        if self._target.fuses_swish and result and activations and self._can_quantize(result):
            self._placements |= dict.fromkeys(readers(node.outputs[0]), Placement(reason=Reason.IN_KERNEL))
            self._produced[result] = activations

    def _precision_from_inputs(self, node: ir.Node, slots: tuple[int, ...]) -> Precision:
        """Return the precision of the widest input, so that no tensor is narrowed before a layer asks for that."""
        inputs = [input_of(node, slot) for slot in slots]
        formats = [self._produced[value] for value in inputs if value in self._produced]
        if not formats:
            return Precision(Mode.INTEGER, self._assignment.default.activations)
        return Precision(Mode.INTEGER, max(formats, key=lambda tensor_format: tensor_format.type.bits))

    def _place_on_integers(
        self, node: ir.Node, placement: Placement, slots: tuple[int, ...], rounds_output: bool
    ) -> None:
        """Record that a node reads these inputs quantized. If it quantizes its output, fuse a Relu or Clip too."""
        computes = rounds_output and not only_moves_values(node) and op(node) != "Concat"
        activation = fusable(node, self._assignment) if computes else None
        self._placements[node] = replace(
            placement, quantized_inputs=slots, rounds_output=rounds_output, fused=activation
        )
        if activation is not None:
            self._placements[activation] = FUSED
        if rounds_output:
            assert placement.precision.activations is not None
            self._produced |= dict.fromkeys((activation or node).outputs, placement.precision.activations)

    def _wants_quantized_output(self, node: ir.Node) -> bool:
        """Return whether a layer should quantize its output, because it must or because all of its readers would."""
        if needs_quantized_output(node, self._target):
            return True
        output = landing(node, self._assignment)
        if not self._target.quantized_output_ops or output not in self._sources or output.is_graph_output():
            return False
        activations = self._placements[node].precision.activations
        for reader in readers(output):
            if reader not in self._anchors or reader.inputs[0] is not output:
                return False
            if self._placements[reader].precision.activations != activations:
                return False
        return True

    def _integer_inputs(self, node: ir.Node) -> tuple[int, ...]:
        """Return the slots that a node without weights can read quantized, or none if it must stay float.

        If it is the node's output that cannot be quantized, also record that as the node's reason.
        """
        if node in self._placements or not (self._anchors or self._takes_all) or not self._has_kernel(node):
            return ()
        slots = data_slots(node)
        inputs = [input_of(node, slot) for slot in slots]
        moves_values = only_moves_values(node)
        follows_integers = any(value in self._produced for value in inputs)
        is_ready = follows_integers and all(map(self._is_cheap_to_quantize, inputs))
        if self._takes_all and not is_ready and not moves_values:
            is_ready = all(value.dtype == ir.DataType.FLOAT and self._can_quantize(value) for value in inputs)
        if not is_ready or self._assignment.refusal(node):
            return ()
        if moves_values:
            return slots
        output = node.outputs[0] if op(node) == "Concat" else landing(node, self._assignment)
        obstacle = self._obstacle(output)
        if obstacle is None:
            return slots
        # A tensor that was left unmeasured has a better reason, which is found later.
        if obstacle is not Reason.UNSEEN:
            self._placements[node] = Placement(reason=obstacle)
        return ()

    def _has_kernel(self, node: ir.Node) -> bool:
        """Return whether the target can run this node, which has no weights, on integers.

        Per-channel arithmetic and PRelu count, because a pass writes them as depthwise convolutions.
        """
        if self._axes and channel_scaling(node, self._axes, self._target.conv_ranks):
            return True
        if self._axes and prelu_slopes(node, self._axes, self._target.conv_ranks) is not None:
            return True
        if op(node) not in self._target.other_ops:
            return False
        if operator_of(node).moves_values:
            return only_moves_values(node)
        return set(attribute(node, "dilations", (1,))) == {1}

    def _can_quantize(self, value: ir.Value) -> bool:
        if is_constant(value):
            return bool(np.abs(array_of(value)).max(initial=0) < _LARGEST_CONSTANT)
        return self._obstacle(value) is None

    def _is_cheap_to_quantize(self, value: ir.Value) -> bool:
        """Return whether reading the value quantized adds no rounding, or hardly any."""
        return (
            value in self._produced
            or value in self._sources
            or is_multiplier(value)
            or (is_constant(value) and self._can_quantize(value))
        )

    def _release_dead_ends(self) -> None:
        """Return to float, from the end backwards, each node without weights whose output nothing reads quantized."""
        for node in reversed(self._nodes):
            placement = self._placements.get(node)
            if node in self._anchors or placement is None or not placement.rounds_output:
                continue
            if not any(map(self._has_integer_reader, (placement.fused or node).outputs)):
                del self._placements[node]
                if placement.fused:
                    del self._placements[placement.fused]

    def _has_integer_reader(self, value: ir.Value) -> bool:
        for reader, slot in value.uses():
            if reader in self._placements and slot in self._placements[reader].quantized_inputs:
                return True
        return False

    def _add_residuals(self) -> None:
        """Quantize the skip branch of each residual Add. Only then does the convolution before the Add fuse with it."""
        convolutions = {node for node in self._anchors if is_convolution(node)}
        convolution_inputs = {input_of(node) for node in convolutions}
        precision = Precision(Mode.INTEGER, self._assignment.default.activations)
        for node in self._nodes:
            if op(node) != "Add" or any(map(is_constant, node.inputs)) or self._assignment.refusal(node):
                continue
            first = input_of(node, 0)
            second = input_of(node, 1)
            # The skip branch is the one opposite a convolution, or else the one that a convolution also reads.
            if first.producer() in convolutions:
                skip_slot = 1
            elif second.producer() in convolutions or first in convolution_inputs:
                skip_slot = 0
            elif second in convolution_inputs:
                skip_slot = 1
            else:
                continue
            if self._can_quantize(input_of(node, skip_slot)):
                self._placements[node] = Placement(precision, Reason.RESIDUAL, quantized_inputs=(skip_slot,))


def _explain_the_rest(
    model: ir.Model,
    placements: dict[ir.Node, Placement],
    weighted: set[ir.Node],
    scheme: Scheme,
    assignment: Assignment,
) -> None:
    """Give each node that has no placement yet the reason why it stays float, or mark it for an NPU's Q/DQ."""
    feeds_a_layer = leading_to(weighted, model.graph.all_nodes())
    for node in model.graph.all_nodes():
        is_undecided = node not in placements or placements[node].reason is Reason.NO_WEIGHTS
        if is_undecided and op(node) in scheme.target.npu_ops and op(node) != "Cast" and float_slots(node):
            # Its quantizers come last, so that the rewrites before may still treat it as float.
            refusal = assignment.refusal(node)
            placements[node] = Placement(reason=refusal) if refusal else ENCLOSED
        if node in placements:
            continue
        if assignment.default.mode is not Mode.INTEGER:
            reason = Reason.NO_WEIGHTS
        elif node not in feeds_a_layer and weighted:
            reason = Reason.AFTER_LAST_LAYER
        elif op(node) not in scheme.target.other_ops:
            reason = Reason.NO_KERNEL
        else:
            reason = assignment.refusal(node) or Reason.BETWEEN_FLOATS
        placements[node] = Placement(reason=reason)
