"""Holding any model, whoever made it, to a target's rules."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array, shape_text
from quantkit.graph.nodes import (
    array_of,
    attribute,
    dims,
    input_of,
    input_specs,
    is_constant,
    name_of,
    op,
    optional_input,
    rank_of,
)
from quantkit.graph.weighted import Product, constant_behind, find_products
from quantkit.plan.targets import Target


@dataclass(frozen=True)
class Violation:
    where: str
    rule: str


def check_target(model: ir.Model, target: Target) -> list[Violation]:
    found = []
    for spec in input_specs(model) if target.static_shapes else ():
        if spec.shape is None or None in spec.shape:
            found.append(Violation(spec.name, f"inputs must have static shapes, not {shape_text(spec.shape)}"))
    for node in model.graph.all_nodes():
        if node.op_type.startswith(target.forbidden_ops):
            found.append(Violation(name_of(node), f"{node.op_type} cannot run"))
        elif op(node) in ("QuantizeLinear", "DequantizeLinear"):
            found += [Violation(name_of(node), rule) for rule in _grid_rules(node, target)]
    for product in find_products(model):
        found += [Violation(name_of(product.node), rule) for rule in _kernel_rules(product, target)]
    return found


def _code_type(node: ir.Node) -> str | None:
    zero_point = optional_input(node, 2)
    if zero_point is not None:
        dtype = zero_point.dtype
    elif op(node) == "QuantizeLinear":
        dtype = ir.DataType(attribute(node, "output_dtype") or ir.DataType.UINT8)
    else:
        dtype = input_of(node).dtype
    return None if dtype is None else dtype.name.lower()


def _grid_rules(node: ir.Node, target: Target) -> Iterator[str]:
    scale, zero_point, kind = input_of(node, 1), optional_input(node, 2), _code_type(node)
    on_weights = constant_behind(input_of(node))[0] is not None
    if not is_constant(scale):
        if not target.dynamic_ops:
            yield "scales must be constants"
        return
    scales = array_of(scale).astype(np.float32)
    if not (np.isfinite(scales) & (scales > 0)).all():
        yield "scales must be positive and finite"
    if (
        target.symmetric
        and zero_point is not None
        and (not is_constant(zero_point) or array_of(zero_point).astype(np.float32).any())
    ):
        yield "zero points must be zero"
    if scales.size > 1 and target.explicit_axis and "axis" not in node.attributes:
        yield "a per-channel scale needs an explicit axis"
    if scales.size > 1 and not on_weights and not target.qoperator:
        yield "activations must have one scale"
    if target.symmetric and rank_of(input_of(node)) == 0:
        yield "a scalar cannot be quantized"
    if kind == "int32":
        if not target.integer_bias:
            yield "biases must stay float"
    elif kind is not None and "float" not in kind and not (on_weights and kind.endswith("4")):
        allowed = (*target.weight_types, *target.activation_types) if on_weights else target.activation_types
        if kind not in allowed:
            part = "weights" if on_weights else "activations"
            yield f"{part} must be {' or '.join(dict.fromkeys(allowed))}, not {kind}"


def _kernel_rules(product: Product, target: Target) -> Iterator[str]:
    node, source = product.node, input_of(product.node).producer()
    on_grid = source is not None and op(source) == "DequantizeLinear"
    if product.weight is None or not (product.integer or (on_grid and "DequantizeLinear" in product.wrappers)):
        return
    rank = len(dims(product.weight))
    if product.family in ("Conv", "ConvTranspose") and rank not in target.conv_ranks:
        yield f"there is no integer {rank - 2}-D convolution"
    if (
        product.family == "MatMul"
        and target.largest_matmul_rank
        and (rank_of(input_of(node)) or 0) > target.largest_matmul_rank
    ):
        yield f"there is no integer MatMul above rank {target.largest_matmul_rank}"
    wide = source is not None and on_grid and (_code_type(source) or "").endswith("16")
    if target.weight_limit != "full" and product.weight.dtype == ir.DataType.INT8 and not wide:
        codes = array_of(product.weight)
        if max(int(codes.max()), -int(codes.min())) <= 64:
            return
        if target.weight_limit == "7-bit":
            yield "int8 weights must keep to 7 bits, or they saturate on x86 without VNNI"
        elif _pairs_can_saturate(product, codes):
            yield "neighbouring int8 weights sum past 128, and saturate on x86 without VNNI"


def _pairs_can_saturate(product: Product, codes: Array) -> bool:
    if product.family == "ConvTranspose":
        return False
    if product.family == "Conv":
        if (
            codes.shape[1] == 1
            and attribute(product.node, "group", 1) == len(codes)
            and op(product.node) != "ConvInteger"
        ):
            return False
        rows = (codes if op(product.node) == "ConvInteger" else np.moveaxis(codes, 1, -1)).reshape(len(codes), -1)
    elif codes.ndim == 1 or bool(attribute(product.node, "transB")) != ("Transpose" in product.wrappers):
        rows = codes
    else:
        rows = codes.swapaxes(-1, -2)
    sums = np.add(rows[..., :-1:2], rows[..., 1::2], dtype=np.int16)
    return bool(sums.max(initial=0) > 128 or sums.min(initial=0) < -128)
