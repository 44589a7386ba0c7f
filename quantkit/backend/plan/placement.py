"""Where the grids go. Every rule looks at structure alone.

Weighted nodes are the anchors. Another node runs on integers only if it lies between two of them, joined to both
by nodes that also can. That keeps in float the head of a detector, and the masks, norms and residuals of a transformer.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.assignment import Assignment
from quantkit.backend.plan.kernels import Obstacle, decide_layers
from quantkit.backend.plan.plan import Placement, Plan
from quantkit.backend.plan.precision import Precision, Reason
from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.targets import Target
from quantkit.core.modes import Mode
from quantkit.graph.affine import channel_scaling, prelu_slopes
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

_LARGEST_CONSTANT = 1e4


def make_plan(model: ir.Model, scheme: Scheme, assignment: Assignment, obstacle: Obstacle = lambda value: None) -> Plan:
    def blocked(value: ir.Value) -> Reason | None:
        return None if is_constant(value) or is_multiplier(value) else obstacle(value)

    def layer_obstacle(layer: Layer) -> Reason | None:
        needs_output = needs_quantized_output(layer.node, scheme.target)
        return blocked(layer.source) or (blocked(landing(layer.node, assignment)) if needs_output else None)

    layers = find_layers(model)
    placements = decide_layers(model, layers, scheme.target, assignment, layer_obstacle)
    for product in find_products(model):
        if product.is_quantized:
            placements[product.node] = Placement(Precision(Mode.QUANTIZED), Reason.ALREADY_QUANTIZED)
        elif product.node not in placements:
            placements[product.node] = Placement(reason=Reason.OTHER_WEIGHTS if product.weight else Reason.NO_WEIGHTS)
    weighted = {node for node, each in placements.items() if each.precision.mode is not Mode.FLOAT}
    _Placer(model, placements, scheme.target, assignment, blocked).place()
    _explain_the_rest(model, placements, weighted, scheme, assignment)
    return Plan(model, scheme, assignment, placements)


def needs_quantized_output(node: ir.Node, target: Target) -> bool:
    # A matrix product may have a float output, but is not fused if a Relu or Clip comes next.
    if target.fuses_swish and swish_result(node.outputs[0]):
        return False
    clipped = op(sole_reader(node.outputs[0])) in ("Relu", "Clip")
    return op(node) in target.quantized_output_ops or (clipped and bool(target.quantized_output_ops))


def fusable(node: ir.Node, assignment: Assignment) -> ir.Node | None:
    """The Relu or Clip behind a node, if an output grid can do its work. A grid always holds zero."""
    follower = sole_reader(node.outputs[0])
    bounds = clip_bounds(follower)
    if follower is None or bounds is None or not bounds[0] <= 0 <= bounds[1]:
        return None
    return None if assignment.refusal(follower) is Reason.EXCLUDED else follower


def landing(node: ir.Node, assignment: Assignment) -> ir.Value:
    """The tensor that a grid on the node's output would hold."""
    return (fusable(node, assignment) or node).outputs[0]


FUSED = Placement(Precision(Mode.INTEGER), Reason.FUSED)
ENCLOSED = Placement(Precision(Mode.INTEGER), Reason.ENCLOSED)


