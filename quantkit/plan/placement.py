"""Where the grids go. Every rule looks at structure alone.

Weighted nodes are the anchors. Another node runs on integers only if it lies between two of them, joined to both
by nodes that also can. That keeps in float the head of a detector, and the masks, norms and residuals of a transformer.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.affine import channel_scaling
from quantkit.graph.layers import Layer, find_layers
from quantkit.graph.nodes import (
    array_of,
    attribute,
    clip_bounds,
    input_of,
    is_constant,
    leading_to,
    only_moves_values,
    op,
    readers,
    sole_reader,
)
from quantkit.graph.roles import channel_axes, is_gate
from quantkit.graph.weighted import find_products
from quantkit.plan.plan import Decision, Plan
from quantkit.plan.scheme import Scheme
from quantkit.plan.selection import Selection
from quantkit.plan.targets import Target
from quantkit.plan.weights import UNSEEN, Obstacle, choose_formats, decide_layers

_LARGEST_CONSTANT = 1e4


def make_plan(
    model: ir.Model,
    scheme: Scheme,
    selection: Selection,
    obstacle: Obstacle = lambda value: None,
    lowering: bool = False,
) -> Plan:
    """With `lowering`, nodes count as integer if they would be once written as a depthwise convolution."""

    def blocked(value: ir.Value) -> str | None:
        return None if is_constant(value) or is_gate(value) else obstacle(value)

    def layer_obstacle(layer: Layer) -> str | None:
        needs_output = _needs_output_grid(layer.node, scheme.target)
        return blocked(layer.source) or (blocked(_landing(layer.node, selection)) if needs_output else None)

    found = find_layers(model)
    decisions = decide_layers(model, found, scheme, selection, layer_obstacle)
    layers = {node: layer for node, layer in found.items() if decisions[node].mode != "float"}
    for product in find_products(model):
        if product.is_quantized:
            decisions[product.node] = Decision("quantized", "it is already quantized")
        elif product.node not in decisions:
            decisions[product.node] = Decision(
                "float", "its weights are not float32 constants" if product.weight else "it has no weights"
            )
    plan = Plan(scheme, decisions, layers, choose_formats(layers, decisions, scheme))
    if scheme.is_static:
        _Placer(model, plan, selection, blocked, lowering).place(anchorless=not found)
    _explain_the_rest(model, plan, selection)
    return plan


def _needs_output_grid(node: ir.Node, target: Target) -> bool:
    # A matrix product may have a float output, but is not fused if a Relu or Clip comes next.
    clipped = op(sole_reader(node.outputs[0])) in ("Relu", "Clip")
    return op(node) in target.output_grids or (clipped and bool(target.output_grids))


def _fusable(node: ir.Node, selection: Selection) -> ir.Node | None:
    """The Relu or Clip behind a node, if an output grid can do its work. A grid always holds zero."""
    follower = sole_reader(node.outputs[0])
    bounds = clip_bounds(follower)
    if follower is None or bounds is None or not bounds[0] <= 0 <= bounds[1] or selection.excludes(follower):
        return None
    return follower


def _landing(node: ir.Node, selection: Selection) -> ir.Value:
    return (_fusable(node, selection) or node).outputs[0]


class _Placer:
    def __init__(self, model: ir.Model, plan: Plan, selection: Selection, obstacle: Obstacle, lowering: bool) -> None:
        self._nodes = list(model.graph.all_nodes())
        self._plan, self._selection, self._obstacle = plan, selection, obstacle
        self._target = plan.scheme.target
        self._anchors = {layer.node for layer in plan.integer_layers()}
        self._sources = {input_of(node) for node in self._anchors}
        self._axes = channel_axes(model) if lowering and self._target.other_ops else {}
        self._produced: set[ir.Value] = set()
        self._activations: set[ir.Node] = set()

    def place(self, anchorless: bool) -> None:
        """A model with no weighted node has no head to protect, so whatever can run on integers does."""
        for node in self._nodes:
            if node in self._anchors:
                self._take(node, (0,), with_output=self._wants_output_grid(node))
            elif node not in self._activations and (slots := self._integer_inputs(node, anchorless)):
                self._take(node, slots, with_output=True)
        if not anchorless:
            self._release_dead_ends()
        if self._target.residual_grids:
            self._add_residuals()
        self._assign_owners()
        for node in self._plan.grid_outputs:
            self._plan.decisions.setdefault(node, Decision("integer"))
        for activation in self._plan.fused.values():
            self._plan.decisions[activation] = Decision("integer", "the grid before it does its work")

    def _take(self, node: ir.Node, slots: tuple[int, ...], with_output: bool) -> None:
        self._plan.grid_inputs[node] = slots
        if not with_output:
            return
        activation = None if only_moves_values(node) or op(node) == "Concat" else _fusable(node, self._selection)
        if activation is not None:
            self._plan.fused[node] = activation
            self._activations.add(activation)
        self._plan.grid_outputs[node] = outputs = tuple((activation or node).outputs)
        self._produced.update(outputs)

    def _wants_output_grid(self, node: ir.Node) -> bool:
        if _needs_output_grid(node, self._target):
            return True
        # Where the output is only ever quantized again, the kernel may as well do it.
        output = _landing(node, self._selection)
        onward = all(reader in self._anchors and reader.inputs[0] is output for reader in readers(output))
        return bool(self._target.output_grids) and onward and output in self._sources and not output.is_graph_output()

    def _integer_inputs(self, node: ir.Node, anchorless: bool) -> tuple[int, ...]:
        if node in self._plan.decisions or not self._has_kernel(node):
            return ()
        slots = tuple(range(len(node.inputs))) if op(node) in ("Add", "Mul", "Concat") else (0,)
        inputs = [input_of(node, slot) for slot in slots]
        moves = only_moves_values(node)
        if anchorless and not moves:
            ready = all(value.dtype == ir.DataType.FLOAT and self._can_quantize(value) for value in inputs)
        else:
            ready = any(value in self._produced for value in inputs) and all(map(self._is_at_hand, inputs))
        if not ready or self._selection.refusal(node):
            return ()
        output = node.outputs[0] if op(node) == "Concat" else _landing(node, self._selection)
        if not moves and (obstacle := self._obstacle(output)):
            if obstacle != UNSEEN:  # a tensor that was left unmeasured has a better reason, which is found later
                self._plan.decisions[node] = Decision("float", obstacle)
            return ()
        return slots

    def _has_kernel(self, node: ir.Node) -> bool:
        if self._axes and channel_scaling(node, self._axes, self._target.conv_ranks):
            return True
        if op(node) not in self._target.other_ops:
            return False
        if op(node) in ("Resize", "Pad", "MaxPool"):
            return only_moves_values(node)
        return op(node) != "AveragePool" or set(attribute(node, "dilations", (1,))) == {1}

    def _can_quantize(self, value: ir.Value) -> bool:
        if is_constant(value):
            return bool(np.abs(array_of(value)).max(initial=0) < _LARGEST_CONSTANT)
        return self._obstacle(value) is None

    def _is_at_hand(self, value: ir.Value) -> bool:
        """Whether reading the value from a grid adds no rounding, or hardly any."""
        return (
            value in self._produced
            or value in self._sources
            or is_gate(value)
            or (is_constant(value) and self._can_quantize(value))
        )

    def _release_dead_ends(self) -> None:
        plan = self._plan
        for node in reversed(list(plan.grid_outputs)):
            uses = (use for value in plan.grid_outputs[node] for use in value.uses())
            if node not in self._anchors and not any(slot in plan.grid_inputs.get(reader, ()) for reader, slot in uses):
                del plan.grid_inputs[node], plan.grid_outputs[node]
                plan.fused.pop(node, None)

    def _add_residuals(self) -> None:
        """A convolution fuses with the Add behind it only if the other branch arrives quantized."""
        convolved = {input_of(node) for node in self._anchors if op(node) == "Conv"}
        for node in self._nodes:
            if op(node) != "Add" or any(map(is_constant, node.inputs)) or self._selection.refusal(node):
                continue
            branches = [input_of(node, slot) for slot in (0, 1)]
            direct = [value.producer() in self._anchors and op(value.producer()) == "Conv" for value in branches]
            skip = (
                int(direct[0]) if any(direct) else next((slot for slot in (0, 1) if branches[slot] in convolved), None)
            )
            if skip is not None and self._can_quantize(branches[skip]):
                self._plan.grid_inputs[node] = (skip,)
                self._plan.decisions[node] = Decision("integer", "its skip branch is quantized, so that it fuses")

    def _assign_owners(self) -> None:
        plan, owners = self._plan, self._plan.owners
        writers = {value: node for node, outputs in plan.grid_outputs.items() for value in outputs}
        for node, slots in plan.grid_inputs.items():
            inputs = [input_of(node, slot) for slot in slots]
            for value in inputs:
                owners.setdefault(value, value)
            for value in plan.grid_outputs.get(node, ()):
                owners[value] = owners[inputs[0]] if only_moves_values(node) else value
                if bounds := clip_bounds(plan.fused.get(node)):
                    plan.bounds[value] = bounds
            if op(node) == "Concat":
                self._share_concat_grid(node, inputs, writers)
        for value in reversed(owners):
            owners[value] = owners[owners[value]]

    def _share_concat_grid(self, concat: ir.Node, inputs: list[ir.Value], writers: dict[ir.Value, ir.Node]) -> None:
        """An input that nothing else reads is written straight onto the output's grid, and so is rounded only once."""
        plan, output = self._plan, concat.outputs[0]
        bounds = {plan.bounds.get(plan.owners[value]) for value in inputs}
        if len(bounds) == 1 and (shared := bounds.pop()):
            plan.bounds[output] = shared
        for value in inputs:
            own = value in writers and plan.owners[value] is value and sole_reader(value) is concat
            if own and plan.bounds.get(value) == plan.bounds.get(output):
                plan.owners[value] = output


def _explain_the_rest(model: ir.Model, plan: Plan, selection: Selection) -> None:
    weighted = {
        node for node, decision in plan.decisions.items() if node in plan.layers or decision.mode == "quantized"
    }
    feeds_a_layer = leading_to(weighted, model.graph.all_nodes())
    for node in reversed(list(model.graph.all_nodes())):
        if node in plan.decisions:
            continue
        if not plan.scheme.is_static:
            reason = "it has no weights"
        elif node not in feeds_a_layer and weighted:
            reason = "it follows the last weighted node"
        elif op(node) not in plan.scheme.target.other_ops:
            reason = f"{plan.scheme.target.name} has no integer kernel for it"
        else:
            reason = selection.refusal(node) or "it lies between float nodes"
        plan.decisions[node] = Decision("float", reason)
