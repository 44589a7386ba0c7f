"""This module writes the dynamic integer layers, which read and write float tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.backend.emit.row_scales import write_quantized_rows
from quantkit.backend.emit.wiring import Wiring
from quantkit.backend.plan.input_scaling import InputScaling, input_scaling
from quantkit.backend.plan.plan import Plan
from quantkit.core.types import Array
from quantkit.graph.editor import insert
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import array_of, attribute, dims, input_of, is_convolution, name_of, opset_of, optional_input
from quantkit.graph.operators import MICROSOFT, Family
from quantkit.numerics.qparams import QParams
from quantkit.passes.fusion.fuse import FUSED_OPSET


@dataclass(frozen=True)
class _QuantizedInput:
    """A layer's input is held as integers, with the scale and the zero point that restore it."""

    qvalues: ir.Value
    scale: ir.Value
    zero_point: ir.Value
    # If rows have scales of their own, each row of the result is multiplied by its factor.
    row_factors: ir.Value | None = None


def write_dynamic(wiring: Wiring, layer: Layer) -> None:
    """Replace a layer by nodes that quantize its input at run time, multiply integers, and return floats."""
    if layer.family is Family.RECURRENT:
        _write_lstm(wiring, layer)
    elif layer.family is Family.ATTENTION:
        _write_attention(wiring, layer, _quantized_input(wiring, layer))
    elif layer.family is Family.MATRIX and wiring.plan.scheme.target.has_fused_operators:
        _write_fused_product(wiring, layer, _quantized_input(wiring, layer))
    else:
        _write_standard_product(wiring, layer, _quantized_input(wiring, layer))


def _quantized_input(wiring: Wiring, layer: Layer) -> _QuantizedInput:
    """Write the nodes that quantize a layer's input. Layers that read one tensor in one way share them."""
    source = layer.source
    opset = opset_of(wiring.editor.model)

    def constant(content: Array | np.generic) -> ir.Value:
        return wiring.constant((content.dtype, content.shape, content.tobytes()), content, "input_scaling")

    def add(op_type: str, *inputs: ir.Value | Array | np.generic, **attributes: Any) -> ir.Value:
        values = [operand if isinstance(operand, ir.Value) else constant(operand) for operand in inputs]
        name = f"{source.name}_{'quantized' if op_type == 'QuantizeLinear' else 'by_token'}"
        node = wiring.shared_node(layer.node, op_type, values, name, **attributes)
        if op_type == "QuantizeLinear" and wiring.plan.scheme.target.has_fused_operators and opset >= FUSED_OPSET:
            # ONNX Runtime 1.23 has the fused operators, but of this one only its own copy.
            node.domain = MICROSOFT
            wiring.editor.model.opset_imports.setdefault(MICROSOFT, 1)
        return node.outputs[0]

    def constants_of(qparams: QParams) -> tuple[ir.Value, ir.Value]:
        return constant(np.float32(qparams.scale)), constant(np.uint8(qparams.zero_point))

    match input_scaling(layer, wiring.plan, wiring.parameters):
        case InputScaling.FIXED:
            constants = constants_of(wiring.parameters.fixed_inputs[name_of(source)])
            return _QuantizedInput(add("QuantizeLinear", source, *constants), *constants)
        case InputScaling.PER_ROW:
            has_several_rows = _has_several_rows(wiring.plan, layer)
            rows = write_quantized_rows(add, wiring.editor.model, layer, source, wiring.parameters, has_several_rows)
            # A product with a vector of weights has no axis of channels.
            has_vector = len(layer.weight.shape) == 1
            factors = add("Squeeze", rows.row_factors, np.array([-1])) if has_vector else rows.row_factors
            return _QuantizedInput(rows.qvalues, *constants_of(rows.qparams), factors)
        case InputScaling.PER_BATCH:
            node = wiring.shared_node(layer.node, "DynamicQuantizeLinear", [source], f"{source.name}_quantized", 3)
            return _QuantizedInput(*node.outputs)


def _write_fused_product(wiring: Wiring, layer: Layer, activations: _QuantizedInput) -> None:
    """Write the runtime's own kernel, which it would not find by itself behind a constant scale."""
    node = layer.node
    weights, weight_scale, weight_zero = _matrix_constants(wiring, layer)
    is_signed = wiring.plan.formats[layer.weight.value].format.type.signed
    # The kernel does more work for zero points by channel, even if they are all zero.
    kernel_zero = None if is_signed else weight_zero
    input_scale = activations.scale
    row_factors = activations.row_factors
    # The bias must be added after the rows get their scales back.
    kernel_bias = _plain_bias(wiring, layer) if row_factors is None else None
    if row_factors is not None and _has_several_rows(wiring.plan, layer):
        # The kernel multiplies its result by a scale that is not a scalar, which spares a node.
        input_scale = row_factors
        row_factors = None
        # The row factors take the input scale's slot, so that scale is folded into the weights'.
        constant_scale = array_of(activations.scale)
        scales = wiring.weight_scales(layer.weight) * constant_scale
        key = (layer.weight.value, float(constant_scale))
        weight_scale = wiring.constant(key, scales, f"{layer.weight.value.name}_scale")
    inputs = [activations.qvalues, weights, input_scale, weight_scale, activations.zero_point, kernel_zero, kernel_bias]
    product = wiring.editor.node("MatMulIntegerToFloat", inputs, f"{node.name}_scaled", domain=MICROSOFT)
    result = insert(node, product)
    if row_factors is not None:
        result = wiring.editor.before(node, "Mul", [result, row_factors], f"{node.name}_by_token")
    if kernel_bias is None:
        wiring.supersede(node.outputs[0], _with_bias(wiring, layer, result))
    else:
        wiring.supersede(layer.result, result)
    product.name = node.name
    node.name = None