class _Placer:
    """Adds to the placements of the weighted nodes."""

    def __init__(
        self,
        model: ir.Model,
        placements: dict[ir.Node, Placement],
        target: Target,
        assignment: Assignment,
        obstacle: Obstacle,
    ) -> None:
        self._nodes, self._placements = list(model.graph.all_nodes()), placements
        self._target, self._assignment, self._obstacle = target, assignment, obstacle
        self._anchors = {node for node, each in placements.items() if each.precision.mode is Mode.INTEGER}
        self._sources = {input_of(node) for node in self._anchors}
        # A model with no weights has no head to protect, so whatever can run on integers does.
        self._takes_all = assignment.default.mode is Mode.INTEGER and not (placements or has_weights(model))
        self._axes = channel_axes(model) if self._anchors and target.other_ops else {}
        self._produced: dict[ir.Value, TensorFormat] = {}

    def place(self) -> None:
        for node in self._nodes:
            if node in self._anchors:
                self._take(node, self._placements[node], (0,), self._wants_quantized_output(node))
                self._leave_curve_to_the_kernel(node)
            elif slots := self._integer_inputs(node):
                self._take(node, Placement(self._precision_from_inputs(node, slots)), slots, rounds_output=True)
        if not self._takes_all:
            self._release_dead_ends()
        if self._target.quantizes_residuals:
            self._add_residuals()
        for node in self._nodes:
            choice = self._assignment.of(node)
            if choice.reason is Reason.ATTENTION and all(self._can_quantize(input_of(node, slot)) for slot in (0, 1)):
                self._placements[node] = Placement(choice.precision, choice.reason, (0, 1))

    def _leave_curve_to_the_kernel(self, node: ir.Node) -> None:
        """Its readers then put the curve's result on a grid, as if the node had written it there."""
        result, form = swish_result(node.outputs[0]), self._placements[node].precision.activations
        if self._target.fuses_swish and result and form and self._can_quantize(result):
            self._placements |= dict.fromkeys(readers(node.outputs[0]), Placement(reason=Reason.IN_KERNEL))
            self._produced[result] = form

    def _precision_from_inputs(self, node: ir.Node, slots: tuple[int, ...]) -> Precision:
        """That of its widest input, so that no tensor is narrowed before a weighted node asks for that."""
        arriving = [self._produced[value] for slot in slots if (value := input_of(node, slot)) in self._produced]
        widest = max(arriving, key=lambda each: each.type.bits, default=self._assignment.default.activations)
        return Precision(Mode.INTEGER, widest)

    def _take(self, node: ir.Node, placement: Placement, slots: tuple[int, ...], rounds_output: bool) -> None:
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
        if needs_quantized_output(node, self._target):
            return True
        # Where the output is only ever quantized again, the kernel may as well do it.
        output, own = landing(node, self._assignment), self._placements[node].precision.activations
        onward = all(
            reader in self._anchors
            and reader.inputs[0] is output
            and self._placements[reader].precision.activations == own
            for reader in readers(output)
        )
        return (
            bool(self._target.quantized_output_ops)
            and onward
            and output in self._sources
            and not output.is_graph_output()
        )

    def _integer_inputs(self, node: ir.Node) -> tuple[int, ...]:
        if node in self._placements or not (self._anchors or self._takes_all) or not self._has_kernel(node):
            return ()
        slots = data_slots(node)
        inputs = [input_of(node, slot) for slot in slots]
        moves = only_moves_values(node)
        ready = any(value in self._produced for value in inputs) and all(map(self._is_at_hand, inputs))
        if self._takes_all and not ready and not moves:
            ready = all(value.dtype == ir.DataType.FLOAT and self._can_quantize(value) for value in inputs)
        if not ready or self._assignment.refusal(node):
            return ()
        output = node.outputs[0] if op(node) == "Concat" else landing(node, self._assignment)
        if not moves and (obstacle := self._obstacle(output)):
            if obstacle is not Reason.UNSEEN:  # a tensor that was left unmeasured has a better reason, found later
                self._placements[node] = Placement(reason=obstacle)
            return ()
        return slots

    def _has_kernel(self, node: ir.Node) -> bool:
        """Per-channel arithmetic and PRelu have one, once a pass has written it as a depthwise convolution."""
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

    def _is_at_hand(self, value: ir.Value) -> bool:
        """Whether reading the value from a grid adds no rounding, or hardly any."""
        return (
            value in self._produced
            or value in self._sources
            or is_multiplier(value)
            or (is_constant(value) and self._can_quantize(value))
        )

    def _release_dead_ends(self) -> None:
        placements, absent = self._placements, Placement()
        for node in reversed(self._nodes):
            own = placements.get(node, absent)
            if node in self._anchors or not own.rounds_output:
                continue
            uses = (use for value in (own.fused or node).outputs for use in value.uses())
            if not any(slot in placements.get(reader, absent).quantized_inputs for reader, slot in uses):
                del placements[node]
                if own.fused:
                    del placements[own.fused]

    def _add_residuals(self) -> None:
        """A convolution fuses with the Add behind it only if the other branch arrives quantized."""
        convolutions = {node for node in self._anchors if is_convolution(node)}
        convolved = {input_of(node) for node in convolutions}
        precision = Precision(Mode.INTEGER, self._assignment.default.activations)
        for node in self._nodes:
            if op(node) != "Add" or any(map(is_constant, node.inputs)) or self._assignment.refusal(node):
                continue
            branches = [input_of(node, slot) for slot in (0, 1)]
            direct = [value.producer() in convolutions for value in branches]
            skip = (
                int(direct[0]) if any(direct) else next((slot for slot in (0, 1) if branches[slot] in convolved), None)
            )
            if skip is not None and self._can_quantize(branches[skip]):
                self._placements[node] = Placement(precision, Reason.RESIDUAL, (skip,))


def _explain_the_rest(
    model: ir.Model,
    placements: dict[ir.Node, Placement],
    weighted: set[ir.Node],
    scheme: Scheme,
    assignment: Assignment,
) -> None:
    feeds_a_layer = leading_to(weighted, model.graph.all_nodes())
    for node in model.graph.all_nodes():
        is_open = node not in placements or placements[node].reason is Reason.NO_WEIGHTS
        if is_open and op(node) in scheme.target.npu_ops and op(node) != "Cast" and float_slots(node):
            # Its grids come last, so that the rewrites before may still treat it as float.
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
