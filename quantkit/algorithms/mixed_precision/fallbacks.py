"""A fallback gives some nodes more precision, so that one quantizer's error goes away. The cheapest are taken first."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantkit.algorithms.mixed_precision.cost_model import CostModel
from quantkit.algorithms.mixed_precision.node_times import NodeTimes
from quantkit.algorithms.simulation import Switch
from quantkit.backend.context import ModelContext
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.precision import IN_FLOAT, SIXTEEN_BITS, Precision, Reason
from quantkit.core.modes import Mode
from quantkit.core.types import Feed
from quantkit.graph.layers import Layer, find_layers
from quantkit.graph.nodes import input_of, name_of, op

# Growing the model by a third counts as much as doubling its time.
_SIZE_FOR_TIME = 3.0
# Every fallback costs at least this, so that free ones are still ranked by the error that they remove.
_LEAST_COST = 1e-4
# Ranking again after each fallback would be quadratic, so the fallbacks are ranked about this many times at most.
_MOST_RANKINGS = 200
# The search for the layer that sets a tensor's format goes back through at most this many nodes.
_MOST_HOPS = 4
_MODES_BY_RISING_PRECISION = (Mode.INTEGER, Mode.BLOCKS, Mode.DYNAMIC, Mode.STORED, Mode.FLOAT)


@dataclass(frozen=True)
class Candidate:
    """A candidate lies on the way from the default to float. Its choices include those of the candidates before it."""

    choices: Mapping[str, Choice]
    # The share of the default's error that it removes.
    removed: float
    # The time that it adds, as a share of the default's.
    slowdown: float
    # The share of the model's multiply-accumulates that is in the nodes that it changes.
    float_macs: float


NO_FALLBACK = Candidate({}, removed=0.0, slowdown=0.0, float_macs=0.0)


def first_to_remove(candidates: Sequence[Candidate], share: float) -> Candidate:
    """Return the first candidate that removes this share of the error, or else the last."""
    for candidate in candidates:
        if candidate.removed >= share:
            return candidate
    return candidates[-1]


class Fallbacks:
    """This finds the fallback for each quantizer of a plan, and orders them by the error removed for their cost.

    With `plain_float`, every fallback is to float, so that --exclude can repeat it.
    """

    def __init__(
        self,
        context: ModelContext,
        plan: Plan,
        feed: Feed,
        reason: Reason,
        plain_float: bool = False,
        times: NodeTimes | None = None,
    ) -> None:
        self._plan = plan
        self._reason = reason
        self._plain_float = plain_float
        self._original_nodes = {name_of(node) for node in context.base.graph.all_nodes()}
        original_layers = find_layers(context.base)
        # This is judged before the rewrites, which may have made a matrix product of a convolution.
        self._token_layers = {name_of(node) for node, layer in original_layers.items() if layer.reads_tokens}
        self._tied_lookups: dict[str, list[str]] = {}
        for node, layer in original_layers.items():
            consumers = layer.weight.value.consumers()
            self._tied_lookups[name_of(node)] = [name_of(reader) for reader in consumers if op(reader) == "Gather"]
        self._copies = _copies_in_other_branches(original_layers)
        self._costs = CostModel(context, plan, feed, times)
        self.all_macs = self._costs.all_macs

    def candidates(
        self,
        errors: Mapping[Switch, float],
        most_slowdown: float = math.inf,
        most_macs: float = 1.0,
        only: Mode | None = None,
        ends_in_float: bool = False,
        is_whole_model: bool = True,
    ) -> list[Candidate]:
        """List candidates greedily: each adds the fallback that removes the most error for what it adds to the cost.

        With `only`, just the fallbacks to that mode are used. With `ends_in_float`, the nodes that the fallbacks
        touched go on to float once those are used up. A whole model always keeps one quantized layer.
        """
        cheapest = self._cheapest_fallbacks(errors, only)
        stages = [cheapest]
        if ends_in_float:
            stages.append({switch: self._in_float(choices) for switch, choices in cheapest.items()})
        total_error = sum(errors.values()) or 1.0
        taken_at_once = 1 + len(errors) // _MOST_RANKINGS
        current = NO_FALLBACK
        found: list[Candidate] = []
        for pending in stages:
            while pending:
                for switch in self._ranked(pending, errors, current)[:taken_at_once]:
                    extended = self._extended(current, pending.pop(switch), errors[switch] / total_error)
                    is_affordable = extended.slowdown <= most_slowdown and extended.float_macs <= most_macs + 1e-9
                    if not is_affordable or (is_whole_model and self._leaves_no_layer(extended)):
                        continue
                    if extended.choices != current.choices:
                        found.append(extended)
                    elif found:
                        # An earlier fallback has removed this error too.
                        found[-1] = extended
                    current = extended
        return found

    def _cheapest_fallbacks(self, errors: Mapping[Switch, float], only: Mode | None) -> dict[Switch, dict[str, Choice]]:
        """Return the fallback of each quantizer that causes an error and has one."""
        fallbacks = {}
        for switch, error in errors.items():
            choices = self._fallback(switch) if error > 0 else {}
            has_allowed_mode = only is None or all(choice.precision.mode is only for choice in choices.values())
            if choices and has_allowed_mode:
                fallbacks[switch] = choices
        return fallbacks

    def _ranked(
        self, fallbacks: Mapping[Switch, Mapping[str, Choice]], errors: Mapping[Switch, float], current: Candidate
    ) -> list[Switch]:
        """Sort the quantizers by their error for each unit that their fallback would cost, the largest first."""

        def error_per_cost(switch: Switch) -> float:
            return errors[switch] / self._added_cost(fallbacks[switch], current.choices)

        return sorted(fallbacks, key=error_per_cost, reverse=True)

    def _in_float(self, names: Collection[str]) -> dict[str, Choice]:
        """Choose float for these nodes, and for the tables tied to them, whose float weights are then stored anyway."""
        all_names = list(names)
        for name in names:
            all_names += self._tied_lookups.get(name, ())
        return dict.fromkeys(all_names, Choice(IN_FLOAT, self._reason))

    def _extended(self, earlier: Candidate, choices: Mapping[str, Choice], removed: float) -> Candidate:
        """Return the earlier candidate with one more fallback, which removes this share of the error."""
        added = _more_precise(choices, earlier.choices)
        added_macs = sum(self._costs.macs.get(name, 0) for name in added if name not in earlier.choices)
        return Candidate(
            choices={**earlier.choices, **added},
            removed=min(earlier.removed + removed, 1.0),
            slowdown=earlier.slowdown + self._costs.added_slowdown(added, earlier.choices),
            float_macs=earlier.float_macs + added_macs / self.all_macs,
        )

    def _added_cost(self, choices: Mapping[str, Choice], chosen: Mapping[str, Choice]) -> float:
        """Weigh the time and the size that these choices add to the ones already chosen."""
        added = _more_precise(choices, chosen)
        slowdown = max(self._costs.added_slowdown(added, chosen), 0)
        return slowdown + _SIZE_FOR_TIME * self._costs.added_size(added) + _LEAST_COST

    def _leaves_no_layer(self, candidate: Candidate) -> bool:
        """Return whether the candidate puts every layer of the original model in float."""
        layers = self._costs.weight_counts.keys() & self._original_nodes
        return all(name in candidate.choices and candidate.choices[name].precision == IN_FLOAT for name in layers)

    def _fallback(self, switch: Switch) -> dict[str, Choice]:
        """Return the cheapest choices that remove most of one quantizer's error. There may be none."""
        if isinstance(switch, ir.Node):
            return self._choices_by_name(self._weight_fallback(switch))
        return self._choices_by_name(self._activation_fallback(switch))

    def _weight_fallback(self, node: ir.Node) -> dict[ir.Node, Precision]:
        """Return the next precision for a layer whose weights round badly. An NPU has none."""
        if self._plain_float:
            return {node: IN_FLOAT}
        plan = self._plan
        target = plan.scheme.target
        precision = plan.precision(node)
        if precision.mode is Mode.BLOCKS:
            if target.has_only_blocks:
                wider = precision.in_8_bit_blocks()
                return {node: IN_FLOAT if wider == precision else wider}
            if target.dynamic_ops:
                return {node: precision.dynamic(plan.layers[node].reads_tokens)}
            return {node: precision.stored()}
        if self._can_add_token_scales(node):
            # The weights of such a layer are rounded with GPTQ.
            return {node: precision.dynamic(per_token=True)}
        if target.npu_ops:
            return {}
        return {node: IN_FLOAT}

    def _activation_fallback(self, tensor: ir.Value) -> dict[ir.Node, Precision]:
        """Return new precisions for the nodes that quantize a tensor. On an NPU they get 16-bit activations."""
        plan = self._plan
        nodes = []
        for node, slot in tensor.uses():
            is_static = slot in plan.quantized_inputs.get(node, ())
            if is_static or (slot == 0 and plan.mode(node) is Mode.DYNAMIC):
                nodes.append(node)
        if writer := plan.writers.get(tensor):
            nodes.append(writer)
        if self._plain_float or not plan.scheme.target.npu_ops:
            return {node: self._without_static_activations(node) for node in nodes}
        layers = [node for node in nodes if self._sets_format(node)]
        layers += self._format_sources(tensor, _MOST_HOPS)
        wider = replace(plan.assignment.default, activations=SIXTEEN_BITS)
        return {node: wider for node in layers if plan.activations(node) != SIXTEEN_BITS}

    def _without_static_activations(self, node: ir.Node) -> Precision:
        """Return the cheapest precision in which the node's activations have per-token scales, or stay in float."""
        if node not in self._plan.layers or self._plain_float:
            return IN_FLOAT
        precision = self._plan.precision(node)
        if self._can_add_token_scales(node):
            return precision.dynamic(per_token=True)
        return precision.stored()

    def _can_add_token_scales(self, node: ir.Node) -> bool:
        """Return whether the layer may have a scale for each token, and does not have one yet."""
        scheme = self._plan.scheme
        precision = self._plan.precision(node)
        allowed = scheme.target.scales_tokens and scheme.allows_token_scales and not self._plain_float
        is_new = precision.mode is not Mode.STORED and precision != precision.dynamic(per_token=True)
        return allowed and is_new and name_of(node) in self._token_layers

    def _sets_format(self, node: ir.Node) -> bool:
        """Return whether the node has an activation format of its own. Other nodes follow their inputs."""
        return (node in self._plan.layers or op(node) == "MatMul") and name_of(node) in self._original_nodes

    def _format_sources(self, tensor: ir.Value, hops: int) -> Iterator[ir.Node]:
        """Yield the nearest layers upstream of a tensor, from which it has its format."""
        writer = self._plan.writers.get(tensor)
        if writer is None or not hops:
            return
        if self._sets_format(writer):
            yield writer
            return
        for slot in self._plan.quantized_inputs[writer]:
            yield from self._format_sources(input_of(writer, slot), hops - 1)

    def _choices_by_name(self, precisions: Mapping[ir.Node, Precision]) -> dict[str, Choice]:
        """Turn precisions into choices for the original model's nodes, and for their copies in other branches."""
        choices = {}
        for node, precision in precisions.items():
            # A node that a pass added has no choice of its own. It follows the nodes around it.
            if name_of(node) not in self._original_nodes:
                continue
            for name in (name_of(node), *self._copies.get(name_of(node), ())):
                choices[name] = Choice(precision, self._reason)
        return choices


def _copies_in_other_branches(layers: Mapping[ir.Node, Layer]) -> dict[str, list[str]]:
    """Map each layer's name to those of the layers with the same weights in the other branches of an If.

    One sample runs only one of them, so its measured error has to stand for them all.
    """
    by_weights: dict[object, list[ir.Node]] = defaultdict(list)
    for node, layer in layers.items():
        by_weights[layer.weight.value, layer.family].append(node)
    copies = {}
    for nodes in by_weights.values():
        for node in nodes:
            copies[name_of(node)] = [name_of(other) for other in nodes if other.graph is not node.graph]
    return copies


def _precision_rank(choice: Choice | None) -> int:
    """Return a number that rises with the precision. A node without a choice is at the default, which is lowest."""
    if choice is None:
        return 0
    return 1 + _MODES_BY_RISING_PRECISION.index(choice.precision.mode)


def _more_precise(choices: Mapping[str, Choice], chosen: Mapping[str, Choice]) -> dict[str, Choice]:
    """Return the choices that give a node more precision than it has been given already."""
    return {
        name: choice for name, choice in choices.items() if _precision_rank(choice) > _precision_rank(chosen.get(name))
    }
