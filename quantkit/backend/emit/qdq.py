"""In Q/DQ form, an integer node is the float operator between DequantizeLinear and QuantizeLinear nodes."""

import numpy as np
import onnx_ir as ir

from quantkit.backend.emit.wiring import Wiring
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import input_of


def write_qdq(wiring: Wiring, node: ir.Node, outputs: tuple[ir.Value, ...]) -> None:
    """Put DequantizeLinear nodes before a node's quantized inputs, and QuantizeLinear nodes behind its outputs.

    `outputs` are the tensors to quantize: the node's own, or those of the Relu or Clip that is fused into it.
    """
    plan = wiring.plan
    layer = plan.layers.get(node)
    if layer is not None:
        if plan.scheme.target.integer_bias:
            _write_integer_bias(wiring, layer)
        node.replace_input_with(1, wiring.dequantized_weight(layer.weight, node))
    for slot in plan.quantized_inputs[node]:
        node.replace_input_with(slot, wiring.dequantized(input_of(node, slot), node))
    for raw, output in zip(node.outputs, outputs, strict=False):
        inputs = [raw, *wiring.qparams_constants(output, node)]
        quantize = wiring.editor.node("QuantizeLinear", inputs, f"{output.name}_quantized")
        node.append(quantize)
        wiring.record(output, quantize.outputs[0])
        if raw is not output:
            # The quantizer clips as the fused activation did, so that node goes and its tensor's name moves up.
            raw.name, output.name = output.name, raw.name


def _write_integer_bias(wiring: Wiring, layer: Layer) -> None:
    """Replace a constant bias, if the layer has one, by int32 values behind a DequantizeLinear."""
    bias = wiring.integer_bias(layer)
    if bias is None:
        return
    qvalues, scales = bias
    node = layer.node
    inputs = [qvalues, wiring.editor.constant(np.asarray(scales), f"{qvalues.name}_scale")]
    attributes = {"axis": 0} if scales.ndim else {}
    dequantized = wiring.editor.before(node, "DequantizeLinear", inputs, f"{node.name}_bias_dequantized", **attributes)
    node.replace_input_with(2, dequantized)
