"""The contents of small tensors: the arithmetic on sizes from which exporters build shapes, bounds and scales."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.nodes import attribute, op
from quantkit.graph.symbolic.facts import LARGEST_FOLLOWED, Facts
from quantkit.graph.symbolic.moves import MOVES, move
from quantkit.graph.symbolic.sizes import Size, Symbols, Unknown, exact_quotient, is_never_negative, product

_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Where": lambda condition, chosen, otherwise: chosen if condition else otherwise,
}
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "Sqrt": math.sqrt,
    "Pow": lambda base, exponent: type(base)(math.pow(base, exponent)),
    "Reciprocal": lambda number: 1 / number,
    "Floor": lambda number: float(math.floor(number)),
    "Ceil": lambda number: float(math.ceil(number)),
    "Less": operator.lt,
    "Greater": operator.gt,
    "Not": operator.not_,
}


def contents_of(facts: Facts, node: ir.Node) -> list[Array]:
    """Return the contents of a node's outputs, or raise `Unknown`."""
    shapes = [facts.fixed_shape(value) for value in node.outputs]
    if any(math.prod(shape) > LARGEST_FOLLOWED for shape in shapes):
        raise Unknown
    kind = op(node)
    if kind == "Shape":
        sizes = facts.shape(node.inputs[0])[attribute(node, "start", 0) : attribute(node, "end")]
        return [np.array(sizes, object)]
    if kind == "Size":
        return [np.array(product(facts.shape(node.inputs[0])), object)]
    if kind == "ConstantOfShape":
        fill = attribute(node, "value")
        return [np.full(shapes[0], 0.0 if fill is None else fill.numpy().item(), object)]
    if kind == "ReduceProd" and math.prod(shapes[0]) == 1:
        return [np.full(shapes[0], product(facts.sizes(node.inputs[0])), object)]
    if kind == "ReduceMax" and math.prod(shapes[0]) == 1:
        return [np.full(shapes[0], facts.numbers(node.inputs[0]).max().item(), object)]
    if kind == "Range":
        return [np.arange(*(facts.numbers(value).item() for value in node.inputs)).astype(object)]
    if kind == "NonZero":
        return [np.argwhere(facts.numbers(node.inputs[0])).T.astype(object)]
    if kind in MOVES:
        moved = node.inputs if kind == "Concat" else node.inputs[:1]
        return move(facts, node, [facts.contents(value) for value in moved], shapes)
    function = _elementwise(facts.symbols, node)
    operands = [facts.contents(value) for value in node.inputs]
    return [np.asarray(np.frompyfunc(function, len(operands), 1)(*operands), object)]


def _elementwise(symbols: Symbols, node: ir.Node) -> Callable[..., Any]:
    kind = op(node)
    if kind in _ON_SIZES:
        return _ON_SIZES[kind]
    if kind in _ON_NUMBERS:
        return partial(_on_numbers, _ON_NUMBERS[kind])
    if kind in ("Min", "Max") and len(node.inputs) > 1:
        return partial(_extreme, symbols, min if kind == "Min" else max)
    if kind == "Mod" and not attribute(node, "fmod"):
        return partial(symbols.derived, operator.mod)
    if kind == "Div":
        return partial(_divided, symbols)
    if kind == "Cast":
        return partial(_cast, ir.DataType(attribute(node, "to")))
    if kind == "Equal":
        return _equal
    raise Unknown


def _on_numbers(function: Callable[..., Any], *operands: Any) -> Any:
    if any(isinstance(operand, Size) for operand in operands):
        raise Unknown
    return function(*operands)


def _extreme(symbols: Symbols, choose: Callable[..., Any], *operands: Any) -> Any:
    has_sizes = any(isinstance(operand, Size) for operand in operands)
    return symbols.derived(choose, *operands) if has_sizes else choose(operands)


def _divided(symbols: Symbols, dividend: Any, divisor: Any) -> Any:
    if isinstance(dividend, float):
        return dividend / divisor
    quotient = exact_quotient(dividend, divisor)
    return symbols.derived(_truncated_quotient, dividend, divisor) if quotient is None else quotient


def _truncated_quotient(dividend: int, divisor: int) -> int:
    """ONNX's integer Div rounds towards zero, and Python's rounds down."""
    magnitude = abs(dividend) // abs(divisor)
    return magnitude if (dividend < 0) == (divisor < 0) else -magnitude


def _cast(dtype: ir.DataType, entry: Any) -> Any:
    if not isinstance(entry, Size):
        return np.array(entry).astype(dtype.numpy()).item()
    if dtype not in (ir.DataType.INT64, ir.DataType.INT32):
        raise Unknown
    return entry


def _equal(first: Any, second: Any) -> bool:
    if first == second or not (isinstance(first, Size) or isinstance(second, Size)):
        return bool(first == second)
    # PyTorch's `expand` asks whether each size is -1.
    if second == -1 and is_never_negative(first):
        return False
    raise Unknown
