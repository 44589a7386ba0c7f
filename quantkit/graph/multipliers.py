"""Recognises a depthwise convolution with a channel multiplier, whose output channels may be put in another order."""

from dataclasses import dataclass

import onnx_ir as ir

from quantkit.graph.layers import Layer, Weight
from quantkit.graph.nodes import attribute, input_of, is_constant, is_convolution, op, readers
from quantkit.graph.trained import trained_qparams, trained_weights

# These treat every channel alike, and so do not mind their order.
_CHANNEL_BLIND = ("Relu", "Clip", "LeakyRelu", "MaxPool", "AveragePool")
# A Concat of narrower tensors copies a few bytes at a time, and costs more than the float layer.
_FEWEST_GROUPS = 16


@dataclass(frozen=True)
class ChannelOrderUsers:
    """These are all that changes when a layer's output channels are put in another order."""

    # These are the layer's output, and the tensors that carry its channels on.
    tensors: list[ir.Value]
    # These belong to the dense convolutions that read those tensors.
    weights: list[Weight]


def channel_order_users(layer: Layer) -> ChannelOrderUsers | None:
    """Return what depends on the order of a multiplier layer's outputs, if dense convolutions can absorb a new one."""
    has_multiplier = is_convolution(layer.node) and layer.weight.shape[1] == 1 and layer.weight.rows > layer.groups
    if not has_multiplier or layer.groups < _FEWEST_GROUPS or not layer.is_linear:
        return None
    if is_constant(layer.source) or trained_qparams(layer.source) or not _may_rewrite(layer.weight.value):
        return None
    users = ChannelOrderUsers([], [])
    pending = [layer.node.outputs[0]]
    while pending:
        tensor = pending.pop()
        if tensor.is_graph_output():
            return None
        users.tensors.append(tensor)
        for reader in readers(tensor):
            if reader.inputs[0] is not tensor:
                return None
            if op(reader) in _CHANNEL_BLIND and len(reader.outputs) == 1:
                pending.append(reader.outputs[0])
            elif op(reader) == "Conv" and attribute(reader, "group", 1) == 1 and _may_rewrite(input_of(reader, 1)):
                users.weights.append(Weight(input_of(reader, 1), 1, layer.weight.order))
            else:
                return None
    return users


def _may_rewrite(weight: ir.Value) -> bool:
    """Return whether the weight is a constant that one node reads, and that has no scales from training."""
    return is_constant(weight) and len(weight.uses()) == 1 and not trained_weights(weight)
