"""Matrix and convolution nodes in any form: float, Q/DQ, QOperator, dynamic, or as the runtime fused them."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.graph.nodes import HELPER, attribute, dims, input_of, is_constant, op, operator_of, optional_input
from quantkit.graph.operators import Family, microsoft

# A smaller constant is a bias or a setting.
_SMALLEST_WEIGHTS = 1024
_WRAPPERS = ("DequantizeLinear", "QuantizeLinear", "Cast", "Identity", "Transpose", "Reshape", "Mul", "Sub")


@dataclass(frozen=True)
class Product:
    """A node that multiplies and accumulates."""

    node: ir.Node
    family: Family
    slot: int
    integer: bool
    # The constant behind its weights, or None where both operands are computed.
    weight: ir.Value | None
    # The operators between that constant and the node.
    wrappers: tuple[str, ...]

    @property
    def is_quantized(self) -> bool:
        narrow = self.weight is not None and self.weight.dtype is not None and self.weight.dtype.bitwidth <= 8
        return self.integer or narrow or "DequantizeLinear" in self.wrappers


def find_products(model: ir.Model) -> list[Product]:
    products = []
    for node in model.graph.all_nodes():
        row = operator_of(node)
        if row.family not in (None, Family.TABLE):
            assert row.family is not None
            family, slot, integer = row.family, row.weights[0], row.computes_on_integers
            weight, wrappers = constant_behind(input_of(node, slot))
            if weight is None and family is Family.MATRIX:
                weight, wrappers = constant_behind(input_of(node))
            products.append(Product(node, family, slot, integer, weight, wrappers))
    return products


def has_weights(model: ir.Model) -> bool:
    """Whether any node multiplies by a constant matrix or filter, or the model holds a constant as large as one."""
    is_large = (math.prod(dims(value)) >= _SMALLEST_WEIGHTS for value in model.graph.initializers.values())
    return any(is_large) or any(product.weight is not None for product in find_products(model))


def float_weights(model: ir.Model) -> dict[ir.Value, int]:
    """How many numbers each float matrix or filter has, without the scales of quantized ones."""

    def is_scale(value: ir.Value) -> bool:
        return all(
            operator_of(node).computes_on_integers
            or op(node) == "DequantizeLinear"
            or (op(node) == "Mul" and op(input_of(node).producer()) in ("Cast", "Sub"))
            for node in value.consumers()
        )

    return {
        value: math.prod(dims(value))
        for value in model.graph.initializers.values()
        if value.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
        and sum(size > 1 for size in dims(value)) > 1
        and not is_scale(value)
    }


def users_products(model: ir.Model) -> list[Product]:
    """Without those that quantkit added."""
    return [product for product in find_products(model) if product.node.doc_string != HELPER]


def constant_behind(value: ir.Value) -> tuple[ir.Value | None, tuple[str, ...]]:
    wrappers: list[str] = []
    while not is_constant(value):
        producer = value.producer()
        if producer is None or op(producer) not in _WRAPPERS:
            return None, ()
        if op(producer) in ("Mul", "Sub") and not is_constant(producer.inputs[1]):
            return None, ()
        wrappers.append(op(producer))
        value = input_of(producer)
    return value, tuple(wrappers)


def macs(product: Product, source: tuple[int, ...], weight: tuple[int, ...], output: tuple[int, ...]) -> int:
    """Multiply-accumulates of one run, from the shapes that the node saw."""
    node = product.node
    match product.family:
        case Family.CONVOLUTION:
            # With one weight a channel it only scales, as a Mul does, and sums nothing.
            return math.prod(output) * math.prod(weight[1:]) if math.prod(weight[1:]) > 1 or source[1] == 1 else 0
        case Family.TRANSPOSED_CONVOLUTION:
            return math.prod(source) * math.prod(weight[1:])
        case Family.MATRIX:
            return math.prod(output) * source[-2 if attribute(node, "transA") else -1]
        case Family.RECURRENT:
            rows = math.prod(weight) // source[-1]
            hidden = attribute(node, "hidden_size", output[-1])
            return int(math.prod(source[:-1]) * rows * (source[-1] + hidden))
    return math.prod(source[:-1]) * math.prod(weight)


def parameter_count(product: Product) -> int:
    if product.weight is None:
        return 0
    if product.family is Family.CONVOLUTION and math.prod(dims(product.weight)) == attribute(product.node, "group", 1):
        return 0  # a scale for each channel, as a BatchNorm has
    if op(product.node) == microsoft("MatMulNBits"):
        return int(attribute(product.node, "K") * attribute(product.node, "N"))
    second = optional_input(product.node, 2) if product.family is Family.RECURRENT else None
    recurrence = constant_behind(second)[0] if second else None
    return sum(math.prod(dims(value)) for value in (product.weight, recurrence) if value is not None)
