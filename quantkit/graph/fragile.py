"""Finds arithmetic that 8 bits cannot carry, such as what feeds a logarithm, a root or a division.

Those functions are steep near zero, so they magnify the small values that quantization rounds away. An audio front end
is the usual case.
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
# A sum of more terms than this, as in a norm, stays away from zero even if some of its terms are rounded to zero.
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
    """Return the layers whose small results reach a logarithm, a root or a divisor, and the nodes on the way."""
    layers = find_layers(model)
    steep_nodes = set()
    pending = []
    for node in model.graph.all_nodes():
        if steep_input := _steep_input(node):
            steep_nodes.add(node)
            pending.append(steep_input)

    # Walk back from the steep functions to the layers that feed them.
    visited: set[ir.Node] = set()
    fragile: set[ir.Node] = set()
    while pending:
        producer = pending.pop().producer()
        if producer is None or producer in visited:
            continue
        if layer := layers.get(producer):
            visited.add(producer)
            fragile.add(producer)
            if _is_filter_bank(layer):
                pending.append(layer.source)
        elif _keeps_small_values(producer):
            visited.add(producer)
            pending += _computed_float_inputs(producer)

    # Of the nodes that were passed, only those behind such a layer are fragile.
    for node in model.graph.all_nodes():
        is_on_the_way = node in visited or node in steep_nodes
        if is_on_the_way and any(value and value.producer() in fragile for value in node.inputs):
            fragile.add(node)
    return fragile


def _computed_float_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that are not constants, and that are floats or of unknown type."""
    computed = [value for value in node.inputs if value is not None and not is_constant(value)]
    return [value for value in computed if value.dtype is None or is_float(value)]


def _layers_reaching(node: ir.Node, origins: dict[ir.Value | None, set[ir.Node]]) -> set[ir.Node]:
    """Return all the layers that the node's inputs come from, given those of each tensor."""
    layers: set[ir.Node] = set()
    for value in node.inputs:
        layers.update(origins.get(value, ()))
    return layers


def exact_tables(model: ir.Model) -> set[ir.Node]:
    """Return the lookups whose values are turned into integers or tested for equality, as codes and indices are."""
    layers = find_layers(model)
    origins: dict[ir.Value | None, set[ir.Node]] = {}
    found: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        reaching = _layers_reaching(node, origins)
        if op(node) == "Gather" and node in layers:
            origins[node.outputs[0]] = {node}
        elif op(node) == "Equal" or (op(node) == "Cast" and ir.DataType(attribute(node, "to")).is_integer()):
            found |= reaching
        elif reaching and (only_moves_values(node) or op(node) in ("Cast", "Concat", "Round", "Floor")):
            origins |= dict.fromkeys(node.outputs, reaching)
    return found


def angle_layers(model: ir.Model) -> set[ir.Node]:
    """Return the model's first layers whose results go into Sin or Cos, as positions times frequencies do.

    Such an angle grows without bound, and must still be right to a small part of a turn.
    """
    layers = find_layers(model)
    behind_a_layer: set[ir.Value | None] = set()
    # This maps each tensor that may be an angle to the first layers that it comes from.
    origins: dict[ir.Value | None, set[ir.Node]] = {}
    found: set[ir.Node] = set()
    for node in model.graph.all_nodes():
        reaching = _layers_reaching(node, origins)
        follows_a_layer = not behind_a_layer.isdisjoint(node.inputs)
        # What meets the result of a deeper layer is a factor or a bias, as before a periodic activation.
        meets_deeper_layer = any(value in behind_a_layer and value not in origins for value in node.inputs)
        if op(node) in ("Sin", "Cos"):
            found |= reaching
        elif node in layers and layers[node].family is Family.MATRIX and not follows_a_layer:
            origins[node.outputs[0]] = {node}
        elif reaching and (op(node) in _ARITHMETIC or only_moves_values(node)) and not meets_deeper_layer:
            origins |= dict.fromkeys(node.outputs, reaching)
        if node in layers or (follows_a_layer and not operator_of(node).reads_shape_only):
            behind_a_layer.update(node.outputs)
    # In a model with no other layers, these are what the user means to quantize.
    return found if len(found) < len(layers) else set()


def _steep_input(node: ir.Node) -> ir.Value | None:
    """Return the input in which the node's function is steep near zero, if it has one."""
    if op(node) in ("Log", "Sqrt", "Reciprocal"):
        return node.inputs[0]
    if op(node) == "Pow":
        exponent = scalar_of(node.inputs[1])
        if exponent and exponent < 1:
            return node.inputs[0]
    if op(node) == "Div" and not is_constant(node.inputs[1]):
        return node.inputs[1]
    return None


def _is_filter_bank(layer: Layer) -> bool:
    """Return whether the layer has no bias and no negative weight, so that small inputs give small outputs."""
    return layer.is_linear and not layer.bias().any() and bool(array_of(layer.weight.value).min() >= 0)


def _keeps_small_values(node: ir.Node) -> bool:
    """Return whether inputs near zero can leave the node's result near zero."""
    if op(node) in _SUMS:
        return _sums_few_terms(node)
    if op(node) in ("Add", "Max", "Clip"):
        floor = max(scalar_of(value) or 0 for value in node.inputs[:2])
        return floor < _SAFE_FLOOR
    return op(node) in _ARITHMETIC or only_moves_values(node)


def _sums_few_terms(reduction: ir.Node) -> bool:
    axes_input = optional_input(reduction, 1)
    if axes_input is not None and is_constant(axes_input):
        axes = array_of(axes_input).tolist()
    else:
        axes = attribute(reduction, "axes")
    if not axes:
        return False
    terms = math.prod(size_along(input_of(reduction), axis) or math.inf for axis in axes)
    return terms <= _FEW_TERMS
