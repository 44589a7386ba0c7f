"""An integer node in Q/DQ form: the float operator between DequantizeLinear and QuantizeLinear nodes."""

import numpy as np
import onnx_ir as ir

from quantkit.backend.emit.wiring import Wiring
from quantkit.graph.nodes import input_of


def write_qdq(wiring: Wiring, node: ir.Node, outputs: tuple[ir.Value, ...]) -> None:
    plan, editor = wiring.plan, wiring.editor
    if (layer := plan.layers.get(node)) is not None:
        if plan.scheme.target.integer_bias and (bias := wiring.integer_bias(layer)):
            qvalues, scales = bias
            inputs = [qvalues, editor.constant(np.asarray(scales), f"{qvalues.name}_scale")]
            axis = {"axis": 0} if scales.ndim else {}
            node.replace_input_with(
                2, editor.before(node, "DequantizeLinear", inputs, f"{node.name}_bias_dequantized", **axis)
            )
        node.replace_input_with(1, wiring.dequantized_weight(layer.weight, node))
    for slot in plan.quantized_inputs[node]:
        node.replace_input_with(slot, wiring.dequantized(input_of(node, slot), node))
    for raw, output in zip(node.outputs, outputs, strict=False):
        quantize = editor.node(
            "QuantizeLinear", [raw, *wiring.qparams_constants(output, node)], f"{output.name}_quantized"
        )
        node.append(quantize)
        wiring.record(output, quantize.outputs[0])
        if raw is not output:
            # The grid does the fused activation's work, so that node goes and its tensor's name moves up.
            raw.name, output.name = output.name, raw.name
