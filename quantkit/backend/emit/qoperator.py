"""In QOperator form, an integer node is one operator that takes integers, scales and zero points."""

from dataclasses import dataclass

import onnx_ir as ir

from quantkit.backend.emit.qdq import write_qdq
from quantkit.backend.emit.wiring import Wiring
from quantkit.graph.editor import insert
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import input_of, is_convolution, name_of, only_moves_values, op, operator_of
from quantkit.graph.operators import MICROSOFT


@dataclass(frozen=True)
class _IntegerOperator:
    op_type: str
    domain: str
    inputs: list[ir.Value | None]


def write_qoperator(wiring: Wiring, node: ir.Node, outputs: tuple[ir.Value, ...]) -> None:
    """Replace a node by its integer operator, or write it in Q/DQ form if the target has none.

    `outputs` are the tensors to quantize. There are none if the node's result stays float.
    """
    if not _has_integer_operator(wiring, node):
        write_qdq(wiring, node, outputs)
        return
    # Each input gives three operands: its integers, its scale and its zero point.
    operands = []
    for slot in wiring.plan.quantized_inputs[node]:
        value = input_of(node, slot)
        operands.append(wiring.qvalues(value, node))
        operands += wiring.qparams_constants(value, node)
    output_qparams = wiring.qparams_constants(outputs[0], node) if outputs else []
    layer = wiring.plan.layers.get(node)
    if layer is not None:
        operator = _layer_operator(wiring, layer, operands, output_qparams)
    else:
        operator = _unweighted_operator(node, operands, output_qparams)
    attributes = dict(node.attributes)
    if op(node) == "AveragePool":
        # The integer operator lacks this attribute, and only pools without dilation are placed on integers.
        attributes.pop("dilations", None)
    result = outputs[0] if outputs else node.outputs[0]
    fused = wiring.editor.node(
        operator.op_type, operator.inputs, f"{result.name}_quantized", attributes, operator.domain, len(node.outputs)
    )
    insert(node, fused)
    fused.name = name_of(node)
    fused.doc_string = node.doc_string
    node.name = None
    for output, written in zip(outputs, fused.outputs, strict=False):
        wiring.record(output, written)
    if not outputs:
        wiring.supersede(node.outputs[0], fused.outputs[0])


def _has_integer_operator(wiring: Wiring, node: ir.Node) -> bool:
    operator = operator_of(node)
    integer_form = "QGemm" if op(node) == "Gemm" else operator.integer_form
    if integer_form in wiring.plan.scheme.target.forbidden_ops:
        return False
    return bool(operator.integer_form or operator.moves_values or operator.is_layer)


def _layer_operator(
    wiring: Wiring, layer: Layer, operands: list[ir.Value], output_qparams: list[ir.Value]
) -> _IntegerOperator:
    """Choose the integer operator for a convolution or a matrix product, and put its inputs in its order."""
    node = layer.node
    weights = wiring.weight_constants(layer.weight, node)
    integer_bias = wiring.integer_bias(layer)
    bias = integer_bias[0] if integer_bias else None
    if is_convolution(node):
        optional_bias = [] if bias is None else [bias]
        return _IntegerOperator("QLinearConv", "", [*operands, *weights, *output_qparams, *optional_bias])
    if op(node) == "Gemm":
        return _IntegerOperator("QGemm", MICROSOFT, [*operands, *weights, bias, *output_qparams])
    if output_qparams:
        return _IntegerOperator("QLinearMatMul", "", [*operands, *weights, *output_qparams])
    # This operator takes both tensors, then both scales, then both zero points.
    inputs: list[ir.Value | None] = []
    for of_input, of_weights in zip(operands, weights, strict=True):
        inputs += [of_input, of_weights]
    return _IntegerOperator("MatMulIntegerToFloat", MICROSOFT, inputs)


def _unweighted_operator(node: ir.Node, operands: list[ir.Value], output_qparams: list[ir.Value]) -> _IntegerOperator:
    """Choose the integer operator for a node without weights. One that only moves values keeps its own type."""
    if only_moves_values(node):
        qvalues, _, zero_point = operands[:3]
        inputs = [qvalues, *node.inputs[1:]]
        if op(node) == "Pad":
            # The zero point stands for the zero that the float node pads with.
            inputs[2:3] = [zero_point]
        return _IntegerOperator(op(node), "", inputs)
    op_type = str(operator_of(node).integer_form)
    if op(node) == "Concat":
        return _IntegerOperator(op_type, MICROSOFT, [*output_qparams, *operands])
    return _IntegerOperator(op_type, MICROSOFT, [*operands, *output_qparams])
