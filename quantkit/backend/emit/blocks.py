"""This module writes the layers whose weights have a scale and a zero point for each block of a row."""

import numpy as np
import onnx_ir as ir

from quantkit.backend.emit.wiring import Wiring
from quantkit.core.types import Array
from quantkit.graph.layers import Layer, Weight
from quantkit.graph.nodes import dims, input_of, name_of, optional_input
from quantkit.graph.operators import MICROSOFT, Family
from quantkit.numerics.qparams import BlockWeight

# MatMulNBits may round its activations to int8, block by block, which is several times faster on a CPU.
_INT8_COMPUTE = 4


def write_blocks(wiring: Wiring, layer: Layer) -> None:
    """Replace a matrix product by MatMulNBits, or a table's Gather by GatherBlockQuantized."""
    if layer.family is Family.TABLE:
        _write_lookup(wiring, layer)
    else:
        _write_product(wiring, layer)


def _write_product(wiring: Wiring, layer: Layer) -> None:
    node = layer.node
    weight = layer.weight
    blocks = _blocks_of(wiring, weight)
    inputs = [layer.source, *_product_constants(wiring, weight)]
    attributes = {"K": weight.columns, "N": weight.rows, "bits": blocks.bits, "block_size": blocks.qvalues.shape[-1]}
    if not wiring.plan.scheme.target.has_only_blocks:
        attributes["accuracy_level"] = _INT8_COMPUTE
    product = wiring.editor.node("MatMulNBits", inputs, name_of(node), attributes, MICROSOFT)
    wiring.take_over(node, product)
    if (bias := optional_input(node, 2)) is not None:
        wiring.editor.after(product.outputs[0], "Add", [bias], "bias")


def _write_lookup(wiring: Wiring, layer: Layer) -> None:
    """Dequantize only the rows of a table that are looked up, and cut off their padding if they have any.

    CUDA's kernel counts blocks and zero points through the whole table (ORT: contrib_ops/cuda/quantization/
    gather_block_quantized.cu). So each row fills whole blocks, and whole bytes of zero points.
    """
    node = layer.node
    weight = layer.weight
    editor = wiring.editor
    blocks = _blocks_of(wiring, weight)
    _, block_count, block_size = blocks.qvalues.shape
    spare_blocks = block_count % 2 if blocks.bits == 4 else 0
    readers = [other for other in wiring.plan.layers.values() if other.weight.value is weight.value]
    is_tied = any(reader.family is not Family.TABLE for reader in readers)
    write_constants = _tied_table_constants if is_tied else _table_constants
    qvalues, scales, zero_points = write_constants(wiring, weight, spare_blocks)
    inputs = [qvalues, input_of(node, 1), scales, zero_points]
    attributes = {"bits": blocks.bits, "block_size": block_size, "gather_axis": 0, "quantize_axis": 1}
    lookup = editor.node("GatherBlockQuantized", inputs, name_of(node), attributes, MICROSOFT)
    wiring.take_over(node, lookup)
    if (block_count + spare_blocks) * block_size == weight.columns:
        return
    padded = lookup.outputs[0]
    bound_name = f"{lookup.name}_bound"
    start = editor.constant(np.array([0]), bound_name)
    end = editor.constant(np.array([weight.columns]), bound_name)
    axis = editor.constant(np.array([-1]), bound_name)
    editor.after(padded, "Slice", [start, end, axis], "unpadded")
    padded.shape = None


def _blocks_of(wiring: Wiring, weight: Weight) -> BlockWeight:
    blocks = wiring.parameters.weights[weight.value]
    assert isinstance(blocks, BlockWeight)
    return blocks


def _packed_parts(blocks: BlockWeight) -> dict[str, Array]:
    """Return the integers as [rows, blocks, bytes], the scales as [rows, blocks], and each row's zero points."""
    return {
        "quantized": _packed(blocks.qvalues, blocks.bits),
        "scale": blocks.scales,
        "zero_point": _packed(blocks.zero_points, blocks.bits),
    }


def _as_constants(wiring: Wiring, weight: Weight, parts: dict[str, Array]) -> list[ir.Value]:
    """Return a constant for each part of a weight, which all of the weight's readers share."""
    return [wiring.constant((weight.value, role), part, f"{weight.value.name}_{role}") for role, part in parts.items()]


def _product_constants(wiring: Wiring, weight: Weight) -> list[ir.Value]:
    """Return the integers, the scales and any zero points as MatMulNBits takes them."""
    parts = _packed_parts(_blocks_of(wiring, weight))
    if not wiring.plan.scheme.has_zero_points:
        # The kernel then takes the middle of the range.
        del parts["zero_point"]
    return _as_constants(wiring, weight, parts)


def _table_constants(wiring: Wiring, weight: Weight, spare_blocks: int) -> list[ir.Value]:
    """Return the integers, the scales and the zero points of a table that no product reads, each as a matrix."""
    parts = _packed_parts(_blocks_of(wiring, weight))
    padded_qvalues = np.pad(parts["quantized"], [(0, 0), (0, spare_blocks), (0, 0)])
    parts["quantized"] = padded_qvalues.reshape(weight.rows, -1)
    parts["scale"] = np.pad(parts["scale"], [(0, 0), (0, spare_blocks)])
    return _as_constants(wiring, weight, parts)


def _tied_table_constants(wiring: Wiring, weight: Weight, spare_blocks: int) -> list[ir.Value]:
    """Return a product's constants as a table's. The file holds them once, and the runtime reshapes them at load."""
    qvalues, scales, zero_points = _product_constants(wiring, weight)
    # In the main graph, the branches of a merged model share one copy.
    first_node = wiring.editor.model.graph[0]

    def derived(op_type: str, value: ir.Value, setting: list[int]) -> ir.Value:
        name = f"{value.name}_{op_type.lower()}"
        constant = wiring.constant((value, op_type), np.array(setting), f"{name}_setting")
        return wiring.shared_node(first_node, op_type, [value, constant], name).outputs[0]

    _, block_count, bytes_in_a_block = dims(qvalues)
    if spare_blocks:
        qvalues = derived("Pad", qvalues, [0, 0, 0, 0, spare_blocks, 0])
        # The scales are small, and a Pad of float16 would not fold at load.
        padded_scales = np.pad(_blocks_of(wiring, weight).scales, [(0, 0), (0, spare_blocks)])
        scales = wiring.constant((weight.value, "padded scale"), padded_scales, f"{weight.value.name}_padded_scale")
    qvalues = derived("Reshape", qvalues, [weight.rows, (block_count + spare_blocks) * bytes_in_a_block])
    return [qvalues, scales, zero_points]


def _packed(qvalues: Array, bits: int) -> Array:
    """Pack two 4-bit integers into each byte, the first in the low half. 8-bit integers stay as they are."""
    if bits == 8:
        return qvalues
    padding = [(0, 0)] * (qvalues.ndim - 1) + [(0, qvalues.shape[-1] % 2)]
    even = np.pad(qvalues, padding)
    packed: Array = even[..., 0::2] | (even[..., 1::2] << 4)
    return packed
