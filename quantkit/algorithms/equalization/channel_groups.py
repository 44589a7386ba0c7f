"""The tracer follows channels through a graph, to find the sets that have to be scaled together."""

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
    """A group holds the tensors whose channels share equalization scales, and the nodes around them."""

    # The number of scales.
    size: int = 0
    # For each tensor, the index of each channel's scale, and the axis that its channels lie on.
    tensors: dict[ir.Value, Array] = field(default_factory=dict)
    axes: dict[ir.Value, int] = field(default_factory=dict)
    # The writers' weights apply the scales, and the readers' weights undo them.
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)
    # These nodes need a tensor's true values, and cannot undo a scale themselves.
    exits: dict[ir.Value, list[ir.Node]] = field(default_factory=dict)
    # The scales with these indices must stay 1.
    fixed: list[Array] = field(default_factory=list)


def find_groups(model: ir.Model, plan: Plan, statistics: Statistics) -> list[Group]:
    """Return the model's groups, which can be equalized independently of each other."""
    tracer = _Tracer(plan, statistics)
    for node in model.graph.all_nodes():
        tracer.visit(node)
    return tracer.groups()


class _Tracer:
    """The tracer gives each output channel of a layer a scale, and follows it through the nodes that pass it on."""

    def __init__(self, plan: Plan, statistics: Statistics) -> None:
        self._plan = plan
        self._statistics = statistics
        # Everything is collected in one group, which `groups` splits at the end.
        self._all = Group()
        # Each pair lists scales that must be equal, element by element, because their channels are added.
        self._equal_scales: list[tuple[Array, Array]] = []
        self._bias_adds: set[ir.Node] = set()

    def visit(self, node: ir.Node) -> None:
        """Record what the node does with the scales of its inputs. Nodes must be visited in running order."""
        tensors = self._all.tensors
        scaled_inputs = [value for value in dict.fromkeys(node.inputs) if value is not None and value in tensors]
        layer = self._plan.layers.get(node)
        if layer is not None and can_rescale(layer, self._plan):
            if scaled_inputs and self._can_undo_scales(layer):
                self._all.readers.append(layer)
            else:
                self._add_exits(node, scaled_inputs)
            self._add_writer(layer)
            return
        if not scaled_inputs or node in self._bias_adds or operator_of(node).reads_shape_only:
            return
        if not self._trace_through(node, scaled_inputs[0]):
            self._add_exits(node, scaled_inputs)

    def _can_undo_scales(self, layer: Layer) -> bool:
        return self._is_channel_axis(layer.source, layer.channel_axis) and bool(input_stats(layer, self._statistics))

    def _add_exits(self, node: ir.Node, values: list[ir.Value]) -> None:
        for value in values:
            self._all.exits.setdefault(value, []).append(node)

    def _add_writer(self, layer: Layer) -> None:
        """Give the layer's output channels new scales, both before and after its bias is added."""
        self._all.writers.append(layer)
        self._bias_adds.add(layer.result.producer() or layer.node)
        indices = self._new_scales(layer.weight.rows)
        self._record(layer.node.outputs[0], indices, layer.channel_axis)
        self._record(layer.result, indices, layer.channel_axis)

    def _record(self, value: ir.Value, indices: Array, axis: int) -> None:
        self._all.tensors[value] = indices
        self._all.axes[value] = axis

    def _new_scales(self, count: int) -> Array:
        """Return the indices of this many scales that no channel has yet."""
        first = self._all.size
        self._all.size += count
        return np.arange(first, first + count)

    def _rank(self, value: ir.Value) -> int | None:
        """Return the rank that calibration saw, or else the declared one."""
        stats = self._statistics.get(name_of(value))
        if stats and stats.shape:
            return len(stats.shape)
        return rank_of(value)

    def _size(self, value: ir.Value, axis: int) -> int | None:
        """Return the declared size of a channel axis, or else the one that calibration saw."""
        if declared := size_along(value, axis):
            return declared
        stats = self._statistics.get(name_of(value))
        if stats and stats.has_channels(axis, len(stats.low)) and len(stats.shape) > 1:
            return stats.shape[axis]
        return None

    def _is_channel_axis(self, value: ir.Value, axis: int) -> bool:
        """Return whether a traced tensor has its scales on this axis, counted from either end."""
        channel_axis = self._all.axes[value]
        rank = self._rank(value)
        return channel_axis == axis or (rank is not None and (channel_axis - axis) % rank == 0)

    def _trace_through(self, node: ir.Node, scaled_input: ir.Value) -> bool:
        """Return whether a positive scale on the node's inputs comes out unchanged. If so, trace its outputs."""
        indices = self._all.tensors[scaled_input]
        axis = self._all.axes[scaled_input]
        inputs = [value for value in node.inputs if value is not None]
        if op(node) in ("Concat", "Split"):
            is_along_channels = self._is_channel_axis(scaled_input, attribute(node, "axis", 0))
            return is_along_channels and self._trace_concat_or_split(node, axis)
        if op(node) == "Add":
            return self._trace_add(node, inputs, indices, axis)
        if op(node) == "Mul":
            return self._trace_gated_product(node, inputs)
        if scaled_input is not inputs[0] or not self._keeps_scales(node, scaled_input):
            return False
        self._record(node.outputs[0], indices, axis)
        return True

    def _trace_add(self, node: ir.Node, terms: list[ir.Value], indices: Array, axis: int) -> bool:
        """Trace a sum whose terms both have scales on the same channels, and require those scales to be equal."""
        tensors = self._all.tensors
        for term in terms:
            if term not in tensors or len(tensors[term]) != len(indices) or self._all.axes[term] != axis:
                return False
        # Broadcasting aligns the last axes, so any other axis lines up only if the ranks are equal.
        if axis != -1 and self._rank(terms[0]) != self._rank(terms[1]):
            return False
        self._equal_scales.append((tensors[terms[0]], tensors[terms[1]]))
        self._record(node.outputs[0], indices, axis)
        return True

    def _trace_gated_product(self, node: ir.Node, factors: list[ir.Value]) -> bool:
        """Trace the product of a scaled tensor and a multiplier, such as a gate. The multiplier must stay unscaled."""
        tensors = self._all.tensors
        signals = [value for value in factors if not is_multiplier(value)]
        if len(signals) != 1 or signals[0] not in tensors:
            return False
        indices = tensors[signals[0]]
        axis = self._all.axes[signals[0]]
        if self._size(node.outputs[0], axis) != len(indices):
            return False
        self._all.fixed += [tensors[value] for value in factors if is_multiplier(value) and value in tensors]
        self._record(node.outputs[0], indices, axis)
        return True

    def _keeps_scales(self, node: ir.Node, source: ir.Value) -> bool:
        """Return whether a node with one data input keeps its channels apart, and commutes with their scales."""
        kind = op(node)
        output = node.outputs[0]
        channels = len(self._all.tensors[source])
        is_channels_first = self._all.axes[source] == 1
        if kind in ("Flatten", "Reshape", "Squeeze", "ReduceMean"):
            # These keep the channels only where they turn pooled feature maps into [batch, channels].
            is_pooled = is_spatial_mean(node) if kind == "ReduceMean" else _is_one_pixel(source)
            return is_channels_first and is_pooled and self._rank(output) == 2 and self._size(output, 1) == channels
        if operator_of(node).gain is Gain.ON_FEATURE_MAPS and (kind != "Pad" or only_moves_values(node)):
            return is_channels_first and len(node.outputs) == 1 and self._size(output, 1) == channels
        if operator_of(node).gain is Gain.ALWAYS:
            return True
        # A Clip from zero acts as a Relu, for as long as the scales keep each channel below its upper bound.
        bounds = clip_bounds(node) if kind == "Clip" else None
        return bounds is not None and bounds[0] == 0

    def _trace_concat_or_split(self, node: ir.Node, axis: int) -> bool:
        """Join or split the scales as the node does the channels. Return False if a part's size is not known."""
        tensors = self._all.tensors
        is_split = op(node) == "Split"
        parts = [value for value in (node.outputs if is_split else node.inputs) if value is not None]
        sizes = []
        for part in parts:
            size = len(tensors[part]) if part in tensors else self._size(part, axis)
            if not size or self._all.axes.get(part, axis) != axis:
                return False
            sizes.append(size)
        if is_split:
            results = np.split(tensors[input_of(node)], np.cumsum(sizes)[:-1])
        else:
            pieces = []
            for part, size in zip(parts, sizes, strict=True):
                if part in tensors:
                    pieces.append(tensors[part])
                else:
                    # No layer writes this part, so nothing can scale its channels.
                    pieces.append(self._new_scales(size))
                    self._all.fixed.append(pieces[-1])
            results = [np.concatenate(pieces)]
        for output, indices in zip(node.outputs, results, strict=True):
            self._record(output, indices, axis)
        return True

    def groups(self) -> list[Group]:
        """Merge the scales that must be equal, and split what was traced into groups that share no tensor."""
        found = self._all
        merged_scale = _connected_components(found.size, self._equal_scales)
        # Linking each of a tensor's scales to its first one puts them all in one group.
        same_tensor = [(indices[:1].repeat(len(indices)), indices) for indices in found.tensors.values()]
        group_label = _connected_components(found.size, self._equal_scales + same_tensor)

        # Each group numbers its merged scales from zero.
        groups: dict[int, Group] = defaultdict(Group)
        index_in_group = np.zeros(found.size, np.intp)
        for scale in np.unique(merged_scale).tolist():
            group = groups[group_label[scale]]
            index_in_group[scale] = group.size
            group.size += 1
        index_in_group = index_in_group[merged_scale]

        def group_of(value: ir.Value) -> Group:
            return groups[group_label[found.tensors[value][0]]]

        for value, indices in found.tensors.items():
            group = group_of(value)
            group.tensors[value] = index_in_group[indices]
            group.axes[value] = found.axes[value]
            if value.is_graph_output():
                group.fixed.append(index_in_group[indices])
        for indices in found.fixed:
            groups[group_label[indices[0]]].fixed.append(index_in_group[indices])
        for layer in found.writers:
            group_of(layer.result).writers.append(layer)
        for layer in found.readers:
            group_of(layer.source).readers.append(layer)
        for value, nodes in found.exits.items():
            group_of(value).exits[value] = nodes
        return list(groups.values())


def _is_one_pixel(maps: ir.Value) -> bool:
    """Return whether each of these feature maps is known to have a single position."""
    if op(maps.producer()) in ("GlobalAveragePool", "GlobalMaxPool"):
        return True
    return size_along(maps, 2) == 1 and size_along(maps, 3) == 1 and rank_of(maps) == 4


def _connected_components(size: int, links: list[tuple[Array, Array]]) -> Array:
    """Label each index with the smallest one that it is connected to. A link joins two arrays, element by element."""
    labels = np.arange(size)
    if not links:
        return labels
    left = np.concatenate([first for first, _ in links])
    right = np.concatenate([second for _, second in links])
    # This is union-find on all the links at once: hang each larger root under the smaller, then compress the paths.
    while (labels[left] != labels[right]).any():
        left_roots = labels[left]
        right_roots = labels[right]
        np.minimum.at(labels, np.maximum(left_roots, right_roots), np.minimum(left_roots, right_roots))
        while (labels != labels[labels]).any():
            labels = labels[labels]
    return labels
