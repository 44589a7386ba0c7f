"""Finds matrix and convolution nodes in any form: float, Q/DQ, QOperator, dynamic, or fused by the runtime."""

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
    # This is the constant behind its weights, or None where both operands are computed.
    weight: ir.Value | None
    # These operators lie between that constant and the node.
    wrappers: tuple[str, ...]

    @property
    def is_quantized(self) -> bool:
        has_narrow_weight = (
            self.weight is not None and self.weight.dtype is not None and self.weight.dtype.bitwidth <= 8
        )
        return self.integer or has_narrow_weight or "DequantizeLinear" in self.wrappers


def find_products(model: ir.Model) -> list[Product]:
    """Return every node that multiplies and accumulates, quantized or not, in running order."""
    products = []
    for node in model.graph.all_nodes():
        operator = operator_of(node)
        family = operator.family
        if family is None or family is Family.TABLE:
            continue
        slot = operator.weights[0]
        weight, wrappers = constant_behind(input_of(node, slot))
        if weight is None and family is Family.MATRIX:
            # The weights may be the left operand.
            weight, wrappers = constant_behind(input_of(node))
        products.append(Product(node, family, slot, operator.computes_on_integers, weight, wrappers))
    return products


def has_weights(model: ir.Model) -> bool:
    """Return whether any node multiplies by a constant matrix or filter, or any constant is as large as one."""
    is_large = (math.prod(dims(value)) >= _SMALLEST_WEIGHTS for value in model.graph.initializers.values())
    return any(is_large) or any(product.weight is not None for product in find_products(model))


def float_weights(model: ir.Model) -> dict[ir.Value, int]:
    """Return the element count of each float matrix or filter. The scales of quantized ones are left out."""
    counts = {}
    for value in model.graph.initializers.values():
        if value.dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
            continue
        long_axes = [size for size in dims(value) if size > 1]
        if len(long_axes) > 1 and not all(map(_applies_scales, value.consumers())):
            counts[value] = math.prod(dims(value))
    return counts


def _applies_scales(node: ir.Node) -> bool:
    """Return whether the float constants that this node reads are quantization scales."""
    if operator_of(node).computes_on_integers or op(node) in ("DequantizeLinear", microsoft("GatherBlockQuantized")):
        return True
    # Dequantization may be written out as a Cast, perhaps a Sub of the zero point, and a Mul.
    return op(node) == "Mul" and op(input_of(node).producer()) in ("Cast", "Sub")


def users_products(model: ir.Model) -> list[Product]:
    """Return the products of the user's own model, without those that quantkit added."""
    return [product for product in find_products(model) if product.node.doc_string != HELPER]


def constant_behind(value: ir.Value) -> tuple[ir.Value | None, tuple[str, ...]]:
    """Trace a value back through casts, reshapes and dequantization to the constant that it comes from.

    Return that constant and the operators on the way, or None and no operators if the value is computed.
    """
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
    """Return the multiply-accumulates of one run, given the shapes of the node's input, weights and output."""
    node = product.node
    match product.family:
        case Family.CONVOLUTION:
            weights_per_output = math.prod(weight[1:])
            if weights_per_output <= 1 and source[1] != 1:
                # With one weight a channel it only scales, as a Mul does, and sums nothing.
                return 0
            return math.prod(output) * weights_per_output
        case Family.TRANSPOSED_CONVOLUTION:
            return math.prod(source) * math.prod(weight[1:])
        case Family.MATRIX:
            summed_axis = -2 if attribute(node, "transA") else -1
            return math.prod(output) * source[summed_axis]
        case Family.RECURRENT:
            rows = math.prod(weight) // source[-1]
            hidden = attribute(node, "hidden_size", output[-1])
            return int(math.prod(source[:-1]) * rows * (source[-1] + hidden))
    return math.prod(source[:-1]) * math.prod(weight)


def parameter_count(product: Product) -> int:
    """Return how many weights the product has, including the recurrence weights of a recurrent node."""
    if product.weight is None:
        return 0
    if product.family is Family.CONVOLUTION and math.prod(dims(product.weight)) == attribute(product.node, "group", 1):
        # It only has a scale for each channel, as a BatchNorm does.
        return 0
    if op(product.node) == microsoft("MatMulNBits"):
        return int(attribute(product.node, "K") * attribute(product.node, "N"))
    count = math.prod(dims(product.weight))
    recurrence_input = optional_input(product.node, 2)
    if product.family is Family.RECURRENT and recurrence_input is not None:
        recurrence, _ = constant_behind(recurrence_input)
        if recurrence is not None:
            count += math.prod(dims(recurrence))
    return count
