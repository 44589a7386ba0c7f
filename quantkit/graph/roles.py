"""What a tensor is to its neighbours: where its channels lie, and how its readers respond to it."""

import math

import onnx_ir as ir

from quantkit.graph.nodes import (
    array_of,
    attribute,
    clip_bounds,
    input_of,
    is_constant,
    only_moves_values,
    op,
    operator_of,
    optional_input,
    other_input,
    rank_of,
    readers,
    scalar_of,
    sole_reader,
)
from quantkit.graph.operators import Channels, Family

# The curve's name and the bounds that its input is clipped to first: the fields of numerics' Response.
ResponseSpec = tuple[str, float, float]
LINEAR: ResponseSpec = ("linear", -math.inf, math.inf)


def channel_axes(model: ir.Model) -> dict[ir.Value, int]:
    """1 or -1, for the tensors that have channels. A weighted reader has the last word."""
    axes: dict[ir.Value, int] = {}
    for node in model.graph.all_nodes():
        known = next((axes[value] for value in node.inputs if value in axes), None)
        row = operator_of(node)
        if row.channels is None:
            continue
        if row.channels is not Channels.AS_INPUT:
            known = 1 if row.channels is Channels.FIRST else -1
            if row.family in (Family.CONVOLUTION, Family.MATRIX):
                axes[input_of(node)] = known
        if known is not None:
            axes |= dict.fromkeys(node.outputs, known)
    return axes


def is_spatial_mean(node: ir.Node) -> bool:
    """Whether a ReduceMean averages a batch of feature maps over their height and width."""
    listed = optional_input(node, 1)
    axes = array_of(listed) if listed is not None and is_constant(listed) else attribute(node, "axes", ())
    return rank_of(input_of(node)) == 4 and sorted(axis % 4 for axis in axes) == [2, 3]


def is_multiplier(value: ir.Value) -> bool:
    """Whether it lies in 0..1 by construction, and only multiplies others. Here, a gate is something else."""
    producer = value.producer()
    bounded = op(producer) in ("Sigmoid", "HardSigmoid") or clip_bounds(producer) == (0, 1)
    return bounded and not value.is_graph_output() and all(op(node) == "Mul" for node in readers(value))


def response_to(value: ir.Value) -> ResponseSpec:
    """What all the readers of a value do with it, seen through the nodes that only move it."""
    found, pending = set(), [value]
    while pending:
        current = pending.pop()
        nodes = readers(current)
        if current.is_graph_output():
            return LINEAR
        if curve := _self_multiplied(current, nodes):
            found.add((curve, *LINEAR[1:]))
            continue
        for node in nodes:
            if only_moves_values(node) and node.inputs[0] is current:
                pending.extend(node.outputs)
            else:
                found.add(_response_of(node, current))
    return found.pop() if len(found) == 1 else LINEAR


def _response_of(node: ir.Node, value: ir.Value) -> ResponseSpec:
    if node.inputs[0] is not value:
        return LINEAR
    if bounds := clip_bounds(node):
        return "linear", *bounds
    if op(node) == "HardSigmoid" and (alpha := attribute(node, "alpha", 0.2)) > 0:
        beta = attribute(node, "beta", 0.5)
        return "linear", -beta / alpha, (1 - beta) / alpha
    return operator_of(node).curve or "linear", *LINEAR[1:]


def _self_multiplied(value: ir.Value, nodes: list[ir.Node]) -> str | None:
    """The curve of x * multiplier(x), where those two nodes are all that read x."""
    if len(nodes) != 2:
        return None
    for multiplier, product in (nodes, nodes[::-1]):
        if op(product) != "Mul":
            continue
        if (
            op(multiplier) == "Div"
            and is_constant(multiplier.inputs[1])
            and op(sole_reader(multiplier.outputs[0])) == "Erf"
        ):
            return "gelu" if abs((scalar_of(multiplier.inputs[1]) or 0) - math.sqrt(2)) < 1e-3 else None
        if other_input(product, value) is multiplier.outputs[0] and sole_reader(multiplier.outputs[0]) is product:
            if op(multiplier) == "Sigmoid":
                return "silu"
            if op(multiplier) == "HardSigmoid" and abs(attribute(multiplier, "alpha", 0.2) - 1 / 6) < 1e-4:
                return "hardswish" if attribute(multiplier, "beta", 0.5) == 0.5 else None
    return None


def swish_result(value: ir.Value) -> ir.Value | None:
    """x * multiplier(x), where a SiLU or a hard swish is all that reads x."""
    nodes = readers(value)
    if value.is_graph_output() or _self_multiplied(value, nodes) not in ("silu", "hardswish"):
        return None
    return next(node.outputs[0] for node in nodes if op(node) == "Mul")


def is_rectified(value: ir.Value) -> bool:
    """Whether a Relu or a GELU made it, so that it is never far below zero."""
    node = value.producer()
    if op(node) == "Mul" and node is not None:
        factors = [each for each in node.inputs if each is not None and not is_constant(each)]
        if len(factors) == 1:
            return min(scalar_of(each) or 0 for each in node.inputs if each not in factors) > 0 and is_rectified(
                factors[0]
            )
        return any(_self_multiplied(each, readers(each)) == "gelu" for each in factors)
    return op(node) == "Relu" or operator_of(node).curve == "gelu"
