"""What every fusion shares: the facts that it may rest on, and a way to say why a match failed."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import name_of, op, operator_of, subgraphs_of
from quantkit.graph.operators import Family
from quantkit.graph.symbolic.inference import infer_facts
from quantkit.graph.symbolic.sizes import Unknown


class NoMatch(Exception):
    """A piece of the graph is not what it looked like, and stays as it is. The message completes "because ..."."""


@dataclass
class Matches:
    count: int = 0
    # How many candidates stayed as they were, for each reason.
    failures: Counter[str] = field(default_factory=Counter)


def rewrite_each(candidates: list[ir.Node], rewrite: Callable[[ir.Node], None]) -> Matches:
    """Try a rewrite at each node. A rewrite must not change the graph before it has matched."""
    matches = Matches()
    for node in candidates:
        try:
            rewrite(node)
        except NoMatch as failure:
            matches.failures[str(failure)] += 1
        except Unknown:
            matches.failures["the graph does not give the shape of one of its tensors"] += 1
        else:
            matches.count += 1
    return matches


def nodes_of_type(model: ir.Model, op_type: str) -> list[ir.Node]:
    return [node for node in model.graph.all_nodes() if op(node) == op_type]


class Analysis:
    """The facts about a model's tensors. They go by name, so they stay true while the model is rewritten."""

    def __init__(self, model: ir.Model, activations: set[str], leading_operands: Mapping[ir.Node, int]) -> None:
        self.facts = infer_facts(model, leading_operands)
        self._activations = activations

    def is_activation(self, value: ir.Value | None) -> bool:
        return value is not None and value.name in self._activations


def find_activations(model: ir.Model) -> set[str]:
    """Name the tensors that are computed from a layer's output. The others are sizes, masks and positions."""
    layers = find_layers(model)
    activations: set[ir.Value | None] = set()

    def visit(graph: ir.Graph) -> None:
        for node in graph:
            bodies = subgraphs_of(node)
            for body in bodies:
                visit(body)
            layer = layers.get(node)
            # The product that turns positions into angles has a weight of one column.
            projects = layer is not None and layer.family is not Family.TABLE and layer.weight.columns > 1
            passes_on = not operator_of(node).reads_shape_only and not activations.isdisjoint(node.inputs)
            if projects or passes_on or any(not activations.isdisjoint(body.outputs) for body in bodies):
                activations.update(node.outputs)

    visit(model.graph)
    return {name_of(value) for value in activations if value is not None}
