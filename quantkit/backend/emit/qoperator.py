"""An integer node in QOperator form: one operator that takes integers, scales and zero points."""

import onnx_ir as ir

from quantkit.backend.emit.qdq import write_qdq
from quantkit.backend.emit.wiring import Wiring
from quantkit.graph.editor import insert
from quantkit.graph.nodes import input_of, is_convolution, name_of, only_moves_values, op, operator_of
from quantkit.graph.operators import MICROSOFT


def write_qoperator(wiring: Wiring, node: ir.Node, outputs: tuple[ir.Value, ...]) -> None:
    kind, row = op(node), operator_of(node)
    is_missing = ("QGemm" if kind == "Gemm" else row.integer_form) in wiring.plan.scheme.target.forbidden_ops
    if is_missing or not (row.integer_form or row.moves_values or row.is_layer):
        write_qdq(wiring, node, outputs)
        return
    sources = [input_of(node, slot) for slot in wiring.plan.quantized_inputs[node]]
    operands = [
        part for value in sources for part in (wiring.qvalues(value, node), *wiring.qparams_constants(value, node))
    ]
    result = wiring.qparams_constants(outputs[0], node) if outputs else []
    attributes = {
        name: found for name, found in node.attributes.items() if (kind, name) != ("AveragePool", "dilations")
    }
    inputs: list[ir.Value | None]
    if (layer := wiring.plan.layers.get(node)) is not None:
        weights = wiring.weight_constants(layer.weight, node)
        bias: list[ir.Value | None] = [qvalues[0]] if (qvalues := wiring.integer_bias(layer)) else []
        if is_convolution(node):
            op_type, domain, inputs = "QLinearConv", "", [*operands, *weights, *result, *bias]
        elif kind == "Gemm":
            op_type, domain, inputs = "QGemm", MICROSOFT, [*operands, *weights, *(bias or [None]), *result]
        elif result:
            op_type, domain, inputs = "QLinearMatMul", "", [*operands, *weights, *result]
        else:
            op_type, domain = "MatMulIntegerToFloat", MICROSOFT
            inputs = [part for pair in zip(operands, weights, strict=True) for part in pair]
    elif only_moves_values(node):
        op_type, domain, inputs = kind, "", [operands[0], *node.inputs[1:]]
        if kind == "Pad":
            inputs[2:3] = [operands[2]]
    else:
        op_type, domain = str(row.integer_form), MICROSOFT
        inputs = [*result, *operands] if kind == "Concat" else [*operands, *result]
    fused = wiring.editor.node(
        op_type, inputs, f"{(outputs or node.outputs)[0].name}_quantized", attributes, domain, len(node.outputs)
    )
    insert(node, fused)
    fused.name, fused.doc_string, node.name = name_of(node), node.doc_string, None
    for output, written in zip(outputs, fused.outputs, strict=False):
        wiring.record(output, written)
    if not outputs:
        wiring.supersede(node.outputs[0], fused.outputs[0])
