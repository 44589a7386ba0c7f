"""The batch and the lengths that attention works on, taken from the model's inputs so that all layers share them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, hand_on
from quantkit.graph.fusion.probe import Probe, Signature
from quantkit.graph.nodes import attribute, op


@dataclass(frozen=True)
class Size:
    # A vector of one number.
    value: ir.Value
    signature: Signature


class Sizes:
    """The nodes that it adds are sorted into place later, and pruned if nothing reads them."""

    def __init__(self, editor: Editor, probe: Probe, anchor: ir.Node, runs: Sequence[int]) -> None:
        self._editor = editor
        self._probe = probe
        self._anchor = anchor
        self._runs = runs

    def of(self, value: ir.Value, axis: int) -> Size:
        signature = self._probe.signature(value, axis, self._runs)
        source, place = next(self._alike(value, axis, signature), (value, axis))
        return Size(self._editor.before(self._anchor, "Shape", [source], "size", start=place, end=place + 1), signature)

    def _alike(self, value: ir.Value, axis: int, signature: Signature) -> Iterator[tuple[ir.Value, int]]:
        """The inputs' dimensions that are this one. Two caches are known to be as long only by its name."""
        own = value.shape[axis] if value.is_graph_input() and value.shape is not None else None
        for given in self._editor.model.graph.inputs:
            for place, size in enumerate(given.shape or ()):
                if isinstance(size, int) or self._probe.signature(given, place, self._runs) != signature:
                    continue
                if (size.value is not None and size == own) if own is not None else len(set(signature)) > 1:
                    yield given, place

    def sum(self, first: Size, second: Size) -> Size:
        total = self._editor.before(self._anchor, "Add", [first.value, second.value], "size")
        return Size(total, tuple(a + b for a, b in zip(first.signature, second.signature, strict=True)))

    def relieve(self, values: Iterable[ir.Value], known: Sequence[Size]) -> None:
        """Answer each Shape of these tensors from the known sizes, so that the tensors can go."""
        if not self._probe.is_exhaustive:
            return
        by_signature = {size.signature: size.value for size in reversed(known)}
        for value in values:
            for node in [node for node in value.consumers() if op(node) == "Shape"]:
                axes = range(len(self._probe.shape(value, self._runs[0])))
                asked = axes[attribute(node, "start", 0) : attribute(node, "end")]
                signatures = [self._probe.signature(value, axis, self._runs) for axis in asked]
                sizes = [
                    self._editor.constant(np.array(each[:1]), "size") if len(set(each)) == 1 else by_signature.get(each)
                    for each in signatures
                ]
                if all(size is not None for size in sizes):
                    hand_on(node.outputs[0], self._editor.before(node, "Concat", sizes, "sizes", axis=0))
