"""Matrix and convolution nodes in any form: float, Q/DQ, QOperator, dynamic, or as the runtime fused them."""

import math
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.graph.nodes import attribute, dims, input_of, is_constant, op, optional_input

# Operator: (its family, the input that holds its weights, whether it computes on integers).
_KINDS = {
    "Conv": ("Conv", 1, False), "FusedConv": ("Conv", 1, False),
    "ConvInteger": ("Conv", 1, True), "QLinearConv": ("Conv", 3, True),
    "ConvTranspose": ("ConvTranspose", 1, False), "QLinearConvTranspose": ("ConvTranspose", 3, True),
    "MatMul": ("MatMul", 1, False), "FusedMatMul": ("MatMul", 1, False),
    "Gemm": ("MatMul", 1, False), "FusedGemm": ("MatMul", 1, False),
    "MatMulInteger": ("MatMul", 1, True), "MatMulIntegerToFloat": ("MatMul", 1, True),
    "DynamicQuantizeMatMul": ("MatMul", 1, True), "MatMulNBits": ("MatMul", 1, True),
    "QLinearMatMul": ("MatMul", 3, True), "QGemm": ("MatMul", 3, True),
    "LSTM": ("recurrent", 1, False), "GRU": ("recurrent", 1, False), "RNN": ("recurrent", 1, False),
    "DynamicQuantizeLSTM": ("recurrent", 1, True),
    "Attention": ("Attention", 1, False), "QAttention": ("Attention", 1, True),
}  # fmt: skip
_WRAPPERS = ("DequantizeLinear", "QuantizeLinear", "Cast", "Identity", "Transpose", "Reshape", "Mul", "Sub")


@dataclass(frozen=True)
class Product:
    """A node that multiplies and accumulates."""

    node: ir.Node
    family: str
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
        if op(node) in _KINDS and (op(node) != "Attention" or node.domain):
            family, slot, integer = _KINDS[op(node)]
            weight, wrappers = constant_behind(input_of(node, slot))
            if weight is None and family == "MatMul":
                weight, wrappers = constant_behind(input_of(node))
            products.append(Product(node, family, slot, integer, weight, wrappers))
    return products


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
        case "Conv":
            # With one weight a channel it only scales, as a Mul does, and sums nothing.
            return math.prod(output) * math.prod(weight[1:]) if math.prod(weight[1:]) > 1 or source[1] == 1 else 0
        case "ConvTranspose":
            return math.prod(source) * math.prod(weight[1:])
        case "MatMul":
            return math.prod(output) * source[-2 if attribute(node, "transA") else -1]
        case "recurrent":
            rows = math.prod(weight) // source[-1]
            hidden = attribute(node, "hidden_size", output[-1])
            return int(math.prod(source[:-1]) * rows * (source[-1] + hidden))
    return math.prod(source[:-1]) * math.prod(weight)


def parameter_count(product: Product) -> int:
    if product.weight is None:
        return 0
    if product.family == "Conv" and math.prod(dims(product.weight)) == attribute(product.node, "group", 1):
        return 0  # a scale for each channel, as a BatchNorm has
    if op(product.node) == "MatMulNBits":
        return int(attribute(product.node, "K") * attribute(product.node, "N"))
    second = optional_input(product.node, 2) if product.family == "recurrent" else None
    recurrence = constant_behind(second)[0] if second else None
    return sum(math.prod(dims(value)) for value in (product.weight, recurrence) if value is not None)
