"""Reads the batch and the lengths of attention layers from their own operands, when the model runs."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, hand_on
from quantkit.graph.nodes import attribute, op
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.sizes import Dim, fixed_ratio


@dataclass(frozen=True)
class RunTimeSize:
    symbolic: Dim
    # A vector of one number.
    value: ir.Value


class SizeReader:
    """Reads each size once in a graph, so that layers whose sizes the graph shows to be equal share their masks.

    The nodes that it adds are sorted into place later, and pruned if nothing reads them.
    """

    def __init__(self, editor: Editor, facts: Facts) -> None:
        self._editor = editor
        self._facts = facts
        # The branches of an If cannot read each other's nodes.
        self._known: dict[tuple[object, Dim], ir.Value] = {}

    def read(self, anchor: ir.Node, tensor: ir.Value, axis: int) -> RunTimeSize:
        size = self._facts.shape(tensor)[axis]
        key = anchor.graph, size
        if key not in self._known and isinstance(size, int):
            self._known[key] = self._constant(size)
        elif key not in self._known:
            self._known[key] = self._editor.before(anchor, "Shape", [tensor], "size", start=axis, end=axis + 1)
        return RunTimeSize(size, self._known[key])

    def sum(self, anchor: ir.Node, first: RunTimeSize, second: RunTimeSize) -> RunTimeSize:
        total = self._editor.before(anchor, "Add", [first.value, second.value], "size")
        return RunTimeSize(first.symbolic + second.symbolic, total)

    def answer_shapes_of(self, tensors: Iterable[ir.Value], known: Iterable[RunTimeSize]) -> None:
        """Compute each Shape of these tensors from the known sizes, so that the tensors can go."""
        known = list(known)
        for tensor in tensors:
            for node in [node for node in tensor.consumers() if op(node) == "Shape" and node.outputs[0].uses()]:
                asked = self._facts.shape(tensor)[attribute(node, "start", 0) : attribute(node, "end")]
                sizes = [self._in_terms_of(node, size, known) for size in asked]
                if sizes and all(size is not None for size in sizes):
                    hand_on(node.outputs[0], self._editor.before(node, "Concat", sizes, "sizes", axis=0))

    def _in_terms_of(self, anchor: ir.Node, size: Dim, known: list[RunTimeSize]) -> ir.Value | None:
        if isinstance(size, int):
            return self._constant(size)
        for each in known:
            factor = fixed_ratio(size, each.symbolic)
            if factor == 1:
                return each.value
            if factor is not None:
                return self._editor.before(anchor, "Mul", [each.value, self._constant(factor)], "size")
        return None

    def _constant(self, size: int) -> ir.Value:
        return self._editor.constant(np.array([size]), "size")
