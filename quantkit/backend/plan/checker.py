"""The checker holds any model, whoever made it, to a target's rules."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.kernels import needs_padding
from quantkit.backend.plan.targets import Target
from quantkit.backend.plan.tensorrt_rules import TensorRtRule, tensorrt_breaches
from quantkit.backend.plan.weight_formats import takes_channel_scales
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
    """Each value is the sentence that reports a breach of the rule. A violation's details fill its gaps."""

    STATIC_SHAPES = "inputs must have static shapes, not {}"
    OPERATOR = "{} cannot run"
    COMPILES = "its compiler refuses or misreads a model with {}"
    CONSTANT_SCALES = "scales must be constants"
    POSITIVE_SCALES = "scales must be positive and finite"
    ONE_SCALE = "activations must have one scale"
    TYPES = "{} must be {}, not {}"
    CONVOLUTION_RANK = "there is no integer {}-D convolution"
    MATMUL_RANK = "there is no integer MatMul above rank {}"
    SEVEN_BITS = "int8 weights must keep to 7 bits, or they saturate on x86 without VNNI"
    PAIRS = "neighbouring int8 weights sum past 128, and saturate on x86 without VNNI"
    NOTHING_QUANTIZED = "no weighted node is inside Q/DQ"
    OUTSIDE_QDQ = "{} computes on floats, outside Q/DQ"
    TWO_INPUTS = "{} must have exactly two inputs"
    PER_CHANNEL = "a scale for each channel needs int8 weights, read by {}, and a ConvTranspose must have one group"
    PADDED_BLOCKS = "a row must fill whole blocks, and at 4 bits an even number of them"


# Any float model breaks these rules.
UNQUANTIZED = (Rule.NOTHING_QUANTIZED, Rule.OUTSIDE_QDQ)
# vpmaddubsw adds two products of a uint8 and an int8 in 16 bits, which hold 255 * 128 and not 255 * 129.
_LARGEST_PAIR_SUM = 128
_LARGEST_7_BIT_WEIGHT = _LARGEST_PAIR_SUM // 2


@dataclass(frozen=True)
class Violation:
    """A violation is one breach of a rule, at the node or the input that `where` names."""

    where: str
    rule: Rule | TensorRtRule
    details: tuple[object, ...] = ()

    @property
    def text(self) -> str:
        sentence: str = self.rule.value
        return sentence.format(*self.details)


def check_target(model: ir.Model, target: Target) -> list[Violation]:
    """Return every breach of the target's rules in this model."""
    violations = []
    if target.static_shapes:
        for spec in input_specs(model):
            if spec.shape is None or None in spec.shape:
                violations.append(Violation(spec.name, Rule.STATIC_SHAPES, (shape_text(spec.shape),)))
    for node in model.graph.all_nodes():
        violations += _node_violations(node, target)
    products = find_products(model)
    for product in products:
        violations += _kernel_violations(product, target)
    weighted = [product for product in products if product.weight is not None]
    if target.npu_ops and weighted and all(is_outside_qdq(product.node) or product.integer for product in weighted):
        violations.insert(0, Violation(name_of(weighted[0].node), Rule.NOTHING_QUANTIZED))
    if target.built_by_tensorrt:
        violations += [Violation(name_of(node), rule) for node, rule in tensorrt_breaches(model)]
    return violations


def _node_violations(node: ir.Node, target: Target) -> Iterator[Violation]:
    """Yield the breaches of the rules about which operators may appear, and in which form."""
    if node.op_type.startswith(target.forbidden_ops):
        yield Violation(name_of(node), Rule.OPERATOR, (node.op_type,))
    elif target.what_is_refused and (refused := target.what_is_refused(node)):
        yield Violation(name_of(node), Rule.COMPILES, (refused,))
    elif op(node) in ("QuantizeLinear", "DequantizeLinear"):
        yield from _qdq_violations(node, target)
    elif op(node) == microsoft("MatMulNBits") and not target.pads_blocks:
        # Without zero points there is no half byte to leave empty, just as at 8 bits.
        bits = attribute(node, "bits", 4) if optional_input(node, 3) else 8
        if needs_padding(attribute(node, "K"), attribute(node, "block_size"), bits):
            yield Violation(name_of(node), Rule.PADDED_BLOCKS)
    elif op(node) in ("Sum", "Min", "Max") and target.npu_ops and len(node.inputs) != 2:
        yield Violation(name_of(node), Rule.TWO_INPUTS, (node.op_type,))
    elif op(node) in target.npu_ops and is_outside_qdq(node) and node.doc_string != KEPT_FLOAT:
        yield Violation(name_of(node), Rule.OUTSIDE_QDQ, (node.op_type,))


def is_outside_qdq(node: ir.Node) -> bool:
    """Return whether a node reads floats that no DequantizeLinear made, or writes some that no QuantizeLinear takes."""
    if op(node) in ("Cast", "QuantizeLinear", "DequantizeLinear"):
        return False
    slots = float_slots(node)
    if operator_of(node).is_layer:
        # The runtime quantizes a float bias by itself.
        slots = slots[:2]
    if any(op(input_of(node, slot).producer()) != "DequantizeLinear" for slot in slots):
        return True
    for value in filter(is_float, node.outputs):
        if value.is_graph_output() or any(op(reader) != "QuantizeLinear" for reader in value.consumers()):
            return True
    return False


