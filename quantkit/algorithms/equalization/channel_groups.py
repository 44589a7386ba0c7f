"""Following channels through a graph, to find the sets that have to be scaled together."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.channels import can_rescale
from quantkit.backend.plan.plan import Plan
from quantkit.calibration.layer_inputs import input_stats
from quantkit.calibration.statistics import Statistics
from quantkit.core.types import Array
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import (
    attribute,
    clip_bounds,
    input_of,
    name_of,
    only_moves_values,
    op,
    operator_of,
    rank_of,
    size_along,
)
from quantkit.graph.operators import Gain
from quantkit.graph.roles import is_multiplier, is_spatial_mean


@dataclass
class Group:
    """Tensors whose channels share gains. Each tensor maps its channels to indices of the group's gains."""

    size: int = 0
    tensors: dict[ir.Value, Array] = field(default_factory=dict)
    axes: dict[ir.Value, int] = field(default_factory=dict)
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    # Nodes that need a tensor's true values, and cannot undo a gain themselves.
    exits: dict[ir.Value, list[ir.Node]] = field(default_factory=dict)
    fixed: list[Array] = field(default_factory=list)


def find_groups(model: ir.Model, plan: Plan, statistics: Statistics) -> list[Group]:
    tracer = _Tracer(plan, statistics)
    for node in model.graph.all_nodes():
        tracer.visit(node)
    return tracer.groups()


