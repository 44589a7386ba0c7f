"""From where the error arises to the changes of precision that remove it, cheapest first.

Time is estimated from the graph, in integer multiply-accumulates, so that a model always gets the same fallbacks.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantkit.algorithms.mixed_precision.node_times import NodeTimes
from quantkit.algorithms.simulation import Switch
from quantkit.backend.context import ModelContext
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.precision import IN_FLOAT, SIXTEEN_BITS, Precision, Reason
from quantkit.core.modes import Mode
from quantkit.core.types import Feed
from quantkit.graph.costs import count_elements, count_macs
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import input_of, is_constant, name_of, op
from quantkit.runtime.providers import Runtime

# What a float multiply-accumulate costs, and what reading or writing one number does.
_FLOAT_MAC = 2.0
_ELEMENT = 16.0
# Of the layer's own time: for scaling its tokens, and for 16-bit activations.
_TOKEN_SCALES = 0.15
_SIXTEEN_BITS = 0.8
# A float weight takes three more bytes. Growing the model by a third counts as much as doubling its time.
_SIZE_FOR_TIME = 3.0
# How far back a tensor may have its format from.
_MOST_HOPS = 4


@dataclass(frozen=True)
class Candidate:
    """A point on the way from the default to float. Its choices include those of the candidates before it."""

    choices: Mapping[str, Choice]
    # Shares of the default's error, of its time, and of the model's multiply-accumulates.
    removed: float
    slowdown: float
    float_macs: float


class Fallbacks:
    """With `plain_float`, every fallback is one that --exclude repeats."""

    def __init__(
        self,
        context: ModelContext,
        plan: Plan,
        feed: Feed,
        reason: Reason,
        plain_float: bool = False,
        times: NodeTimes | None = None,
    ) -> None:
        self._plan, self._reason, self._plain_float = plan, reason, plain_float
        self._own = {name_of(node) for node in context.base.graph.all_nodes()}
        # Judged before the rewrites, which may have made a matrix product of a convolution.
        self._read_tokens = {name_of(node) for node, layer in find_layers(context.base).items() if layer.reads_tokens}
        self._tables = {
            name_of(node): [name_of(each) for each in layer.weight.value.consumers() if op(each) == "Gather"]
            for node, layer in find_layers(context.base).items()
        }
        self._twins = _twins(context.base)
        self._macs = count_macs(plan.model, feed, context.source.label, Runtime(threads=context.runtime.threads))
        self.all_macs = sum(self._macs.values()) or 1
        nodes = [node for node in plan.placements if node in plan.quantized_inputs or node in plan.layers]
        ends = {node: (input_of(node), next(value for value in node.outputs if value.name)) for node in nodes}
        watched = list(dict.fromkeys(value for pair in ends.values() for value in pair if not is_constant(value)))
        sizes = count_elements(plan.model, watched, feed, context.source.label)
        self._traffic = {
            name_of(node): _ELEMENT * sum(sizes.get(name_of(value), 0) for value in pair) for node, pair in ends.items()
        }
        self._time = sum(self._macs.values()) + sum(self._traffic.values()) + 1
        self._weights = {name_of(node): layer.weight.size for node, layer in plan.layers.items()}

        # What a layer's float kernel measurably takes longer than its integer one, in the estimate's units.
        self._measured = {
            name: max(times.floats[name] - own, 0) * self._time / times.total
            for name, own in (times.integers.items() if times else ())
            if times and name in times.floats
        }

    def candidates(
        self,
        errors: Mapping[Switch, float],
        most_slowdown: float = math.inf,
        most_macs: float = 1.0,
        only: Mode | None = None,
        ends_in_float: bool = False,
        is_whole_model: bool = True,
    ) -> list[Candidate]:
        """Each candidate adds the fallback that removes the most error for what it adds to the cost.

        With `ends_in_float`, what the cheap fallbacks touched goes on to float once they are used up.
        """
        offered = {switch: self._fallback(switch) for switch, error in errors.items() if error > 0}
        cheap = {
            switch: choices
            for switch, choices in offered.items()
            if choices and all(only in (None, choice.precision.mode) for choice in choices.values())
        }
        in_float = {switch: self._in_float(choices) for switch, choices in cheap.items()}
        total = sum(errors.values()) or 1.0
        last = Candidate({}, 0.0, 0.0, 0.0)
        found: list[Candidate] = []
        for pending in (cheap, in_float) if ends_in_float else (cheap,):
            while pending:
                worth = {switch: errors[switch] / self._cost(each, last.choices) for switch, each in pending.items()}
                # Ranking again for each fallback would be quadratic, so a few of the best are taken at a time.
                for switch in sorted(worth, key=worth.__getitem__, reverse=True)[: 1 + len(errors) // 200]:
                    following = self._extended(last, pending.pop(switch), errors[switch] / total)
                    is_affordable = following.slowdown <= most_slowdown and following.float_macs <= most_macs + 1e-9
                    if not is_affordable or (is_whole_model and self._leaves_no_layer(following)):
                        continue
                    if following.choices != last.choices:
                        found.append(following)
                    elif found:
                        found[-1] = following  # an earlier fallback has removed this error too
                    last = following
        return found

    def _in_float(self, names: Collection[str]) -> dict[str, Choice]:
        """A table that is tied to one of these layers goes along, since its float weights are now stored anyway."""
        tied = (table for name in names for table in self._tables.get(name, ()))
        return dict.fromkeys((*names, *tied), Choice(IN_FLOAT, self._reason))

    def _extended(self, earlier: Candidate, choices: Mapping[str, Choice], removed: float) -> Candidate:
        added = _wider(choices, earlier.choices)
        macs = sum(self._macs.get(name, 0) for name in added if name not in earlier.choices)
        return Candidate(
            {**earlier.choices, **added},
            min(earlier.removed + removed, 1.0),
            earlier.slowdown + self._extra_time(added, earlier.choices),
            earlier.float_macs + macs / self.all_macs,
        )

    def _extra_time(self, added: Mapping[str, Choice], chosen: Mapping[str, Choice]) -> float:
        delays = (self._delay(name, choice) - self._delay(name, chosen.get(name)) for name, choice in added.items())
        return sum(delays) / self._time

    def _cost(self, choices: Mapping[str, Choice], chosen: Mapping[str, Choice]) -> float:
        added = _wider(choices, chosen)
        floated = sum(self._weights.get(name, 0) for name, each in added.items() if each.precision.mode is Mode.FLOAT)
        growth = 3 * floated / (sum(self._weights.values()) or 1)
        return max(self._extra_time(added, chosen), 0) + _SIZE_FOR_TIME * growth + 1e-4

    def _leaves_no_layer(self, candidate: Candidate) -> bool:
        layers = self._weights.keys() & self._own
        return all(name in candidate.choices and candidate.choices[name].precision == IN_FLOAT for name in layers)

    def _delay(self, name: str, choice: Choice | None) -> float:
        if choice is None:
            return 0.0
        macs, traffic = self._macs.get(name, 0), self._traffic.get(name, 0)
        match choice.precision.mode:
            case Mode.DYNAMIC:
                return _TOKEN_SCALES * (macs + traffic)
            case Mode.INTEGER:
                return _SIXTEEN_BITS * (macs + traffic)
        # A layer's tensors also have to be converted at the edge of the integer part.
        return self._measured.get(name, (_FLOAT_MAC - 1) * macs) + traffic * (name in self._weights) / 2

    def _fallback(self, switch: Switch) -> dict[str, Choice]:
        plan, target = self._plan, self._plan.scheme.target
        if isinstance(switch, ir.Node):
            own = plan.precision(switch)
            if own.mode is Mode.BLOCKS and not self._plain_float:
                return self._named(
                    {switch: own.dynamic(plan.layers[switch].reads_tokens) if target.dynamic_ops else own.stored()}
                )
            if self._scales_tokens(switch):
                return self._named({switch: own.dynamic(per_token=True)})  # its weights are then fitted on its rows
            return {} if target.npu_ops and not self._plain_float else self._named({switch: IN_FLOAT})
        writer = plan.writers.get(switch)
        nodes = [
            node
            for node, slot in switch.uses()
            if slot in plan.quantized_inputs.get(node, ()) or (slot == 0 and plan.mode(node) is Mode.DYNAMIC)
        ]
        nodes += [writer] if writer else []
        if target.npu_ops and not self._plain_float:
            wide = SIXTEEN_BITS
            layers = [*(node for node in nodes if self._sets_format(node)), *self._layers_behind(switch, _MOST_HOPS)]
            return self._named(
                {
                    node: replace(plan.assignment.default, activations=wide)
                    for node in layers
                    if plan.activations(node) != wide
                }
            )
        return self._named({node: self._unrounded(node) for node in nodes})

    def _unrounded(self, node: ir.Node) -> Precision:
        if node not in self._plan.layers or self._plain_float:
            return IN_FLOAT
        own = self._plan.precision(node)
        return own.dynamic(per_token=True) if self._scales_tokens(node) else own.stored()

    def _scales_tokens(self, node: ir.Node) -> bool:
        """Whether a scale for each token is open to it, and would be new."""
        scheme, own = self._plan.scheme, self._plan.precision(node)
        allowed = scheme.target.scales_tokens and scheme.allows_token_scales and not self._plain_float
        is_new = own.mode is not Mode.STORED and own != own.dynamic(per_token=True)
        return allowed and is_new and name_of(node) in self._read_tokens

    def _sets_format(self, node: ir.Node) -> bool:
        return (node in self._plan.layers or op(node) == "MatMul") and name_of(node) in self._own

    def _layers_behind(self, value: ir.Value, hops: int) -> Iterator[ir.Node]:
        """The layers whose format a tensor has, through the nodes that follow their inputs'."""
        if (node := self._plan.writers.get(value)) is not None and hops:
            if self._sets_format(node):
                yield node
            else:
                for slot in self._plan.quantized_inputs[node]:
                    yield from self._layers_behind(input_of(node, slot), hops - 1)

    def _named(self, precisions: Mapping[ir.Node, Precision]) -> dict[str, Choice]:
        """A node that a pass added has no say of its own; it goes when those around it do."""
        return {
            name: Choice(each, self._reason)
            for node, each in precisions.items()
            if name_of(node) in self._own
            for name in (name_of(node), *self._twins.get(name_of(node), ()))
        }


def _twins(model: ir.Model) -> dict[str, list[str]]:
    """The same layer in the other branches of an If. They share its weights, and one sample runs only one of them."""
    sharing: dict[object, list[ir.Node]] = defaultdict(list)
    for node, layer in find_layers(model).items():
        sharing[layer.weight.value, layer.family].append(node)
    return {
        name_of(node): [name_of(other) for other in nodes if other.graph is not node.graph]
        for nodes in sharing.values()
        for node in nodes
    }


def _rank(choice: Choice | None) -> int:
    return (
        0 if choice is None else 1 + (Mode.INTEGER, Mode.DYNAMIC, Mode.STORED, Mode.FLOAT).index(choice.precision.mode)
    )


def _wider(choices: Mapping[str, Choice], chosen: Mapping[str, Choice]) -> dict[str, Choice]:
    """Those that give a node more precision than it has been given already."""
    return {name: choice for name, choice in choices.items() if _rank(choice) > _rank(chosen.get(name))}