def _qvalue_type(node: ir.Node) -> ir.DataType | None:
    """Return the type that a QuantizeLinear writes or a DequantizeLinear reads, which a target must allow."""
    zero_point = optional_input(node, 2)
    if zero_point is not None:
        return zero_point.dtype
    if op(node) == "QuantizeLinear":
        return ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
    return input_of(node).dtype


def _qdq_violations(node: ir.Node, target: Target) -> Iterator[Violation]:
    """Yield the breaches of the rules about the scale, the zero point and the type of a Q or DQ node."""
    where = name_of(node)
    scale = input_of(node, 1)
    dtype = _qvalue_type(node)
    constant, _ = constant_behind(input_of(node))
    on_weights = constant is not None
    if not is_constant(scale):
        if not target.dynamic_ops:
            yield Violation(where, Rule.CONSTANT_SCALES)
        return
    scales = array_of(scale).astype(np.float32)
    if not (np.isfinite(scales) & (scales > 0)).all():
        yield Violation(where, Rule.POSITIVE_SCALES)
    is_per_channel = scales.size > 1
    if is_per_channel and not on_weights and not target.per_axis_activations:
        yield Violation(where, Rule.ONE_SCALE)
    if is_per_channel and on_weights and target.per_channel_ops is not None and dtype != ir.DataType.INT32:
        readers = [reader for reader in node.outputs[0].consumers() if op(reader) != "DequantizeLinear"]
        is_unsigned = dtype in (ir.DataType.UINT8, ir.DataType.UINT16)
        if is_unsigned or not all(takes_channel_scales(reader, target) for reader in readers):
            yield Violation(where, Rule.PER_CHANNEL, (" or ".join(sorted(target.per_channel_ops)),))
    if dtype is not None and dtype != ir.DataType.INT32 and dtype.bitwidth != 4:
        # A constant may also be an operand in the activations' format.
        allowed = (*target.weight_types, *target.activation_types) if on_weights else target.activation_types
        type_name = "fp8" if dtype == ir.DataType.FLOAT8E4M3FN else dtype.name.lower()
        if type_name not in allowed:
            role = "weights" if on_weights else "activations"
            yield Violation(where, Rule.TYPES, (role, " or ".join(dict.fromkeys(allowed)), type_name))


def _kernel_violations(product: Product, target: Target) -> Iterator[Violation]:
    """Yield the reasons why the target's integer kernel cannot run a layer, or could saturate on its weights."""
    node = product.node
    where = name_of(node)
    producer = input_of(node).producer()
    dequantizer = producer if op(producer) == "DequantizeLinear" else None
    is_inside_qdq = dequantizer is not None and "DequantizeLinear" in product.wrappers
    if product.weight is None or not (product.integer or is_inside_qdq):
        return
    weight_rank = len(dims(product.weight))
    if product.family in (Family.CONVOLUTION, Family.TRANSPOSED_CONVOLUTION) and weight_rank not in target.conv_ranks:
        yield Violation(where, Rule.CONVOLUTION_RANK, (weight_rank - 2,))
    input_rank = rank_of(input_of(node)) or 0
    if product.family is Family.MATRIX and input_rank > (target.largest_matmul_rank or math.inf):
        yield Violation(where, Rule.MATMUL_RANK, (target.largest_matmul_rank,))
    input_type = None if dequantizer is None else _qvalue_type(dequantizer)
    has_wide_input = (input_type or ir.DataType.UINT8).bitwidth > 8
    if target.weight_limit == "full" or product.weight.dtype != ir.DataType.INT8 or has_wide_input:
        return
    qvalues = array_of(product.weight)
    if max(int(qvalues.max()), -int(qvalues.min())) <= _LARGEST_7_BIT_WEIGHT:
        return
    if target.weight_limit == "7-bit":
        yield Violation(where, Rule.SEVEN_BITS)
    elif _pairs_can_saturate(product, qvalues):
        yield Violation(where, Rule.PAIRS)


def _pairs_can_saturate(product: Product, qvalues: Array) -> bool:
    """Return whether two weights that the x86 kernel sums in 16 bits are together large enough to saturate it."""
    node = product.node
    if product.family is Family.TRANSPOSED_CONVOLUTION:
        return False
    # Each row lists one output channel's weights in the order in which the kernel sums them.
    if product.family is Family.CONVOLUTION:
        channels = len(qvalues)
        if op(node) == "ConvInteger":
            rows = qvalues.reshape(channels, -1)
        elif qvalues.shape[1] == 1 and attribute(node, "group", 1) == channels:
            # Depthwise kernels add in 32 bits.
            return False
        else:
            rows = np.moveaxis(qvalues, 1, -1).reshape(channels, -1)
    else:
        is_transposed = bool(attribute(node, "transB")) != ("Transpose" in product.wrappers)
        rows = qvalues if qvalues.ndim == 1 or is_transposed else qvalues.swapaxes(-1, -2)
    pair_sums = np.add(rows[..., :-1:2], rows[..., 1::2], dtype=np.int16)
    return bool(pair_sums.max(initial=0) > _LARGEST_PAIR_SUM or pair_sums.min(initial=0) < -_LARGEST_PAIR_SUM)
