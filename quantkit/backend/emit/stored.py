"""This module writes weights that are stored in 8 bits and read by float kernels."""

import numpy as np
import onnx_ir as ir

from quantkit.backend.emit.wiring import Wiring
from quantkit.graph.editor import insert
from quantkit.graph.layers import Layer, Weight
from quantkit.graph.nodes import input_of, op


def write_stored(wiring: Wiring, layer: Layer) -> None:
    """Store a layer's weights as integers, behind nodes that turn them back into floats."""
    node = layer.node
    folds_casts = wiring.plan.scheme.target.folds_casts
    if op(node) == "Gather" and folds_casts:
        _write_gather(wiring, layer)
        return
    for weight in layer.weights:
        if folds_casts:
            name = f"{weight.value.name}_dequantized"
            floats = _as_floats(wiring, weight, wiring.weight_qvalues(weight, node), node)
            restored = wiring.shared_node(node, "Mul", [floats, _row_scales(wiring, weight)], name).outputs[0]
        else:
            # Inside a body, ONNX Runtime would try to fuse this with a MatMul, and then fail to find the integers.
            main = wiring.editor.model.graph
            anchor = node if node.graph is main else main[0]
            restored = wiring.dequantized_weight(weight, anchor)
        node.replace_input_with(weight.slot, restored)


def _as_floats(wiring: Wiring, weight: Weight, qvalues: ir.Value, anchor: ir.Node) -> ir.Value:
    """Cast stored integers to float, and subtract their zero point if they are unsigned."""
    floats = wiring.shared_node(anchor, "Cast", [qvalues], f"{qvalues.name}_float", to=ir.DataType.FLOAT).outputs[0]
    if offset := wiring.in_storage_type(weight, np.zeros(1, np.int8)).item():
        zero_point = wiring.constant(("offset",), np.float32(offset), "weight_offset")
        return wiring.shared_node(anchor, "Sub", [floats, zero_point], f"{qvalues.name}_centred").outputs[0]
    return floats


def _row_scales(wiring: Wiring, weight: Weight) -> ir.Value:
    """Return the weight's scales as a constant that broadcasts over the tensor which the node reads."""
    scales = wiring.weight_scales(weight)
    shaped = weight.broadcast(scales) if scales.ndim else scales
    key = (weight.value, "broadcast", weight.transposed)
    return wiring.constant(key, shaped.T if weight.transposed else shaped, f"{weight.value.name}_scale")


def _write_gather(wiring: Wiring, layer: Layer) -> None:
    """Dequantize only the rows of a table that are looked up, so that it stays small in memory too."""
    node = layer.node
    editor = wiring.editor
    indices = input_of(node, 1)
    scales = _row_scales(wiring, layer.weight)
    table = wiring.weight_qvalues(layer.weight, node)
    lookup = editor.node("Gather", [table, indices], f"{node.name}_codes")
    rows = insert(node, lookup)
    if wiring.weight_scales(layer.weight).ndim:
        scales = editor.before(node, "Gather", [scales, indices], f"{node.name}_scales")
    floats = _as_floats(wiring, layer.weight, rows, node)
    result = editor.before(node, "Mul", [floats, scales], f"{node.name}_dequantized")
    wiring.supersede(node.outputs[0], result)
    lookup.name = node.name
    node.name = None
