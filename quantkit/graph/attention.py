"""Attention as exporters write it: two products with a Softmax between them, and a mask added to the scores."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.nodes import array_of, input_of, is_constant, is_float, leading_to, only_moves_values, op, readers

# A score that is lowered by this much has no say.
MASKING = -100.0
_ADJUSTS_SCORES = ("Add", "Mul", "Div", "Sub", "Where", "Max", "Cast")
_MOST_HOPS = 6


@dataclass(frozen=True)
class Attention:
    scores: ir.Node
    context: ir.Node


def find_attention(model: ir.Model) -> list[Attention]:
    found = []
    for softmax in (node for node in model.graph.all_nodes() if op(node) == "Softmax"):
        scores, context = _product_before(input_of(softmax), _MOST_HOPS), _product_after(softmax.outputs[0], _MOST_HOPS)
        if scores and context:
            found.append(Attention(scores, context))
    return found


def _is_product(node: ir.Node) -> bool:
    return op(node) == "MatMul" and not any(map(is_constant, node.inputs))


def _passes_on(node: ir.Node) -> bool:
    return op(node) in _ADJUSTS_SCORES or only_moves_values(node)


def _product_before(value: ir.Value | None, hops: int) -> ir.Node | None:
    node = value.producer() if value is not None and hops else None
    if node is None or _is_product(node):
        return node
    earlier = (_product_before(each, hops - 1) for each in node.inputs if _passes_on(node))
    return next(filter(None, earlier), None)


def _product_after(value: ir.Value, hops: int) -> ir.Node | None:
    for node in readers(value) if hops else ():
        if _is_product(node):
            return node
        if _passes_on(node) and (found := _product_after(node.outputs[0], hops - 1)):
            return found
    return None


def mask_path(model: ir.Model) -> tuple[list[ir.Value], list[ir.Node]]:
    """The hugely negative constants that end in a Softmax, and in order the nodes that carry them there."""
    carriers = [node for node in model.graph.all_nodes() if _passes_on(node) or op(node) in ("Min", "Trilu", "Concat")]
    ends = {node for node in model.graph.all_nodes() if op(node) in ("Softmax", "LogSoftmax")}
    useful = leading_to(ends, carriers)
    constants, reached, path = dict[ir.Value, None](), set[ir.Value](), []
    for node in (node for node in carriers if node in useful):
        own = [value for value in node.inputs if value is not None and _is_mask(value)]
        if own or not reached.isdisjoint(node.inputs):
            constants |= dict.fromkeys(own)
            reached.update(node.outputs)
            path.append(node)
    return list(constants), path


def _is_mask(value: ir.Value) -> bool:
    return is_constant(value) and is_float(value) and bool(np.min(array_of(value), initial=0) <= MASKING)
