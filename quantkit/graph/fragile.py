"""Arithmetic that 8 bits cannot carry: what feeds a logarithm, a root or a division.

Those make much of the smallest values, which a grid rounds to nothing. An audio front end is the usual case.
"""

import math

import onnx_ir as ir

from quantkit.graph.layers import Layer, find_layers
from quantkit.graph.nodes import (
    array_of,
    attribute,
    input_of,
    is_constant,
    is_float,
    only_moves_values,
    op,
    operator_of,
    optional_input,
    scalar_of,
    size_along,
)
from quantkit.graph.operators import Family

# A floor this high keeps a value away from where its logarithm is steep.
_SAFE_FLOOR = 0.1
# A sum of more terms than this, as in a norm, is not small for being rounded.
_FEW_TERMS = 4
_ARITHMETIC = (
    "Abs",
    "Add",
    "Cast",
    "Clip",
    "Concat",
    "Div",
    "Gather",
    "Max",
    "Mul",
    "Neg",
    "Pow",
    "Relu",
    "Sqrt",
    "Sub",
)
_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL2")


def fragile_nodes(model: ir.Model) -> set[ir.Node]:
    """The layers that feed such a node, and the nodes on the way. Behind a filter bank, the way goes on."""
    layers, steep = (
        find_layers(model),
        {node: value for node in model.graph.all_nodes() if (value := _steep_input(node))},
    )
    seen, found = set[ir.Node](), set[ir.Node]()
    pending = list(steep.values())
    while pending:
        node = pending.pop().producer()
        if node is None or node in seen:
            continue
        if layer := layers.get(node):
            seen.add(node)
            found.add(node)
            pending += [layer.source] if _is_filter_bank(layer) else []
        elif _keeps_small_values(node):
            seen.add(node)
            pending += [
                value
                for value in node.inputs
                if value is not None and not is_constant(value) and (value.dtype is None or is_float(value))
            ]
    for node in model.graph.all_nodes():
        if (node in seen or node in steep) and any(value and value.producer() in found for value in node.inputs):
            found.add(node)
    return found


def exact_tables(model: ir.Model) -> set[ir.Node]:
    """Return the lookups whose values are turned into integers or tested for equality, as codes and indices are."""
    layers = find_layers(model)
    origins: dict[ir.Value | None, set[ir.Node]] = {}
    found = set[ir.Node]()
    for node in model.graph.all_nodes():
        reaching = set[ir.Node]().union(*(origins.get(value, ()) for value in node.inputs))
        if op(node) == "Gather" and node in layers:
            origins[node.outputs[0]] = {node}
        elif op(node) == "Equal" or (op(node) == "Cast" and ir.DataType(attribute(node, "to")).is_integer()):
            found |= reaching
        elif reaching and (only_moves_values(node) or op(node) in ("Cast", "Concat", "Round", "Floor")):
            origins |= dict.fromkeys(node.outputs, reaching)
    return found


def angle_layers(model: ir.Model) -> set[ir.Node]:
    """The first layers of a model, where their results go into Sin or Cos, as positions times frequencies do.

    Such an angle grows without bound, and must still be right to a small part of a turn.
    """
    layers = find_layers(model)
    later: set[ir.Value | None] = set()
    first, origins = set[ir.Node](), dict[ir.Value | None, set[ir.Node]]()
    for node in model.graph.all_nodes():
        reaching = set[ir.Node]().union(*(origins.get(value, ()) for value in node.inputs))
        # What meets the result of a deeper layer is a gain or a bias, as before a periodic activation.
        is_mixed = any(value in later and value not in origins for value in node.inputs)
        if op(node) in ("Sin", "Cos"):
            first |= reaching
        elif node in layers and layers[node].family is Family.MATRIX and later.isdisjoint(node.inputs):
            origins[node.outputs[0]] = {node}
        elif reaching and (op(node) in _ARITHMETIC or only_moves_values(node)) and not is_mixed:
            origins |= dict.fromkeys(node.outputs, reaching)
        if node in layers or not (operator_of(node).reads_shape_only or later.isdisjoint(node.inputs)):
            later.update(node.outputs)
    # In a model of nothing else, they are what the user means to quantize.
    return first if len(first) < len(layers) else set()


def _steep_input(node: ir.Node) -> ir.Value | None:
    if op(node) in ("Log", "Sqrt", "Reciprocal") or (op(node) == "Pow" and (scalar_of(node.inputs[1]) or 1) < 1):
        return node.inputs[0]
    return node.inputs[1] if op(node) == "Div" and not is_constant(node.inputs[1]) else None


def _is_filter_bank(layer: Layer) -> bool:
    return layer.is_linear and not layer.bias().any() and bool(array_of(layer.weight.value).min() >= 0)


def _keeps_small_values(node: ir.Node) -> bool:
    if op(node) in _SUMS:
        source, axes = input_of(node), optional_input(node, 1)
        listed = array_of(axes).tolist() if axes is not None and is_constant(axes) else attribute(node, "axes")
        return bool(listed) and math.prod(size_along(source, axis) or math.inf for axis in listed) <= _FEW_TERMS
    floors = [scalar_of(value) or 0 for value in node.inputs[:2]] if op(node) in ("Add", "Max", "Clip") else []
    return (op(node) in _ARITHMETIC or only_moves_values(node)) and max(floors, default=0) < _SAFE_FLOOR
