"""The operators that only move values, in numpy. They work on arrays of numbers and on arrays of sizes alike."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.nodes import attribute, op, optional_input
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.sizes import Dim

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
MOVES = (*RESHAPES, "Transpose", "Expand", "Tile", "Slice", "Split", "Gather", "Concat")
# Exporters write "to the end" as a huge stop. No axis is this long.
_TO_THE_END = 1 << 30


class AxisSlice(NamedTuple):
    axis: int
    start: Dim
    stop: Dim
    step: int

    def keeps_all_of(self, size: Dim) -> bool:
        reaches_end = self.stop == size or (isinstance(self.stop, int) and self.stop >= _TO_THE_END)
        return self.start == 0 and self.step == 1 and reaches_end


def slices_of(facts: Facts, node: ir.Node) -> list[AxisSlice]:
    """Return what a Slice node takes of each axis that it names."""
    rank = len(facts.shape(node.inputs[0]))
    starts = facts.sizes(node.inputs[1])
    stops = facts.sizes(node.inputs[2])
    axes = facts.integers(node.inputs[3]) if optional_input(node, 3) else range(len(starts))
    steps = facts.integers(node.inputs[4]) if optional_input(node, 4) else [1] * len(starts)
    cuts = zip(axes, starts, stops, steps, strict=True)
    return [AxisSlice(axis % rank, start, stop, step) for axis, start, stop, step in cuts]


def move(facts: Facts, node: ir.Node, arrays: Sequence[Array], shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Compute a node's outputs, whose shapes the caller knows, from the arrays that it moves."""
    array = arrays[0]
    axis = attribute(node, "axis", 0)
    match op(node):
        case "Transpose":
            return [array.transpose(attribute(node, "perm"))]
        case "Expand":
            return [np.broadcast_to(array, shapes[0])]
        case "Tile":
            return [np.tile(array, [new // max(old, 1) for new, old in zip(shapes[0], array.shape, strict=True)])]
        case "Concat":
            return [np.concatenate(arrays, axis)]
        case "Split":
            ends = np.cumsum([shape[axis] for shape in shapes])
            return list(np.split(array, ends[:-1], axis))
        case "Gather":
            return [np.asarray(np.take(array, facts.numbers(node.inputs[1]).astype(int), axis), array.dtype)]
        case "Slice":
            index = [slice(None)] * array.ndim
            for taken in slices_of(facts, node):
                if array.shape[taken.axis] != shapes[0][taken.axis] or taken.step != 1:
                    index[taken.axis] = slice(taken.start, taken.stop, taken.step)
            return [array[tuple(index)]]
    return [array.reshape(shapes[0])]
