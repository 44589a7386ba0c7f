"""Finds attention as exporters write it: two products with a Softmax between them, and a mask on the scores."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.nodes import array_of, input_of, is_constant, is_float, leading_to, only_moves_values, op, readers

# Softmax gives practically no weight to a score that is lowered by this much.
MASKING = -100.0
_ADJUSTS_SCORES = ("Add", "Mul", "Div", "Sub", "Where", "Max", "Cast")
# This allows for a scale, a few masks and a cast, and keeps the search from reaching an unrelated product.
_MOST_HOPS = 6


@dataclass(frozen=True)
class Attention:
    """The two products of an attention block: queries times keys, and attention weights times values."""

    scores: ir.Node
    context: ir.Node


def find_attention(model: ir.Model) -> list[Attention]:
    """Return a block for each Softmax that has a product of two activations on both sides."""
    blocks = []
    for node in model.graph.all_nodes():
        if op(node) != "Softmax":
            continue
        scores = _product_before(input_of(node), _MOST_HOPS)
        context = _product_after(node.outputs[0], _MOST_HOPS)
        if scores and context:
            blocks.append(Attention(scores, context))
    return blocks


def _multiplies_activations(node: ir.Node) -> bool:
    return op(node) == "MatMul" and not any(map(is_constant, node.inputs))


def _carries_scores(node: ir.Node) -> bool:
    return op(node) in _ADJUSTS_SCORES or only_moves_values(node)


def _product_before(value: ir.Value | None, hops: int) -> ir.Node | None:
    """Search back from attention scores, over at most `hops` nodes, for the MatMul that computed them."""
    if value is None or not hops:
        return None
    node = value.producer()
    if node is None or _multiplies_activations(node):
        return node
    if _carries_scores(node):
        for operand in node.inputs:
            if product := _product_before(operand, hops - 1):
                return product
    return None


def _product_after(value: ir.Value, hops: int) -> ir.Node | None:
    """Search on from attention weights, over at most `hops` nodes, for the MatMul that applies them."""
    if not hops:
        return None
    for node in readers(value):
        if _multiplies_activations(node):
            return node
        if _carries_scores(node) and (product := _product_after(node.outputs[0], hops - 1)):
            return product
    return None


def mask_path(model: ir.Model) -> tuple[list[ir.Value], list[ir.Node]]:
    """Return the very negative constants that reach a Softmax, and the nodes that carry them, in running order."""
    nodes = list(model.graph.all_nodes())
    carriers = [node for node in nodes if _carries_scores(node) or op(node) in ("Min", "Trilu", "Concat")]
    softmaxes = {node for node in nodes if op(node) in ("Softmax", "LogSoftmax")}
    before_softmax = leading_to(softmaxes, carriers)
    constants: list[ir.Value] = []
    masked: set[ir.Value] = set()
    path = []
    for node in carriers:
        if node not in before_softmax:
            continue
        masks = [value for value in node.inputs if value is not None and _is_mask(value)]
        if masks or not masked.isdisjoint(node.inputs):
            constants += masks
            masked.update(node.outputs)
            path.append(node)
    return list(dict.fromkeys(constants)), path


def _is_mask(value: ir.Value) -> bool:
    return is_constant(value) and is_float(value) and bool(np.min(array_of(value), initial=0) <= MASKING)
