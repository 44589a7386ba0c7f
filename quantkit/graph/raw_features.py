"""Finds the tensors that still hold features in their original units, since no layer or norm has mixed them."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from quantkit.graph.layers import Layer
from quantkit.graph.nodes import is_constant, op, operator_of, subgraphs_of
from quantkit.graph.operators import Family
from quantkit.numerics.units import means_from_bias

# Hidden units are of the order of 1. An offset of this many times that leaves them about 22 dB.
_LARGE_BIAS = 12.0
_NORMS = ("GroupNormalization", "InstanceNormalization", "LpNormalization", "Softmax")


def raw_features(model: ir.Model, layers: Mapping[ir.Node, Layer]) -> dict[ir.Value, set[ir.Node]]:
    """Return the tensors that hold raw features, each with the table lookups that it comes from.

    A feature is raw while it has the unit that it came in, as an age or an income has. Such tensors may need
    standardising before they are quantized.

    Raw features are the model's inputs and the results of lookups, until a layer or a norm turns them into hidden
    units. A tensor that comes only from the inputs has no lookups.
    """
    lookups: dict[ir.Value, set[ir.Node]] = {value: set() for value in model.graph.inputs}
    hidden = set[ir.Value | None]()
    for node in model.graph.all_nodes():
        reaching = [lookups[value] for value in node.inputs if value in lookups]
        reads_hidden = not hidden.isdisjoint(node.inputs)
        # A mask or a residual sum does not make hidden units raw again. A Concat leaves the raw ones as they are.
        is_mixed = reads_hidden and node.op_type != "Concat" and not subgraphs_of(node)
        if node in layers and op(node) == "Gather":
            lookups[node.outputs[0]] = {node}
        elif reaching and _keeps_units(node) and not is_mixed:
            still_raw = list(node.outputs)
            for body in subgraphs_of(node):
                still_raw += list(body.inputs)
            lookups |= dict.fromkeys(still_raw, set[ir.Node]().union(*reaching))
        elif (reaching or reads_hidden) and not operator_of(node).reads_shape_only:
            hidden.update(node.outputs)
    return lookups


def layers_with_hidden_offsets(model: ir.Model, layers: Mapping[ir.Node, Layer]) -> set[ir.Node]:
    """Return the first layers whose bias cancels large means of their features, and does not show what those are.

    Such features, as a year or a latitude is, fill their range with a constant that no run-time scale removes.
    """
    suspects = [layer for layer in layers.values() if _has_large_bias(layer) and not layer.result.is_graph_output()]
    if not suspects or len(layers) == 1:
        return set()
    raw = raw_features(model, layers)
    first_layers = (layer for layer in suspects if layer.source in raw)
    return {layer.node for layer in first_layers if means_from_bias(layer.weight.matrix(), layer.bias()) is None}


def _has_large_bias(layer: Layer) -> bool:
    is_product = layer.family is Family.MATRIX and layer.is_linear
    return is_product and bool(np.sqrt(np.square(layer.bias()).mean()) > _LARGE_BIAS)


def _keeps_units(node: ir.Node) -> bool:
    """Return whether the node leaves features in their own units. Layers and norms do not."""
    operator = operator_of(node)
    if operator.family not in (None, Family.TABLE) or operator.reads_shape_only:
        return False
    if operator.scale_input is not None or op(node) in _NORMS or "LayerNorm" in node.op_type:
        return False
    # A norm that is written out ends by dividing by what it has measured.
    return not (op(node) in ("Mul", "Div") and _scales_by_a_root(node))


def _scales_by_a_root(product: ir.Node) -> bool:
    """Return whether a factor or the divisor comes from a root, as a standard deviation or a length does."""
    for value in product.inputs:
        producer = value.producer() if value is not None else None
        while producer is not None and op(producer) in ("Add", "Cast", "Clip", "Div", "Expand", "Max", "Reciprocal"):
            computed = [operand for operand in producer.inputs if operand is not None and not is_constant(operand)]
            producer = computed[0].producer() if computed else None
        if op(producer) in ("Sqrt", "Pow", "ReduceL2"):
            return True
    return False
