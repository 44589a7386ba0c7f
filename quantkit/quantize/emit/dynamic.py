"""Integer nodes whose input's grid is found at run time, and block-wise weights."""

import numpy as np
import onnx_ir as ir

from quantkit.core.numerics.formats import Granularity
from quantkit.core.numerics.qparams import BlockWeight
from quantkit.core.types import Array
from quantkit.graph.editor import insert
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import attribute, input_of, is_convolution, name_of, opset_of, optional_input
from quantkit.graph.operators import MICROSOFT, Family
from quantkit.quantize.emit.wiring import Wiring

# MatMulNBits may round its activations to int8, block by block, which is several times faster.
_INT8_COMPUTE = 4
# Keeps a row of zeros from being divided by zero.
_LEAST_PEAK = 1e-20
# A GELU never falls this far below zero, so behind one the largest value and this can stand for the magnitude.
_GELU_DIP = 0.2


def write_dynamic(wiring: Wiring, layer: Layer) -> None:
    node, editor, name = layer.node, wiring.editor, name_of(layer.node)
    if layer.family is Family.RECURRENT:
        _write_lstm(wiring, layer)
        return
    source, peaks = layer.source, None
    if wiring.plan.activations(node).granularity is Granularity.TOKEN:
        peaks = _token_peaks(wiring, source, node)
        source = wiring.shared_node(node, "Div", [source, peaks], f"{source.name}_by_token").outputs[0]
    qvalues, scale, zero_point = wiring.shared_node(
        node, "DynamicQuantizeLinear", [source], f"{source.name}_quantized", 3
    ).outputs
    weights, weight_scale, weight_zero = wiring.weight_constants(layer.weight, node)
    if layer.family is Family.ATTENTION:
        inputs = [
            qvalues,
            weights,
            input_of(node, 2),
            scale,
            weight_scale,
            optional_input(node, 3),
            zero_point,
            weight_zero,
            optional_input(node, 4),
        ]
        settings = {key: found for key, found in node.attributes.items() if key != "qkv_hidden_sizes"}
        wiring.take_over(node, editor.node("QAttention", inputs, name, settings, MICROSOFT, len(node.outputs)))
        return
    bias = optional_input(node, 2)
    if is_convolution(node):
        product = editor.node(
            "ConvInteger",
            [qvalues, weights, zero_point, wiring.zero_points(layer.weight, ())],
            f"{name}_sums",
            dict(node.attributes),
        )
        per_channel = editor.constant(np.array([-1, *[1] * len(layer.kernel)]), f"{name}_channels")
        weight_scale = editor.before(node, "Reshape", [weight_scale, per_channel], f"{name}_scale")
        bias = bias and editor.before(node, "Reshape", [bias, per_channel], f"{name}_bias")
    else:
        if attribute(node, "transB"):
            weights = wiring.shared_node(
                node, "Transpose", [weights], f"{weights.name}_transposed", perm=[1, 0]
            ).outputs[0]
        product = editor.node("MatMulInteger", [qvalues, weights, zero_point, weight_zero], f"{name}_sums")
    # The runtime fuses exactly this pattern into one kernel.
    sums = editor.before(node, "Cast", [insert(node, product)], f"{name}_float", to=ir.DataType.FLOAT)
    result = editor.before(
        node, "Mul", [sums, editor.before(node, "Mul", [scale, weight_scale], f"{name}_scales")], f"{name}_scaled"
    )
    if peaks is not None:
        result = editor.before(node, "Mul", [result, peaks], f"{name}_by_token")
    wiring.supersede(node.outputs[0], editor.before(node, "Add", [result, bias], f"{name}_biased") if bias else result)
    product.name, node.name = name, None


def _token_peaks(wiring: Wiring, source: ir.Value, node: ir.Node) -> ir.Value:
    """Each row's largest magnitude. Divided by that, all rows fill one grid equally well."""
    name, rectified = f"{source.name}_peaks", source in wiring.rectified
    sizes = source if rectified else wiring.shared_node(node, "Abs", [source], name).outputs[0]
    if opset_of(wiring.editor.model) < 18:
        peaks = wiring.shared_node(node, "ReduceMax", [sizes], name, axes=[-1])
    else:
        peaks = wiring.shared_node(
            node, "ReduceMax", [sizes, wiring.constant(("last",), np.array([-1]), "last_axis")], name
        )
    least = wiring.constant(
        ("least peak", rectified), np.float32(_GELU_DIP if rectified else _LEAST_PEAK), "least_peak"
    )
    return wiring.shared_node(node, "Add", [peaks.outputs[0], least], name).outputs[0]


def _write_lstm(wiring: Wiring, layer: Layer) -> None:
    node = layer.node
    inputs = [optional_input(node, slot) for slot in range(8)]
    for weight in layer.weights:
        qvalues = np.ascontiguousarray(weight.tensor(wiring.quantized(weight).qvalues).swapaxes(1, 2))
        scales = wiring.weight_scales(weight)
        scales = scales.reshape(len(qvalues), -1) if scales.ndim else np.full(len(qvalues), scales)
        inputs[weight.slot] = wiring.constant(
            (weight.value, "lstm"), wiring.typed(weight, qvalues), f"{weight.value.name}_quantized"
        )
        inputs += [
            wiring.constant((weight.value, "lstm scales"), scales, f"{weight.value.name}_scale"),
            wiring.zero_points(weight, scales.shape),
        ]
    settings = {key: found for key, found in node.attributes.items() if key != "layout"}
    wiring.take_over(
        node, wiring.editor.node("DynamicQuantizeLSTM", inputs, name_of(node), settings, MICROSOFT, len(node.outputs))
    )


def write_blocks(wiring: Wiring, layer: Layer) -> None:
    node, weight = layer.node, layer.weight
    blocks = wiring.parameters.weights[weight.value]
    assert isinstance(blocks, BlockWeight)
    parts = {
        "quantized": _packed(blocks.qvalues, blocks.bits),
        "scale": blocks.scales,
        "zero_point": _packed(blocks.zero_points, blocks.bits),
    }
    inputs = [
        layer.source,
        *(wiring.constant((weight.value, role), part, f"{weight.value.name}_{role}") for role, part in parts.items()),
    ]
    settings = {
        "K": weight.columns,
        "N": weight.rows,
        "bits": blocks.bits,
        "block_size": blocks.qvalues.shape[-1],
        "accuracy_level": _INT8_COMPUTE,
    }
    product = wiring.editor.node("MatMulNBits", inputs, name_of(node), settings, MICROSOFT)
    wiring.take_over(node, product)
    if (bias := optional_input(node, 2)) is not None:
        wiring.editor.after(product.outputs[0], "Add", [bias], "bias")


def _packed(qvalues: Array, bits: int) -> Array:
    """Two 4-bit integers a byte, the first in the low half."""
    if bits == 8:
        return qvalues
    even = np.pad(qvalues, [(0, 0)] * (qvalues.ndim - 1) + [(0, qvalues.shape[-1] % 2)])
    packed: Array = even[..., 0::2] | (even[..., 1::2] << 4)
    return packed
