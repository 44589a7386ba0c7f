"""This module matches the rows of outputs that a TopK or an NMS has sorted, since near ties change places."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array, Feed, Outputs
from quantkit.graph.nodes import name_of, op, optional_input, scalar_of

_RANKING_OPERATORS = ("TopK", "NonMaxSuppression")
# These and the reductions may merge the ranked rows or put them elsewhere, as a router of experts does.
_MERGING_OPERATORS = ("MatMul", "Gemm", "Einsum", "Conv", "OneHot", "ArgMax", "ArgMin", "Shape", "Size", "NonZero")


@dataclass(frozen=True)
class Ranking:
    """A ranking names the outputs that one node has put in order."""

    # These still have a row for each item that was ranked.
    outputs: tuple[str, ...]
    # These were computed from the rows in other ways, and are in their order only if they have as many.
    derived: tuple[str, ...]
    # This is the number of rows, where the graph fixes it.
    length: int | None

    def prefixed(self, prefix: str) -> "Ranking":
        outputs = tuple(prefix + name for name in self.outputs)
        derived = tuple(prefix + name for name in self.derived)
        return replace(self, outputs=outputs, derived=derived)


@dataclass(frozen=True)
class MatchedRows:
    """The matched rows are those of one output that both models have, in the same order."""

    expected: Any
    actual: Any
    rows: int
    # This counts float's rows that the quantized model does not have.
    lost: int


def find_rankings(model: ir.Model) -> list[Ranking]:
    """Group the model's outputs by the last ranking node that each depends on."""
    nodes = list(model.graph)
    rankings = []
    taken: set[ir.Value] = set()
    for place in reversed(range(len(nodes))):
        node = nodes[place]
        if op(node) not in _RANKING_OPERATORS:
            continue
        in_order, dependent = _reached_from(node, nodes[place + 1 :])
        own = [value for value in model.graph.outputs if value in dependent and value not in taken]
        outputs = tuple(name_of(value) for value in own if value in in_order)
        derived = tuple(name_of(value) for value in own if value not in in_order)
        length = _constant_length(node)
        if outputs and length != 1:
            rankings.append(Ranking(outputs, derived, length))
            taken.update(own)
    return rankings


def _reached_from(ranking: ir.Node, later: Sequence[ir.Node]) -> tuple[set[ir.Value], set[ir.Value]]:
    """Return the values that keep the node's rows, and all the values that depend on it."""
    in_order = set(ranking.outputs)
    dependent = set(ranking.outputs)
    for node in later:
        if dependent.intersection(node.inputs):
            dependent.update(node.outputs)
        merges = op(node) in _MERGING_OPERATORS or op(node).startswith(("Reduce", "Scatter"))
        if not merges and in_order.intersection(node.inputs):
            in_order.update(node.outputs)
    return in_order, dependent


def _constant_length(node: ir.Node) -> int | None:
    """Return the k of a TopK, if the graph fixes it. Early opsets give it as an attribute."""
    if op(node) != "TopK":
        return None
    k = scalar_of(optional_input(node, 1))
    return node.attributes.get_int("k") if k is None else int(k)


def match_rows(ranking: Ranking, expected: Outputs, actual: Outputs, feed: Feed) -> dict[str, MatchedRows]:
    """Match the rows of a ranking's outputs. An output that turns out to have no such rows is left out."""
    names = [name for name in (*ranking.outputs, *ranking.derived) if name in expected]
    if names and all(isinstance(expected[name], list) for name in names):
        return _match_each_call(ranking, names, expected, actual)
    names = [name for name in names if _are_alike(expected[name], actual[name])]
    shapes = [expected[name].shape for name in names if name in ranking.outputs]
    batch_size = next((len(array) for array in feed.values() if array.ndim), 1)
    layout = _find_layout(shapes, ranking.length, batch_size)
    if layout is None:
        return {}
    # An output has a reading for each of its axes that could be the ranked one.
    readings_by_output = {}
    for name in names:
        if readings := _readings(expected[name], actual[name], layout):
            readings_by_output[name] = readings
    deciding = [readings[0] for name, readings in readings_by_output.items() if name in ranking.outputs]
    items, float_rows, quantized_rows = _pair_rows(deciding)
    total = math.prod(layout)
    matched = {}
    for name, readings in readings_by_output.items():
        pairs = [(before[items, float_rows], after[items, quantized_rows]) for before, after in readings]
        # The ranked axis is taken to be the one along which the paired rows agree best.
        before, after = min(pairs, key=lambda pair: np.square(pair[0].astype(np.float64) - pair[1]).sum())
        matched[name] = MatchedRows(before, after, total, total - len(items))
    return matched