def _has_several_rows(plan: Plan, layer: Layer) -> bool:
    """Return whether the layer always reads several rows at once, which a decoder with a cache does not.

    The kernel rounds a single row's scale in another order, so a row alone would differ from one in a batch.
    """
    return layer.reads_tokens and not plan.decodes


def _write_standard_product(wiring: Wiring, layer: Layer, activations: _QuantizedInput) -> None:
    """Write the layer in standard ONNX: ConvInteger or MatMulInteger, a Cast, and a Mul by the scales."""
    node = layer.node
    editor = wiring.editor
    name = name_of(node)
    if is_convolution(node):
        weights, weight_scale, _ = wiring.weight_constants(layer.weight, node)
        inputs = [activations.qvalues, weights, activations.zero_point, wiring.zero_points(layer.weight, ())]
        product = editor.node("ConvInteger", inputs, f"{name}_sums", dict(node.attributes))
        weight_scale = _along_channels(wiring, layer, weight_scale)
    else:
        weights, weight_scale, weight_zero = _matrix_constants(wiring, layer)
        product = editor.node(
            "MatMulInteger", [activations.qvalues, weights, activations.zero_point, weight_zero], f"{name}_sums"
        )
    sums = editor.before(node, "Cast", [insert(node, product)], f"{name}_float", to=ir.DataType.FLOAT)
    scales = editor.before(node, "Mul", [activations.scale, weight_scale], f"{name}_scales")
    result = editor.before(node, "Mul", [sums, scales], f"{name}_scaled")
    if activations.row_factors is not None:
        result = editor.before(node, "Mul", [result, activations.row_factors], f"{name}_by_token")
    wiring.supersede(node.outputs[0], _with_bias(wiring, layer, result))
    product.name = name
    node.name = None


def _with_bias(wiring: Wiring, layer: Layer, result: ir.Value) -> ir.Value:
    """Add the bias that a Gemm or a Conv has as an input."""
    bias = optional_input(layer.node, 2)
    if bias is None:
        return result
    addends = [result, _along_channels(wiring, layer, bias)]
    return wiring.editor.before(layer.node, "Add", addends, f"{layer.node.name}_biased")


def _along_channels(wiring: Wiring, layer: Layer, vector: ir.Value) -> ir.Value:
    """Reshape a per-channel vector so that it broadcasts over a convolution's output."""
    if not is_convolution(layer.node):
        return vector
    shape = wiring.editor.constant(np.array([-1, *[1] * len(layer.kernel)]), f"{layer.node.name}_channels")
    return wiring.editor.before(layer.node, "Reshape", [vector, shape], f"{vector.name}_by_channel")


def _plain_bias(wiring: Wiring, layer: Layer) -> ir.Value | None:
    """Return the layer's bias if it is a vector that is added in float, so that the kernel can add it."""
    site = layer.bias_site() if layer.is_linear else None
    if site is None:
        return None
    reader, slot = site
    if reader in wiring.plan.quantized_inputs:
        return None
    bias = input_of(reader, slot)
    return bias if len(dims(bias)) == 1 else None


def _matrix_constants(wiring: Wiring, layer: Layer) -> list[ir.Value]:
    """Return the weights as [inputs, outputs], their scales and their zero points."""
    weights, scale, zero_point = wiring.weight_constants(layer.weight, layer.node)
    if attribute(layer.node, "transB"):
        name = f"{weights.name}_transposed"
        weights = wiring.shared_node(layer.node, "Transpose", [weights], name, perm=[1, 0]).outputs[0]
    return [weights, scale, zero_point]


def _write_attention(wiring: Wiring, layer: Layer, activations: _QuantizedInput) -> None:
    """Replace ONNX Runtime's Attention, which includes the projections, by its QAttention."""
    node = layer.node
    weights, weight_scale, weight_zero = wiring.weight_constants(layer.weight, node)
    bias = optional_input(node, 2)
    mask = optional_input(node, 3)
    past = optional_input(node, 4)
    operands = [activations.qvalues, weights, bias]
    inputs = [*operands, activations.scale, weight_scale, mask, activations.zero_point, weight_zero, past]
    attributes = {name: value for name, value in node.attributes.items() if name != "qkv_hidden_sizes"}
    fused = wiring.editor.node("QAttention", inputs, name_of(node), attributes, MICROSOFT, len(node.outputs))
    wiring.take_over(node, fused)


def _write_lstm(wiring: Wiring, layer: Layer) -> None:
    """Replace an LSTM by DynamicQuantizeLSTM, which takes transposed weights and scales for each direction."""
    node = layer.node
    # The kernel takes LSTM's eight inputs, and then a scale and a zero point for each of the two weights.
    inputs = [optional_input(node, slot) for slot in range(8)]
    for weight in layer.weights:
        name = weight.value.name
        qvalues = weight.tensor(wiring.quantized(weight).qvalues)
        qvalues = np.ascontiguousarray(qvalues.swapaxes(1, 2))
        directions = len(qvalues)
        scales = wiring.weight_scales(weight)
        scales = scales.reshape(directions, -1) if scales.ndim else np.full(directions, scales)
        stored = wiring.in_storage_type(weight, qvalues)
        inputs[weight.slot] = wiring.constant((weight.value, "lstm"), stored, f"{name}_quantized")
        inputs.append(wiring.constant((weight.value, "lstm scales"), scales, f"{name}_scale"))
        inputs.append(wiring.zero_points(weight, scales.shape))
    attributes = {name: value for name, value in node.attributes.items() if name != "layout"}
    lstm = wiring.editor.node("DynamicQuantizeLSTM", inputs, name_of(node), attributes, MICROSOFT, len(node.outputs))
    wiring.take_over(node, lstm)