class _Tracer:
    def __init__(self, plan: Plan, statistics: Statistics) -> None:
        self._plan, self._statistics = plan, statistics
        self._all = Group()
        self._same_gain: list[tuple[Array, Array]] = []
        self._bias_adds: set[ir.Node] = set()

    def visit(self, node: ir.Node) -> None:
        found = self._all
        traced = [value for value in dict.fromkeys(node.inputs) if value in found.tensors]
        layer = self._plan.layers.get(node)
        if layer is not None and can_rescale(layer, self._plan):
            if traced and self._has_axis(layer.source, layer.channel_axis) and input_stats(layer, self._statistics):
                found.readers.append(layer)
                traced = []
            found.writers.append(layer)
            self._bias_adds.add(layer.result.producer() or node)
            gains = self._fresh(layer.weight.rows)
            for value in (node.outputs[0], layer.result):
                found.tensors[value], found.axes[value] = gains, layer.channel_axis
        elif (
            not traced or node in self._bias_adds or operator_of(node).reads_shape_only or self._passes(node, traced[0])
        ):
            return
        for value in traced:
            assert value is not None
            found.exits.setdefault(value, []).append(node)

    def _fresh(self, count: int) -> Array:
        self._all.size += count
        return np.arange(self._all.size - count, self._all.size)

    def _rank(self, value: ir.Value) -> int | None:
        stats = self._statistics.get(name_of(value))
        return len(stats.shape) if stats and stats.shape else rank_of(value)

    def _size(self, value: ir.Value, axis: int) -> int | None:
        stats = self._statistics.get(name_of(value))
        return size_along(value, axis) or (
            stats.shape[axis] if stats and stats.has_channels(axis, len(stats.low)) and len(stats.shape) > 1 else None
        )

    def _has_axis(self, value: ir.Value, axis: int) -> bool:
        own, rank = self._all.axes[value], self._rank(value)
        return own == axis or (rank is not None and (own - axis) % rank == 0)

    def _passes(self, node: ir.Node, first: ir.Value | None) -> bool:
        """Trace the node's outputs, if a positive gain on its inputs comes out as the same gain."""
        assert first is not None
        tensors, axes = self._all.tensors, self._all.axes
        kind, gains, axis, output = op(node), tensors[first], axes[first], node.outputs[0]
        inputs = [value for value in node.inputs if value is not None]
        if kind in ("Concat", "Split"):
            return self._has_axis(first, attribute(node, "axis", 0)) and self._regroups(node, axis)
        if kind == "Add":
            alike = all(
                value in tensors and len(tensors[value]) == len(gains) and axes[value] == axis for value in inputs
            )
            if passes := alike and (axis == -1 or self._rank(inputs[0]) == self._rank(inputs[1])):
                self._same_gain.append((tensors[inputs[0]], tensors[inputs[1]]))
        elif kind == "Mul":
            multiplied = [value for value in inputs if not is_multiplier(value)]
            if (
                passes := len(multiplied) == 1
                and multiplied[0] in tensors
                and self._size(output, axes[multiplied[0]]) == len(tensors[multiplied[0]])
            ):
                self._all.fixed += [tensors[value] for value in inputs if is_multiplier(value) and value in tensors]
                gains, axis = tensors[multiplied[0]], axes[multiplied[0]]
        elif first is not inputs[0]:
            passes = False
        elif kind in ("Flatten", "Reshape", "Squeeze", "ReduceMean"):
            pooled = (
                is_spatial_mean(node)
                if kind == "ReduceMean"
                else op(first.producer()) in ("GlobalAveragePool", "GlobalMaxPool")
                or (size_along(first, 2), size_along(first, 3), rank_of(first)) == (1, 1, 4)
            )
            passes = axis == 1 and pooled and self._rank(output) == 2 and self._size(output, 1) == len(gains)
        elif operator_of(node).gain is Gain.ON_FEATURE_MAPS and (kind != "Pad" or only_moves_values(node)):
            passes = axis == 1 and len(node.outputs) == 1 and self._size(output, 1) == len(gains)
        else:
            passes = operator_of(node).gain is Gain.ALWAYS or (kind == "Clip" and (clip_bounds(node) or (1,))[0] == 0)
        if passes:
            tensors[output], axes[output] = gains, axis
        return passes

    def _regroups(self, node: ir.Node, axis: int) -> bool:
        tensors = self._all.tensors
        parts = [value for value in (node.inputs if op(node) == "Concat" else node.outputs) if value is not None]
        sizes = [len(tensors[value]) if value in tensors else self._size(value, axis) or 0 for value in parts]
        if not all(sizes) or any(self._all.axes.get(value, axis) != axis for value in parts):
            return False
        if op(node) == "Split":
            results = np.split(tensors[input_of(node)], np.cumsum(sizes)[:-1])
        else:
            pieces = [
                tensors[value] if value in tensors else self._fresh(size)
                for value, size in zip(parts, sizes, strict=True)
            ]
            self._all.fixed += [piece for value, piece in zip(parts, pieces, strict=True) if value not in tensors]
            results = [np.concatenate(pieces)]
        for value, gains in zip(node.outputs, results, strict=True):
            tensors[value], self._all.axes[value] = gains, axis
        return True

    def groups(self) -> list[Group]:
        found = self._all
        gain_of = _components(found.size, self._same_gain)
        together = [(gains[:1].repeat(len(gains)), gains) for gains in found.tensors.values()]
        group_of = _components(found.size, self._same_gain + together)
        local = np.zeros(found.size, np.intp)
        groups: dict[int, Group] = defaultdict(Group)
        for gain in np.unique(gain_of).tolist():
            group = groups[group_of[gain]]
            local[gain], group.size = group.size, group.size + 1
        local = local[gain_of]

        def home(value: ir.Value) -> Group:
            return groups[group_of[found.tensors[value][0]]]

        for value, gains in found.tensors.items():
            home(value).tensors[value], home(value).axes[value] = local[gains], found.axes[value]
            if value.is_graph_output():
                home(value).fixed.append(local[gains])
        for gains in found.fixed:
            groups[group_of[gains[0]]].fixed.append(local[gains])
        for layer in found.writers:
            home(layer.result).writers.append(layer)
        for layer in found.readers:
            home(layer.source).readers.append(layer)
        for value, nodes in found.exits.items():
            home(value).exits[value] = nodes
        return list(groups.values())


def _components(size: int, links: list[tuple[Array, Array]]) -> Array:
    """For each index, the smallest one that it is linked to."""
    labels = np.arange(size)
    if not links:
        return labels
    left, right = (np.concatenate(side) for side in zip(*links, strict=True))
    while (labels[left] != labels[right]).any():
        a, b = labels[left], labels[right]
        np.minimum.at(labels, np.maximum(a, b), np.minimum(a, b))
        while (labels != labels[labels]).any():
            labels = labels[labels]
    return labels
