"""Finds the routers of a mixture of experts: the small layers whose scores choose which other layers count."""

import onnx_ir as ir

from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import leading_to, op, operator_of
from quantkit.graph.operators import Family

# A layer that scores a vocabulary or a detector's classes is far larger, and is no router.
_LARGEST_SHARE_OF_WEIGHTS = 0.01


def find_routers(model: ir.Model) -> list[ir.Node]:
    """Return the layers whose output goes to a TopK on which later layers depend.

    The least error in a router can send a token to another expert, and keeping it in float costs next to nothing.
    """
    nodes = [node for node in model.graph.all_nodes() if not operator_of(node).reads_shape_only]
    if not any(op(node) == "TopK" for node in nodes):
        return []
    layers = {node: layer for node, layer in find_layers(model).items() if layer.family is Family.MATRIX}
    choices = {node for node in leading_to(layers, nodes) if op(node) == "TopK"}
    leads_to_a_choice = choices | leading_to(choices, [node for node in nodes if node not in layers])
    largest = _LARGEST_SHARE_OF_WEIGHTS * sum(layer.weight.size for layer in layers.values())
    return [
        node
        for node, layer in layers.items()
        if layer.weight.size <= largest and not leads_to_a_choice.isdisjoint(node.outputs[0].consumers())
    ]
