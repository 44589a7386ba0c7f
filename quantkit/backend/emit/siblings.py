"""Products that read one tensor in one way, such as Q, K and V or gate and up, joined into one.

Each output channel has its own scale, so this is done after the weights are quantized, and changes no number.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.parameters import Parameters
from quantkit.backend.plan.plan import Placement, Plan
from quantkit.core.modes import Mode
from quantkit.graph.editor import Editor, hand_on, insert, prune
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import array_of, dims, name_of, op
from quantkit.numerics.qparams import BlockWeight, QuantizedWeight


def join_siblings(plan: Plan, parameters: Parameters) -> Plan:
    """The model and the parameters are changed in place."""
    families: dict[tuple[object, ...], list[Layer]] = defaultdict(list)
    for node, layer in plan.layers.items():
        if _can_join(layer, plan):
            form = plan.formats[layer.weight.value]
            families[layer.source, node.graph, plan.precision(node), form.format, form.limit].append(layer)
    # The branches of a merged model share their weights, which must still be stored once.
    by_weights: dict[tuple[ir.Value, ...], list[list[Layer]]] = defaultdict(list)
    for layers in (layers for layers in families.values() if len(layers) > 1):
        by_weights[tuple(layer.weight.value for layer in layers)].append(layers)
    editor = Editor(plan.model)
    weights = parameters.weights
    placements: dict[ir.Node, Placement] = {}
    for values, sets in by_weights.items():
        if len(set(values)) == len(values) and all(len(value.uses()) == len(sets) for value in values):
            joined = editor.constant(_side_by_side(values), f"{values[0].name}_joined")
            weights[joined] = _stacked([weights.pop(value) for value in values])
            placements |= {
                _join(editor, layers, joined, parameters): plan.placements[layers[0].node] for layers in sets
            }
    if not placements:
        return plan
    prune(plan.model)
    return plan.edited(placements)


def _can_join(layer: Layer, plan: Plan) -> bool:
    form = plan.formats[layer.weight.value]
    is_plain = op(layer.node) == "MatMul" and layer.is_linear and not layer.weight.transposed
    is_scaled_alone = plan.mode(layer.node) in (Mode.DYNAMIC, Mode.BLOCKS) and (form.per_channel or form.blocks)
    return is_plain and is_scaled_alone and layer.result not in plan.owners


def _side_by_side(values: Sequence[ir.Value]) -> ir.TensorProtocol:
    shape = ir.Shape([dims(values[0])[0], sum(dims(value)[1] for value in values)])
    return ir.LazyTensor(lambda: ir.Tensor(np.hstack([array_of(value) for value in values])), ir.DataType.FLOAT, shape)


def _stacked(parts: Sequence[Any]) -> QuantizedWeight | BlockWeight:
    if isinstance(parts[0], BlockWeight):
        return BlockWeight.joined(parts, axis=0)
    return QuantizedWeight(
        np.concatenate([each.qvalues for each in parts]), np.concatenate([each.scales for each in parts])
    )


def _join(editor: Editor, layers: Sequence[Layer], weights: ir.Value, parameters: Parameters) -> ir.Node:
    first, name = layers[0].node, name_of(layers[0].node)
    product = editor.node("MatMul", [layers[0].source, weights], f"{name}_joined")
    whole = insert(first, product)
    product.name, first.name = first.name, product.name
    bias = np.concatenate([parameters.biases.get(layer.node, layer.bias()) for layer in layers]).astype(np.float32)
    if bias.any():
        whole = editor.before(first, "Add", [whole, editor.constant(bias, f"{name}_bias")], f"{name}_biased")
    widths = editor.constant(np.array([layer.weight.rows for layer in layers]), f"{name}_widths")
    split = editor.node("Split", [whole, widths], f"{name}_split", {"axis": -1}, outputs=len(layers))
    insert(first, split)
    for result, piece in zip([layer.result for layer in layers], split.outputs, strict=True):
        hand_on(result, piece)
    return product
