"""Holding any model, whoever made it, to a target's rules."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from functools import partial

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.kernels import needs_padding
from quantkit.backend.plan.targets import Target
from quantkit.core.types import Array
from quantkit.graph.nodes import (
    KEPT_FLOAT,
    array_of,
    attribute,
    dims,
    float_slots,
    input_of,
    input_specs,
    is_constant,
    is_float,
    name_of,
    op,
    operator_of,
    optional_input,
    rank_of,
)
from quantkit.graph.operators import Family, microsoft
from quantkit.graph.weighted import Product, constant_behind, find_products
from quantkit.report.figures import shape_text


class Rule(Enum):
    STATIC_SHAPES = "inputs must have static shapes, not {}"
    OPERATOR = "{} cannot run"
    CONSTANT_SCALES = "scales must be constants"
    POSITIVE_SCALES = "scales must be positive and finite"
    SYMMETRIC = "zero points must be zero"
    EXPLICIT_AXIS = "a per-channel scale needs an explicit axis"
    ONE_SCALE = "activations must have one scale"
    NO_SCALARS = "a scalar cannot be quantized"
    FLOAT_BIASES = "biases must stay float"
    TYPES = "{} must be {}, not {}"
    CONVOLUTION_RANK = "there is no integer {}-D convolution"
    MATMUL_RANK = "there is no integer MatMul above rank {}"
    SEVEN_BITS = "int8 weights must keep to 7 bits, or they saturate on x86 without VNNI"
    PAIRS = "neighbouring int8 weights sum past 128, and saturate on x86 without VNNI"
    NOTHING_QUANTIZED = "no weighted node is inside Q/DQ"
    OUTSIDE_QDQ = "{} computes on floats, outside Q/DQ"
    TWO_INPUTS = "{} must have exactly two inputs"
    PER_CHANNEL = "a scale for each channel needs int8 weights, read by {}"
    PADDED_BLOCKS = "a row must fill whole blocks, and at 4 bits an even number of them"
    FLOAT32_SCALES = "a float16 model must have float16 scales, or its layers compute in float32"


# What any float model breaks.
UNQUANTIZED = (Rule.NOTHING_QUANTIZED, Rule.OUTSIDE_QDQ)


@dataclass(frozen=True)
class Violation:
    where: str
    rule: Rule
    details: tuple[object, ...] = ()

    @property
    def text(self) -> str:
        return self.rule.value.format(*self.details)


def check_target(model: ir.Model, target: Target) -> list[Violation]:
    found = []
    for spec in input_specs(model) if target.static_shapes else ():
        if spec.shape is None or None in spec.shape:
            found.append(Violation(spec.name, Rule.STATIC_SHAPES, (shape_text(spec.shape),)))
    for node in model.graph.all_nodes():
        if node.op_type.startswith(target.forbidden_ops):
            found.append(Violation(name_of(node), Rule.OPERATOR, (node.op_type,)))
        elif op(node) in ("QuantizeLinear", "DequantizeLinear"):
            found += _qdq_violations(node, target)
        elif op(node) == microsoft("MatMulNBits") and not target.pads_blocks:
            bits = attribute(node, "bits", 4) if optional_input(node, 3) else 8
            if needs_padding(attribute(node, "K"), attribute(node, "block_size"), bits):
                found.append(Violation(name_of(node), Rule.PADDED_BLOCKS))
        elif op(node) in ("Sum", "Min", "Max") and target.npu_ops and len(node.inputs) != 2:
            found.append(Violation(name_of(node), Rule.TWO_INPUTS, (node.op_type,)))
        elif op(node) in target.npu_ops and is_outside_qdq(node) and node.doc_string != KEPT_FLOAT:
            found.append(Violation(name_of(node), Rule.OUTSIDE_QDQ, (node.op_type,)))
    products = find_products(model)
    for product in products:
        found += _kernel_violations(product, target)
    weighted = [each for each in products if each.weight is not None]
    if target.npu_ops and weighted and all(is_outside_qdq(each.node) or each.integer for each in weighted):
        found.insert(0, Violation(name_of(weighted[0].node), Rule.NOTHING_QUANTIZED))
    if target.keeps_float16 and any(value.dtype == ir.DataType.FLOAT16 for value in model.graph.inputs):
        qparams = [node for node in model.graph.all_nodes() if op(node) == "DequantizeLinear"]
        if qparams and all(input_of(node, 1).dtype == ir.DataType.FLOAT for node in qparams):
            found.append(Violation(name_of(qparams[0]), Rule.FLOAT32_SCALES))
    return found


def is_outside_qdq(node: ir.Node) -> bool:
    """Whether it reads floats that no DequantizeLinear made, or writes some that no QuantizeLinear takes."""
    if op(node) in ("Cast", "QuantizeLinear", "DequantizeLinear"):
        return False
    # The runtime quantizes a float bias by itself.
    slots = float_slots(node)[: 2 if operator_of(node).is_layer else None]
    read = (input_of(node, slot).producer() for slot in slots)
    users = (
        reader
        for value in node.outputs
        if is_float(value)
        for reader in (*value.consumers(), *[None] * value.is_graph_output())
    )
    return any(op(each) != "DequantizeLinear" for each in read) or any(op(each) != "QuantizeLinear" for each in users)


def _qvalue_type(node: ir.Node) -> ir.DataType | None:
    zero_point = optional_input(node, 2)
    if zero_point is not None:
        return zero_point.dtype
    if op(node) == "QuantizeLinear":
        return ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
    return input_of(node).dtype


def _qdq_violations(node: ir.Node, target: Target) -> Iterator[Violation]:
    scale, zero_point, dtype = input_of(node, 1), optional_input(node, 2), _qvalue_type(node)
    on_weights, broken = constant_behind(input_of(node))[0] is not None, partial(Violation, name_of(node))
    if not is_constant(scale):
        if not target.dynamic_ops:
            yield broken(Rule.CONSTANT_SCALES)
        return
    scales = array_of(scale).astype(np.float32)
    if not (np.isfinite(scales) & (scales > 0)).all():
        yield broken(Rule.POSITIVE_SCALES)
    if (
        target.symmetric
        and zero_point is not None
        and (not is_constant(zero_point) or array_of(zero_point).astype(np.float32).any())
    ):
        yield broken(Rule.SYMMETRIC)
    if scales.size > 1 and target.explicit_axis and "axis" not in node.attributes:
        yield broken(Rule.EXPLICIT_AXIS)
    if scales.size > 1 and not on_weights and not target.per_axis_activations:
        yield broken(Rule.ONE_SCALE)
    if scales.size > 1 and on_weights and target.per_channel_ops is not None and dtype != ir.DataType.INT32:
        users = {op(each) for each in node.outputs[0].consumers()} - {"DequantizeLinear"}
        if not users <= target.per_channel_ops or dtype in (ir.DataType.UINT8, ir.DataType.UINT16):
            yield broken(Rule.PER_CHANNEL, (" or ".join(sorted(target.per_channel_ops)),))
    if target.symmetric and rank_of(input_of(node)) == 0:
        yield broken(Rule.NO_SCALARS)
    if dtype == ir.DataType.INT32:
        if not target.integer_bias:
            yield broken(Rule.FLOAT_BIASES)
    elif dtype is not None and dtype.bitwidth != 4:
        allowed = (*target.weight_types, *target.activation_types) if on_weights else target.activation_types
        if (name := "fp8" if dtype == ir.DataType.FLOAT8E4M3FN else dtype.name.lower()) not in allowed:
            yield broken(
                Rule.TYPES, ("weights" if on_weights else "activations", " or ".join(dict.fromkeys(allowed)), name)
            )


def _kernel_violations(product: Product, target: Target) -> Iterator[Violation]:
    node, source = product.node, input_of(product.node).producer()
    is_quantized, broken = source is not None and op(source) == "DequantizeLinear", partial(Violation, name_of(node))
    if product.weight is None or not (product.integer or (is_quantized and "DequantizeLinear" in product.wrappers)):
        return
    rank = len(dims(product.weight))
    if product.family in (Family.CONVOLUTION, Family.TRANSPOSED_CONVOLUTION) and rank not in target.conv_ranks:
        yield broken(Rule.CONVOLUTION_RANK, (rank - 2,))
    if product.family is Family.MATRIX and (rank_of(input_of(node)) or 0) > (target.largest_matmul_rank or math.inf):
        yield broken(Rule.MATMUL_RANK, (target.largest_matmul_rank,))
    wide = source is not None and is_quantized and (_qvalue_type(source) or ir.DataType.UINT8).bitwidth > 8
    if target.weight_limit != "full" and product.weight.dtype == ir.DataType.INT8 and not wide:
        qvalues = array_of(product.weight)
        if max(int(qvalues.max()), -int(qvalues.min())) <= 64:
            return
        if target.weight_limit == "7-bit":
            yield broken(Rule.SEVEN_BITS)
        elif _pairs_can_saturate(product, qvalues):
            yield broken(Rule.PAIRS)


def _pairs_can_saturate(product: Product, qvalues: Array) -> bool:
    if product.family is Family.TRANSPOSED_CONVOLUTION:
        return False
    if product.family is Family.CONVOLUTION:
        if (
            qvalues.shape[1] == 1
            and attribute(product.node, "group", 1) == len(qvalues)
            and op(product.node) != "ConvInteger"
        ):
            return False
        rows = (qvalues if op(product.node) == "ConvInteger" else np.moveaxis(qvalues, 1, -1)).reshape(len(qvalues), -1)
    elif qvalues.ndim == 1 or bool(attribute(product.node, "transB")) != ("Transpose" in product.wrappers):
        rows = qvalues
    else:
        rows = qvalues.swapaxes(-1, -2)
    sums = np.add(rows[..., :-1:2], rows[..., 1::2], dtype=np.int16)
    return bool(sums.max(initial=0) > 128 or sums.min(initial=0) < -128)
