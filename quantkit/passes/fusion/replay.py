"""Runs the linear nodes around an attention layer in numpy, to show where they put each value.

That recognises any mix of reshapes, slices and repeats that an exporter may have written. A replay at one size holds
for every size, because it takes only nodes that treat the batch and the tokens as wholes.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.nodes import attribute, input_of, op
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.moves import MOVES, move, slices_of
from quantkit.graph.symbolic.sizes import Dim, Shape, Unknown, fixed_ratio, product
from quantkit.passes.fusion.matching import NoMatch

_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Neg": np.negative,
}


def moves_whole_tokens(facts: Facts, node: ir.Node, batch: Dim, tokens: Dim) -> bool:
    """Return whether a node only moves values, in the same way whatever the batch and the number of tokens."""
    if op(node) not in MOVES:
        return False
    try:
        moved = node.inputs if op(node) == "Concat" else node.inputs[:1]
        shapes = [facts.shape(value) for value in (*moved, *node.outputs)]
        if not all(_holds_every_token(shape, batch, tokens) for shape in shapes):
            return False
        return _cuts_only_fixed_axes(facts, node)
    except Unknown:
        return False


def _holds_every_token(shape: Shape, batch: Dim, tokens: Dim) -> bool:
    has_known_sizes = all(_as_multiple(size, batch, tokens) for size in shape)
    return len(shape) >= 3 and has_known_sizes and fixed_ratio(product(shape), batch * tokens) is not None


def _cuts_only_fixed_axes(facts: Facts, node: ir.Node) -> bool:
    shape = facts.shape(node.inputs[0])
    if op(node) == "Slice":
        cuts = [taken for taken in slices_of(facts, node) if not taken.keeps_all_of(shape[taken.axis])]
        return all(isinstance(size, int) for cut in cuts for size in (shape[cut.axis], cut.start, cut.stop))
    if op(node) == "Gather":
        facts.numbers(node.inputs[1])  # raises unless the indices fold
    if op(node) in ("Gather", "Split", "Concat"):
        return isinstance(shape[attribute(node, "axis", 0)], int)
    return True


def _as_multiple(size: Dim, batch: Dim, tokens: Dim) -> tuple[int, bool, bool] | None:
    """Write a size as a fixed factor, perhaps times the batch, perhaps times the tokens."""
    if isinstance(size, int):
        return size, False, False
    for has_batch, has_tokens in itertools.product((False, True), repeat=2):
        unit = (batch if has_batch else 1) * (tokens if has_tokens else 1)
        if factor := fixed_ratio(size, unit):
            return factor, has_batch, has_tokens
    return None


class Replay:
    """These nodes as a function. Small primes stand in for the batch and the tokens where those are free."""

    def __init__(self, facts: Facts, nodes: Sequence[ir.Node], start: ir.Value, batch: Dim, tokens: Dim) -> None:
        self._facts = facts
        self._nodes = nodes
        self._free_sizes = batch, tokens
        shapes = [facts.shape(start), *(facts.shape(value) for node in nodes for value in node.outputs)]
        factors = [self._multiple(size)[0] for shape in shapes for size in shape]
        # A stand-in that divided a fixed size could make a wrong reshape look right.
        synthetic_samples = (prime for prime in _odd_primes() if all(factor % prime for factor in factors if factor))
        self.batch = batch if isinstance(batch, int) else next(synthetic_samples)
        self.tokens = tokens if isinstance(tokens, int) else next(synthetic_samples)

    def _multiple(self, size: Dim) -> tuple[int, bool, bool]:
        multiple = _as_multiple(size, *self._free_sizes)
        if multiple is None:
            raise NoMatch("the graph does not fix the number of heads and their width")
        return multiple

    def concrete(self, shape: Shape) -> tuple[int, ...]:
        multiples = map(self._multiple, shape)
        return tuple(
            factor * self.batch**has_batch * self.tokens**has_tokens for factor, has_batch, has_tokens in multiples
        )

    def shape_of(self, value: ir.Value) -> tuple[int, ...]:
        return self.concrete(self._facts.shape(value))

    def run(self, given: Mapping[ir.Value, Array], result: ir.Value) -> Array:
        arrays = dict(given)
        try:
            for node in self._nodes:
                arrays.update(zip(node.outputs, self._outputs_of(node, arrays), strict=True))
        except (ValueError, IndexError) as error:
            raise NoMatch("the shapes around it do not fit together") from error
        return arrays[result]

    def _outputs_of(self, node: ir.Node, arrays: Mapping[ir.Value, Array]) -> list[Array]:
        shapes = [self.shape_of(value) for value in node.outputs]
        inputs = [input_of(node, slot) for slot, value in enumerate(node.inputs) if value is not None]
        if op(node) in MOVES:
            return move(self._facts, node, [arrays[value] for value in inputs if value in arrays], shapes)
        operands = [arrays[value] if value in arrays else self._facts.scalar(value) for value in inputs]
        return [np.broadcast_to(_ARITHMETIC[op(node)](*operands), shapes[0])]


def _odd_primes() -> Iterator[int]:
    return (number for number in itertools.count(3) if all(number % divisor for divisor in range(2, number)))