def _match_each_call(
    ranking: Ranking, names: Sequence[str], expected: Outputs, actual: Outputs
) -> dict[str, MatchedRows]:
    """Match the rows call by call, for a replayed recording, whose outputs are lists with an entry for each call."""
    calls = min(min(len(expected[name]), len(actual[name])) for name in names)
    matched = {name: MatchedRows(list(expected[name]), list(actual[name]), 0, 0) for name in names}
    for call in range(calls):
        float_outputs = {name: expected[name][call] for name in names}
        quantized_outputs = {name: actual[name][call] for name in names}
        for name, of_call in match_rows(ranking, float_outputs, quantized_outputs, {}).items():
            so_far = matched[name]
            so_far.expected[call] = of_call.expected
            so_far.actual[call] = of_call.actual
            matched[name] = replace(so_far, rows=so_far.rows + of_call.rows, lost=so_far.lost + of_call.lost)
    return {name: output for name, output in matched.items() if output.rows}


def _are_alike(expected: Any, actual: Any) -> bool:
    """Return whether both are tensors of numbers with the same shape, and not empty."""
    is_numeric = isinstance(expected, np.ndarray) and expected.dtype.kind in "biuf" and expected.size > 0
    return is_numeric and expected.shape == actual.shape


def _find_layout(shapes: Sequence[tuple[int, ...]], length: int | None, batch_size: int) -> tuple[int, ...] | None:
    """Return the sizes of the axes up to the ranked one, which comes last."""
    for shape in sorted(shapes, key=len):
        axes = [axis for axis, size in enumerate(shape) if size > 1 and length in (None, size)]
        if len(axes) > 1 and axes[0] == 0 and shape[0] == batch_size:
            del axes[0]
        if axes:
            return shape[: axes[0] + 1]
    return None


def _readings(expected: Array, actual: Array, layout: tuple[int, ...]) -> list[tuple[Array, Array]]:
    """Return both arrays as [items, rows, values], once for each axis that is as long as the ranked one."""
    items = math.prod(layout[:-1])
    length = layout[-1]
    first_axis = next((axis for axis in range(expected.ndim) if math.prod(expected.shape[:axis]) == items), None)
    if first_axis is None:
        return []
    readings = []
    for axis in range(first_axis, expected.ndim):
        if expected.shape[axis] == length:
            before = np.moveaxis(expected, axis, first_axis).reshape(items, length, -1)
            after = np.moveaxis(actual, axis, first_axis).reshape(items, length, -1)
            readings.append((before, after))
    return readings


def _pair_rows(outputs: Sequence[tuple[Array, Array]]) -> Array:
    """Return the item, float's row and the quantized model's row of each pair, as [3, pairs]."""
    expected = np.concatenate([before for before, _ in outputs], axis=2, dtype=np.float64)
    actual = np.concatenate([after for _, after in outputs], axis=2, dtype=np.float64)
    pairs = []
    for item, (before, after) in enumerate(zip(np.nan_to_num(expected), np.nan_to_num(actual), strict=True)):
        found = _pair_by_identity(before, after)
        if found is None:
            found = _pair_by_distance(before, after)
        pairs += [(item, float_row, quantized_row) for float_row, quantized_row in found]
    return np.array(pairs, int).reshape(-1, 3).T


def _pair_by_identity(expected: Array, actual: Array) -> list[tuple[int, int]] | None:
    """Pair rows by their whole numbers, such as an index or a pixel. Return None unless those tell all rows apart."""
    is_whole = (expected == np.rint(expected)).all(0)
    keys = list(map(tuple, expected[:, is_whole].tolist()))
    if max(Counter(keys).values()) > 1:
        return None
    places = {tuple(key): row for row, key in enumerate(np.rint(actual[:, is_whole]).tolist())}
    return [(row, places[key]) for row, key in enumerate(keys) if key in places]


def _pair_by_distance(expected: Array, actual: Array) -> list[tuple[int, int]]:
    """Pair the rows that are each other's nearest neighbours, with every column counting alike."""
    centre = expected.mean(0)
    deviation = expected.std(0)
    deviation[deviation == 0] = 1
    before = (expected - centre) / deviation
    after = (actual - centre) / deviation
    distances = np.square(before).sum(1)[:, None] + np.square(after).sum(1) - 2 * before @ after.T
    nearest = distances.argmin(1)
    # Rows that pad a list are all the same, so a tie counts as nearest too.
    is_mutual = np.isclose(distances.min(1), distances.min(0)[nearest])
    return [(int(row), int(nearest[row])) for row in np.flatnonzero(is_mutual)]
