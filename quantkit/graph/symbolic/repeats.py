"""Finds the slices of a tensor that are copies of each other for every input, as in `concat(angles, angles)`."""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.nodes import array_of, attribute, input_of, is_constant, op
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.moves import RESHAPES, slices_of
from quantkit.graph.symbolic.sizes import Unknown, product

Labels = Sequence[Hashable]

# These treat all places alike, so equal slices of their inputs give equal slices.
_POINTWISE = ("Cos", "Sin", "Cast", "Mul", "Div", "Add", "Sub", "Neg")


def slice_labels(facts: Facts, value: ir.Value, axis: int) -> Labels:
    """Label each slice along an axis of fixed size, so that two slices with one label are equal."""
    shape = facts.shape(value)
    size = shape[axis]
    if not isinstance(size, int):
        raise Unknown
    if size == 1:
        return [0]
    if is_constant(value):
        return [each.tobytes() for each in np.moveaxis(array_of(value), axis, 0)]
    try:
        return _labels_from_producer(facts, value, axis % len(shape), size)
    except Unknown:
        return range(size)


def _labels_from_producer(facts: Facts, value: ir.Value, axis: int, size: int) -> Labels:
    node = value.producer()
    if node is None:
        raise Unknown
    kind = op(node)
    source = input_of(node)
    inputs = [each for each in node.inputs if each is not None]
    rank = len(facts.shape(value))
    if kind in (*_POINTWISE, "Expand", "Tile"):
        from_the_end = axis - rank
        operands = inputs if kind in _POINTWISE else [source]
        with_axis = [each for each in operands if len(facts.shape(each)) >= -from_the_end]
        labels = [slice_labels(facts, each, from_the_end) for each in with_axis]
        return [tuple(each[index % len(each)] for each in labels) for index in range(size)]
    if kind == "Transpose":
        return slice_labels(facts, source, attribute(node, "perm", range(rank)[::-1])[axis])
    if kind in RESHAPES:
        return _labels_of_reshape(facts, source, value, axis)
    if kind == "Concat":
        labels = [slice_labels(facts, each, axis) for each in inputs]
        if attribute(node, "axis") % rank != axis:
            return list(zip(*labels, strict=True))
        return [(each.name, label) for each, own in zip(inputs, labels, strict=True) for label in own]
    if kind == "Slice":
        return _labels_of_slice(facts, node, axis)
    if kind == "Gather":
        return _labels_of_gather(facts, node, axis)
    if kind == "GatherND" and axis == 0 and not attribute(node, "batch_dims") and len(facts.shape(inputs[1])) == 2:
        places = facts.numbers(inputs[1])
        labels = [slice_labels(facts, source, each) for each in range(places.shape[1])]
        return [tuple(own[index] for own, index in zip(labels, place, strict=True)) for place in places]
    raise Unknown


def _labels_of_reshape(facts: Facts, source: ir.Value, result: ir.Value, axis: int) -> Labels:
    """Combine the labels of the source's axes that this axis merges."""
    old_shape = facts.shape(source)
    new_shape = facts.shape(result)
    for first, end in itertools.combinations(range(len(old_shape) + 1), 2):
        has_same_stride = product(old_shape[end:]) == product(new_shape[axis + 1 :])
        if has_same_stride and product(old_shape[first:end]) == new_shape[axis]:
            return list(itertools.product(*(slice_labels(facts, source, each) for each in range(first, end))))
    raise Unknown


def _labels_of_slice(facts: Facts, node: ir.Node, axis: int) -> Labels:
    labels = slice_labels(facts, input_of(node), axis)
    for taken in slices_of(facts, node):
        if taken.axis == axis:
            if not isinstance(taken.start, int) or not isinstance(taken.stop, int):
                raise Unknown
            labels = labels[taken.start : taken.stop : taken.step]
    return labels


def _labels_of_gather(facts: Facts, node: ir.Node, axis: int) -> Labels:
    source = input_of(node)
    gathered_axis = attribute(node, "axis", 0) % len(facts.shape(source))
    index_rank = len(facts.shape(node.inputs[1]))
    if axis < gathered_axis:
        return slice_labels(facts, source, axis)
    if axis >= gathered_axis + index_rank:
        return slice_labels(facts, source, axis - index_rank + 1)
    if index_rank != 1:
        raise Unknown
    labels = slice_labels(facts, source, axis)
    return [labels[index] for index in facts.integers(node.inputs[1])]
