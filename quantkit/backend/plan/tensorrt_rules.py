"""These rules hold for TensorRT alone. `make test-tensorrt` compares their verdicts with those of its builder."""

from collections.abc import Iterator
from enum import Enum

import numpy as np
import onnx_ir as ir

from quantkit.graph.nodes import array_of, attribute, dims, input_of, is_constant, op, optional_input, rank_of

_QUANTIZED_TYPES = (ir.DataType.INT4, ir.DataType.INT8, ir.DataType.FLOAT8E4M3FN)
_QDQ = ("QuantizeLinear", "DequantizeLinear")
_ZERO_POINT_SLOT = 2


class TensorRtRule(Enum):
    """Each value is the sentence that reports a breach of the rule."""

    # NVIDIA/TensorRT, NvInfer.h, IQuantizeLayer: zero points are zero, and there is no int32 DequantizeLinear.
    SYMMETRIC = "zero points must be zero"
    FLOAT_BIASES = "biases must stay float"
    SIGNED_BLOCKS = "4-bit weights must be int4, not uint4"
    # onnx/onnx-tensorrt, onnxOpImporters.cpp: the axis defaults to 0, where ONNX says 1.
    EXPLICIT_AXIS = "a per-channel scale needs an explicit axis"
    NO_SCALARS = "a scalar cannot be quantized"
    # The builder says: "Quantized constant is only allowed before DQ".
    BARE_CONSTANT = "a quantized constant must go directly into a DequantizeLinear"
    SHARED_CONSTANT = "a quantized constant that several graphs read must be dequantized outside their bodies"
    # The parser ignores block_size, and divides a row evenly among its scales. It refuses a row that does not divide,
    # and misreads one that does.
    WHOLE_BLOCKS = "a row must fill whole blocks"
    ATTENTION_OUTPUTS = "Attention must have one output, and so cannot update a cache"
    # A strongly typed network computes in the types that the model has.
    FLOAT32_SCALES = "a float16 model must have float16 scales, or its layers compute in float32"


def tensorrt_breaches(model: ir.Model) -> Iterator[tuple[ir.Node, TensorRtRule]]:
    """Yield each node that breaks one of the rules, with that rule."""
    dequantizers = []
    for node in model.graph.all_nodes():
        rules = list(_constant_breaches(node, model.graph))
        if op(node) in _QDQ:
            rules += _qdq_breaches(node)
        if op(node) == "Attention" and len(node.outputs) > 1:
            rules.append(TensorRtRule.ATTENTION_OUTPUTS)
        for rule in rules:
            yield node, rule
        if op(node) == "DequantizeLinear":
            dequantizers.append(node)
    reads_float16 = any(value.dtype == ir.DataType.FLOAT16 for value in model.graph.inputs)
    if reads_float16 and dequantizers and all(input_of(node, 1).dtype == ir.DataType.FLOAT for node in dequantizers):
        yield dequantizers[0], TensorRtRule.FLOAT32_SCALES


def _constant_breaches(node: ir.Node, main: ir.Graph) -> Iterator[TensorRtRule]:
    """Yield the rules that a node breaks by how it reads quantized constants. A plugin may read them as it likes."""
    if node.domain and node.op_type not in _QDQ:
        return
    for slot, value in enumerate(node.inputs):
        if value is None or not is_constant(value) or value.dtype not in _QUANTIZED_TYPES:
            continue
        if node.op_type in _QDQ and slot == _ZERO_POINT_SLOT:
            continue
        if node.op_type != "DequantizeLinear":
            yield TensorRtRule.BARE_CONSTANT
            return
        if node.graph is not main and is_read_in_several_graphs(value):
            yield TensorRtRule.SHARED_CONSTANT


def is_read_in_several_graphs(value: ir.Value) -> bool:
    """Return whether a tensor's readers lie in more than one of the main graph and the bodies."""
    return len({reader.graph for reader in value.consumers()}) > 1


def _qdq_breaches(node: ir.Node) -> Iterator[TensorRtRule]:
    """Yield the rules that a QuantizeLinear or a DequantizeLinear breaks by its types, scale or zero point."""
    source = input_of(node)
    scale = input_of(node, 1)
    zero_point = optional_input(node, _ZERO_POINT_SLOT)
    if zero_point is not None and (not is_constant(zero_point) or array_of(zero_point).astype(np.float32).any()):
        yield TensorRtRule.SYMMETRIC
    if source.dtype == ir.DataType.INT32:
        yield TensorRtRule.FLOAT_BIASES
    if source.dtype == ir.DataType.UINT4:
        yield TensorRtRule.SIGNED_BLOCKS
    is_per_channel = is_constant(scale) and max(dims(scale), default=1) > 1
    if is_per_channel and "axis" not in node.attributes:
        yield TensorRtRule.EXPLICIT_AXIS
    if (block_size := attribute(node, "block_size")) and is_constant(source):
        row_length = dims(source)[attribute(node, "axis", 1)]
        if row_length > block_size and row_length % block_size:
            yield TensorRtRule.WHOLE_BLOCKS
    if rank_of(source) == 0:
        yield TensorRtRule.NO_SCALARS
