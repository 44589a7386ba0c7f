"""These rules find the convolutions that ONNX Runtime's CPU kernels run slower on integers than in float.

They go by shapes alone, so that a command writes the same model on every machine. MLAS has two fast integer kernels,
which `MlasConvSymPackWSize` chooses alike with and without VNNI: one for a dense layer with at least a block of
filters, and one for a depthwise layer with whole blocks of channels. QLinearConv gathers the window of any other dense
or grouped layer for each pixel and each group, at about 30 ns a time however little there is to multiply.

The speeds below are those of single kernels on one thread, with AVX2 and with AVX-512 VNNI.
"""

import math
from collections.abc import Sequence

import onnx_ir as ir

from quantkit.backend.plan.precision import Reason
from quantkit.backend.plan.targets import Target
from quantkit.graph.layers import Layer
from quantkit.graph.multipliers import channel_order_users
from quantkit.graph.nodes import is_convolution

# A layer that gathers no more windows than this in a run loses less than 0.1 ms, and is not worth an exception.
_FEW_WINDOWS = 2048
# A group of 4 inputs by 4 outputs runs at a third of float's speed. One of 8 by 8 runs at 0.5 to 0.7, which in a whole
# network is no worse than going to float and back.
_NARROWEST_GROUP = 4 * 8
# A first layer with fewer weights than this, such as 16 filters of 3x3 on a grey image, runs at 0.1 to 0.2 of float's
# speed. A colour stem has more, and loses little once the float output would have to be quantized in its place.
_THINNEST_STEM = 200
# With more inputs than an image has channels, so small a layer is a projection, which gathers no windows.
_MOST_STEM_INPUTS = 4
# A depthwise layer with a partial block loses about five times as much for each weight as a dense layer gains, and it
# sits where the maps are large. Most mobile networks have 2% of their weights in such layers, or less.
_MOST_IN_PARTIAL_BLOCKS = 0.1


def slow_convolutions(model: ir.Model, layers: dict[ir.Node, Layer], target: Target) -> dict[ir.Node, Reason]:
    """Return the convolutions that should compute in float for speed, each with its reason."""
    convolutions = [layer for layer in layers.values() if is_convolution(layer.node)]
    block = target.channel_block
    if block and _is_ruled_by_partial_blocks(convolutions, block):
        return {layer.node: Reason.PARTIAL_BLOCKS for layer in convolutions}
    reasons: dict[ir.Node, Reason] = {}
    if block:
        reasons |= dict.fromkeys(_thin_stem(model, layers, block), Reason.THIN_STEM)
    if target.loops_over_groups:
        reasons |= {layer.node: Reason.NARROW_GROUPS for layer in convolutions if _has_narrow_groups(layer)}
    return reasons


def _is_ruled_by_partial_blocks(convolutions: Sequence[Layer], block: int) -> bool:
    """Return whether the depthwise layers that miss the fast kernel lose more than all the other layers gain.

    Leaving only those in float would not help, because each would need two conversions.
    """
    in_partial_blocks = 0
    for layer in convolutions:
        if layer.is_depthwise and layer.groups % block and _has_many_windows(layer):
            in_partial_blocks += layer.weight.size
    return in_partial_blocks > _MOST_IN_PARTIAL_BLOCKS * sum(layer.weight.size for layer in convolutions)


def _thin_stem(model: ir.Model, layers: dict[ir.Node, Layer], block: int) -> list[ir.Node]:
    """Return a thin first convolution, and those behind it for as long as they have less than a block of channels.

    No integer layer comes before these, so that leaving them in float adds no conversion.
    """
    stem = []
    behind_stem: set[ir.Value] = set()
    behind_other_layers: set[ir.Value] = set()
    for node in model.graph.all_nodes():
        follows_stem = not behind_stem.isdisjoint(node.inputs)
        layer = layers.get(node)
        if not behind_other_layers.isdisjoint(node.inputs):
            behind_other_layers.update(node.outputs)
        elif layer is None:
            if follows_stem:
                behind_stem.update(node.outputs)
        elif _is_thin_first_layer(layer) or (follows_stem and _is_below_a_block(layer, block)):
            stem.append(node)
            behind_stem.update(node.outputs)
        else:
            behind_other_layers.update(node.outputs)
    return stem


def _is_thin_first_layer(layer: Layer) -> bool:
    if not is_convolution(layer.node) or layer.groups > 1 or layer.weight.shape[1] > _MOST_STEM_INPUTS:
        return False
    return layer.weight.size < _THINNEST_STEM and _has_many_windows(layer)


def _is_below_a_block(layer: Layer, block: int) -> bool:
    """Return whether it is a convolution with less than a block of inputs, and less than a block of outputs."""
    return is_convolution(layer.node) and max(layer.weight.rows, layer.weight.shape[1] * layer.groups) < block


def _has_narrow_groups(layer: Layer) -> bool:
    """Return whether a grouped layer has too little work in a group, and cannot be lowered to a depthwise one."""
    if layer.groups == 1 or layer.is_depthwise or channel_order_users(layer):
        return False
    inputs = layer.weight.shape[1]
    outputs = layer.weight.rows // layer.groups
    return inputs * outputs <= _NARROWEST_GROUP and _has_many_windows(layer)


def _has_many_windows(layer: Layer) -> bool:
    """Return whether the layer has enough pixels and groups for its speed to matter. A free size counts as large."""
    shape = layer.node.outputs[0].shape
    if shape is None:
        return True
    sizes = [size if isinstance(size, int) else math.inf for size in shape[2:]]
    return layer.groups * math.prod(sizes) > _FEW_WINDOWS
