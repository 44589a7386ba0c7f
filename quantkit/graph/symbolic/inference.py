"""Symbolic shape inference: one walk through a model that gives each tensor a shape in the sizes of the inputs.

ONNX's own inference loses sizes at every computed Reshape, and ONNX Runtime's gives two unrelated lengths one name.
Here two sizes are one only if the graph says so, and what no rule explains gets a symbol of its own.
"""

from collections.abc import Hashable, Mapping
from contextlib import suppress

import onnx_ir as ir

from quantkit.graph.nodes import attribute, input_of, is_float, op, subgraphs_of
from quantkit.graph.symbolic.contents import contents_of
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.shape_rules import shapes_of
from quantkit.graph.symbolic.sizes import Dim, Shape, Unknown

# What a rule raises on a node that could never run, such as one in the branch of an If that is not taken.
_INVALID_NODE = (ArithmeticError, IndexError, TypeError, ValueError)
# A key or value cache is [batch, heads, tokens, channels].
_CACHE_RANK = 4


def infer_facts(model: ir.Model, leading_operands: Mapping[ir.Node, int] | None = None) -> Facts:
    """Analyse a model of opset 18 or later.

    `leading_operands` gives, for some nodes that broadcast, the operand whose sizes the result is taken to keep.
    A rewrite that names a node there must make that true, or fail at run time.
    """
    facts = Facts()
    for value in model.graph.inputs:
        if value.shape is not None:
            sizes = enumerate(value.shape)
            shape = (size if isinstance(size, int) else facts.symbols.free(key_of(value, axis)) for axis, size in sizes)
            facts.set_shape(value, tuple(shape))
    _infer_graph(facts, model.graph, leading_operands or {})
    return facts


def key_of(model_input: ir.Value, axis: int) -> Hashable:
    """Return the key of the symbol for a free axis of one of the model's inputs.

    A shared name joins two batches, and the lengths of two caches. It joins nothing else, because exporters
    call a decoder's tokens and its whole mask by one name, and the runtime does not hold callers to that.
    """
    assert model_input.shape is not None
    size = model_input.shape[axis]
    name = None if isinstance(size, int) else size.value
    if name and axis == 0:
        return name
    if name and is_float(model_input) and len(model_input.shape) == _CACHE_RANK:
        return name, str(model_input.shape), axis
    return model_input.name, axis


def _infer_graph(facts: Facts, graph: ir.Graph, leading_operands: Mapping[ir.Node, int]) -> None:
    for node in graph:
        for body in subgraphs_of(node):
            for value in body.inputs:
                # What a loop carries may change its shape in each iteration, whatever is declared.
                if value.shape is not None:
                    rank = len(value.shape)
                    facts.set_shape(value, tuple(facts.symbols.free((value.name, axis)) for axis in range(rank)))
            _infer_graph(facts, body, leading_operands)
        _infer_node(facts, node, leading_operands.get(node))


def _infer_node(facts: Facts, node: ir.Node, leading_operand: int | None) -> None:
    shapes: list[Shape] = []
    with suppress(Unknown, *_INVALID_NODE):
        if op(node) == "If":
            shapes = _shapes_of_if(facts, node)
        elif leading_operand is not None:
            shapes = [_led_shape(facts, node, leading_operand)]
        else:
            shapes = shapes_of(facts, node)
    for index, value in enumerate(node.outputs):
        if index < len(shapes):
            facts.set_shape(value, shapes[index])
        elif value.shape is not None and isinstance(value.type, ir.TensorType):
            facts.set_shape(value, tuple(facts.own_size(value, axis) for axis in range(len(value.shape))))
    with suppress(Unknown, *_INVALID_NODE):
        for value, contents in zip(node.outputs, contents_of(facts, node), strict=True):
            facts.set_contents(value, contents)


def _shapes_of_if(facts: Facts, node: ir.Node) -> list[Shape]:
    branches = [attribute(node, "then_branch"), attribute(node, "else_branch")]
    condition = facts.scalar(input_of(node))
    if condition is not None:
        return [facts.shape(value) for value in branches[0 if condition else 1].outputs]
    shapes = []
    for value, first, second in zip(node.outputs, branches[0].outputs, branches[1].outputs, strict=True):
        pairs = enumerate(zip(facts.shape(first), facts.shape(second), strict=True))
        shapes.append(tuple(one if one == other else facts.own_size(value, axis) for axis, (one, other) in pairs))
    return shapes


def _led_shape(facts: Facts, node: ir.Node, leading_operand: int) -> Shape:
    """Return the shape of a broadcast whose leading operand grows only where the graph proves that it does."""
    leading = facts.shape(node.inputs[leading_operand])
    try:
        [general] = shapes_of(facts, node)
    except Unknown:
        if op(node) == "MatMul":
            raise
        return leading
    if len(general) != len(leading):
        return general
    is_product = op(node) == "MatMul"

    def size_along(axis: int) -> Dim:
        if is_product and axis >= len(leading) - 2:
            return general[axis]
        grows = leading[axis] == 1 and (is_product or isinstance(general[axis], int))
        return general[axis] if grows else leading[axis]

    return tuple(map(size_along, range(len(leading))))
