"""Works out what a tensor is to its neighbours: where its channels lie, and how its readers respond to it."""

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

# These are the fields of numerics' Response: an activation function's name, and the bounds that clip its input.
ResponseSpec = tuple[str, float, float]
LINEAR: ResponseSpec = ("linear", -math.inf, math.inf)
# Exporters round the constants of an activation: sqrt(2) in a GELU, and 1/6 in a hard swish.
_SQRT_2_TOLERANCE = 1e-3
_SIXTH_TOLERANCE = 1e-4


def channel_axes(model: ir.Model) -> dict[ir.Value, int]:
    """Return the channel axis, 1 or -1, of each tensor for which it is known.

    A convolution or a matrix product decides the axis of its input, whatever the input's producer implied.
    """
    axes: dict[ir.Value, int] = {}
    for node in model.graph.all_nodes():
        operator = operator_of(node)
        if operator.channels is None:
            continue
        if operator.channels is Channels.AS_INPUT:
            axis = next((axes[value] for value in node.inputs if value in axes), None)
        else:
            axis = 1 if operator.channels is Channels.FIRST else -1
            if operator.family in (Family.CONVOLUTION, Family.MATRIX):
                axes[input_of(node)] = axis
        if axis is not None:
            axes |= dict.fromkeys(node.outputs, axis)
    return axes


def is_spatial_mean(node: ir.Node) -> bool:
    """Return whether a ReduceMean averages a batch of feature maps over their height and width."""
    listed = optional_input(node, 1)
    axes = array_of(listed) if listed is not None and is_constant(listed) else attribute(node, "axes", ())
    return rank_of(input_of(node)) == 4 and sorted(axis % 4 for axis in axes) == [2, 3]


def is_multiplier(value: ir.Value) -> bool:
    """Return whether the value lies in 0..1 by construction and only multiplies others, as in a SiLU."""
    producer = value.producer()
    bounded = op(producer) in ("Sigmoid", "HardSigmoid") or clip_bounds(producer) == (0, 1)
    return bounded and not value.is_graph_output() and all(op(node) == "Mul" for node in readers(value))


def response_to(value: ir.Value) -> ResponseSpec:
    """Return the activation function that all readers apply to a value, looking through nodes that only move it.

    The response is linear if the readers differ, or if the value reaches an output of the graph.
    """
    responses = set()
    pending = [value]
    while pending:
        current = pending.pop()
        if current.is_graph_output():
            return LINEAR
        nodes = readers(current)
        if curve := _self_gated_curve(current, nodes):
            responses.add((curve, -math.inf, math.inf))
            continue
        for node in nodes:
            if only_moves_values(node) and node.inputs[0] is current:
                pending.extend(node.outputs)
            else:
                responses.add(_response_of(node, current))
    return responses.pop() if len(responses) == 1 else LINEAR


def _response_of(node: ir.Node, value: ir.Value) -> ResponseSpec:
    """Return the activation function that one node applies to the value."""
    if node.inputs[0] is not value:
        return LINEAR
    if bounds := clip_bounds(node):
        return "linear", *bounds
    if op(node) == "HardSigmoid":
        alpha = attribute(node, "alpha", 0.2)
        beta = attribute(node, "beta", 0.5)
        if alpha > 0:
            # It saturates where alpha * x + beta leaves 0..1.
            return "linear", -beta / alpha, (1 - beta) / alpha
    return operator_of(node).curve or "linear", -math.inf, math.inf


def _self_gated_curve(value: ir.Value, nodes: list[ir.Node]) -> str | None:
    """Name the activation x * f(x), if the value's readers are just the Mul and the first node of f."""
    if len(nodes) != 2:
        return None
    for multiplier, product in (nodes, nodes[::-1]):
        if op(product) != "Mul":
            continue
        factor = multiplier.outputs[0]
        if op(multiplier) == "Div" and is_constant(multiplier.inputs[1]) and op(sole_reader(factor)) == "Erf":
            divisor = scalar_of(multiplier.inputs[1]) or 0
            return "gelu" if abs(divisor - math.sqrt(2)) < _SQRT_2_TOLERANCE else None
        if other_input(product, value) is not factor or sole_reader(factor) is not product:
            continue
        if op(multiplier) == "Sigmoid":
            return "silu"
        if op(multiplier) == "HardSigmoid" and abs(attribute(multiplier, "alpha", 0.2) - 1 / 6) < _SIXTH_TOLERANCE:
            return "hardswish" if attribute(multiplier, "beta", 0.5) == 0.5 else None
    return None


def swish_result(value: ir.Value) -> ir.Value | None:
    """Return the activation's output, if a SiLU or a hard swish is all that reads the value."""
    nodes = readers(value)
    if value.is_graph_output() or _self_gated_curve(value, nodes) not in ("silu", "hardswish"):
        return None
    return next(node.outputs[0] for node in nodes if op(node) == "Mul")


def is_rectified(value: ir.Value) -> bool:
    """Return whether the value comes from a Relu or a GELU, so that it is never far below zero."""
    node = value.producer()
    if node is None or op(node) != "Mul":
        return op(node) == "Relu" or operator_of(node).curve == "gelu"
    computed = [operand for operand in node.inputs if operand is not None and not is_constant(operand)]
    if len(computed) == 1:
        # A positive factor, such as the last 0.5 of a GELU, keeps the sign.
        factor = scalar_of(other_input(node, computed[0])) or 0
        return factor > 0 and is_rectified(computed[0])
    return any(_self_gated_curve(operand, readers(operand)) == "gelu" for operand in computed)
