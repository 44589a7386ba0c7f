"""Sibling products read one tensor in one way, as Q, K and V or gate and up do. They are joined where that pays.

Each output channel has its own scale, so this is done after the weights are quantized, and changes no number.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.input_scaling import InputScaling, input_scaling
from quantkit.backend.plan.parameters import Parameters
from quantkit.backend.plan.plan import Placement, Plan
from quantkit.core.modes import Mode
from quantkit.graph.editor import Editor, hand_on, insert, prune
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import array_of, dims, name_of, op
from quantkit.numerics.qparams import BlockWeight, QuantizedWeight

# The largest group that reads a decoder's new token is that of the queries, the keys and the values.
_LARGEST_DECODING_GROUP = 3


def join_siblings(plan: Plan, parameters: Parameters) -> Plan:
    """Replace each group of siblings by one MatMul and a Split, and return the new plan.

    The model and the parameters are changed in place.
    """
    # The branches of a merged model share their weights, which must still be stored once.
    groups_by_weights: dict[tuple[ir.Value, ...], list[list[Layer]]] = defaultdict(list)
    for siblings in _sibling_groups(plan):
        if not _pays(siblings, plan, parameters):
            continue
        groups_by_weights[tuple(layer.weight.value for layer in siblings)].append(siblings)
    editor = Editor(plan.model)
    weights = parameters.weights
    placements: dict[ir.Node, Placement] = {}
    for values, groups in groups_by_weights.items():
        are_distinct = len(set(values)) == len(values)
        has_other_readers = any(len(value.uses()) != len(groups) for value in values)
        if not are_distinct or has_other_readers:
            continue
        joined = editor.constant(_side_by_side(values), f"{values[0].name}_joined")
        weights[joined] = _stacked([weights.pop(value) for value in values])
        for siblings in groups:
            product = _join(editor, siblings, joined, parameters)
            placements[product] = plan.placements[siblings[0].node]
    if not placements:
        return plan
    prune(plan.model)
    return plan.edited(placements)


def _sibling_groups(plan: Plan) -> list[list[Layer]]:
    """Return the groups of two or more layers that read one tensor, in one graph, with the same formats."""
    groups: dict[tuple[object, ...], list[Layer]] = defaultdict(list)
    for node, layer in plan.layers.items():
        if _can_join(layer, plan):
            stored_as = plan.formats[layer.weight.value]
            groups[layer.source, node.graph, plan.precision(node), stored_as.format, stored_as.limit].append(layer)
    return [layers for layers in groups.values() if len(layers) > 1]


def _pays(siblings: Sequence[Layer], plan: Plan, parameters: Parameters) -> bool:
    """Return whether joining saves more than its Split costs, which copies the whole result.

    It saves nodes, and those count where a model decodes a token at a time.
    """
    first = siblings[0]
    # Each block-wise product rounds its input again.
    if plan.mode(first.node) is Mode.BLOCKS:
        return True
    # A larger group makes the keys and values of every cross-attention, from all the tokens of an encoder.
    if not plan.decodes or len(siblings) > _LARGEST_DECODING_GROUP:
        return False
    # Two products alone are as many nodes as one and a Split. With token scales, each has a Mul behind it.
    return len(siblings) > 2 or input_scaling(first, plan, parameters) is InputScaling.PER_ROW


def _can_join(layer: Layer, plan: Plan) -> bool:
    """Return whether this is a plain MatMul with a float output, whose output channels share no scale."""
    if op(layer.node) != "MatMul" or not layer.is_linear or layer.weight.transposed:
        return False
    if plan.mode(layer.node) not in (Mode.DYNAMIC, Mode.BLOCKS) or layer.result in plan.owners:
        return False
    weight_format = plan.formats[layer.weight.value]
    return weight_format.per_channel or weight_format.blocks


def _side_by_side(values: Sequence[ir.Value]) -> ir.TensorProtocol:
    """Join float matrices along their output channels. The tensor is lazy, so it takes no memory unless it is read."""
    shape = ir.Shape([dims(values[0])[0], sum(dims(value)[1] for value in values)])
    return ir.LazyTensor(lambda: ir.Tensor(np.hstack([array_of(value) for value in values])), ir.DataType.FLOAT, shape)


def _stacked(parts: Sequence[Any]) -> QuantizedWeight | BlockWeight:
    """Join quantized weights of one kind along their output channels."""
    if isinstance(parts[0], BlockWeight):
        return BlockWeight.joined(parts, axis=0)
    qvalues = np.concatenate([part.qvalues for part in parts])
    scales = np.concatenate([part.scales for part in parts])
    return QuantizedWeight(qvalues, scales)


def _join(editor: Editor, layers: Sequence[Layer], weights: ir.Value, parameters: Parameters) -> ir.Node:
    """Write one MatMul, its bias, and a Split whose pieces replace the layers' results. Return the MatMul."""
    first = layers[0].node
    name = name_of(first)
    product = editor.node("MatMul", [layers[0].source, weights], f"{name}_joined")
    whole = insert(first, product)
    product.name, first.name = first.name, product.name
    biases = [parameters.biases.get(layer.node, layer.bias()) for layer in layers]
    bias = np.concatenate(biases).astype(np.float32)
    if bias.any():
        whole = editor.before(first, "Add", [whole, editor.constant(bias, f"{name}_bias")], f"{name}_biased")
    widths = editor.constant(np.array([layer.weight.rows for layer in layers]), f"{name}_widths")
    split = editor.node("Split", [whole, widths], f"{name}_split", {"axis": -1}, outputs=len(layers))
    insert(first, split)
    results = [layer.result for layer in layers]
    for result, piece in zip(results, split.outputs, strict=True):
        hand_on(result, piece)
    return product
