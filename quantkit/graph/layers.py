"""Finds the weighted nodes of a float model, and presents each weight as a matrix with one row per output channel."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.editor import Editor, set_constant
from quantkit.graph.nodes import (
    array_of,
    attribute,
    dims,
    input_of,
    is_constant,
    is_convolution,
    op,
    operator_of,
    optional_input,
    other_input,
    rank_of,
    sole_reader,
)
from quantkit.graph.operators import Family

# A smaller table is more likely a list of anchors or positions, whose exact values matter.
_SMALLEST_TABLE = 1024
_NARROWEST_TABLE = 8
# No layer has a weight in a later input than EmbedLayerNormalization's fifth.
_WEIGHT_SLOTS = 5
# A site is a node and the index of one of its inputs.
Site = tuple[ir.Node, int]


@dataclass(frozen=True)
class Weight:
    """A layer's constant tensor, and how to see it as a matrix with one row per output channel.

    The matrix is the tensor with its axes put in `order`. The first `row_axes` of those axes are merged into the rows,
    and the rest into the columns. `slot` is the input of the node that reads the weight.
    """

    value: ir.Value
    slot: int
    order: tuple[int, ...]
    row_axes: int = 1
    # Whether the node reads it through a Transpose, as tied weights are read.
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return dims(self.value)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[axis] for axis in self.order[: self.row_axes])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def columns(self) -> int:
        return math.prod(self.shape) // self.rows

    def matrix(self) -> Array:
        """Return the matrix. Its columns are in the order of the integer kernels: for a Conv, channel fastest."""
        return np.ascontiguousarray(array_of(self.value).transpose(self.order)).reshape(self.rows, -1)

    def some_rows(self, count: int) -> Array:
        """Return at most `count` evenly spaced rows of a matrix product's weights."""
        stride = math.ceil(self.rows / count)
        return np.ascontiguousarray(array_of(self.value).transpose(self.order)[::stride])

    def tensor(self, matrix: Array) -> Array:
        """Lay a matrix out as the model stores this weight. This is the inverse of `matrix`."""
        shaped = matrix.reshape([self.shape[axis] for axis in self.order])
        return np.ascontiguousarray(shaped.transpose(np.argsort(self.order)))

    def broadcast(self, per_row: Array) -> Array:
        """Reshape one number per row so that it broadcasts against the stored tensor."""
        shape = [self.shape[axis] if index < self.row_axes else 1 for index, axis in enumerate(self.order)]
        return np.ascontiguousarray(per_row.reshape(shape).transpose(np.argsort(self.order)))

    def write(self, tensor: Array) -> None:
        """Replace the stored tensor, for every node that reads it."""
        set_constant(self.value, ir.Tensor(tensor.astype(np.float32, copy=False)))


@dataclass(frozen=True)
class Layer:
    """A node with constant float weights that can be quantized. Only recurrent and embedding nodes have several."""

    node: ir.Node
    weights: tuple[Weight, ...]

    @property
    def weight(self) -> Weight:
        return self.weights[0]

    @property
    def family(self) -> Family | None:
        return operator_of(self.node).family

    @property
    def has_bias_input(self) -> bool:
        """Return whether the operator takes a bias. A MatMul does not: its bias is an Add behind it."""
        return op(self.node) != "MatMul"

    @property
    def source(self) -> ir.Value:
        return input_of(self.node)

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.weight.shape[2:] if is_convolution(self.node) else ()

    @property
    def channel_axis(self) -> int:
        return 1 if is_convolution(self.node) else -1

    @property
    def is_depthwise(self) -> bool:
        return is_convolution(self.node) and self.groups == self.weight.rows > 1 and self.weight.shape[1] == 1

    @property
    def is_linear(self) -> bool:
        """Return whether each output is a row of the matrix times a patch of the input, plus a bias."""
        if self.weight.slot != 1:
            return False
        if not self.has_bias_input:
            return len(self.weight.shape) == 2
        if self.family not in (Family.CONVOLUTION, Family.MATRIX) or attribute(self.node, "beta", 1.0) != 1:
            return False
        if op(self.node) == "Gemm" and (attribute(self.node, "transA") or attribute(self.node, "alpha", 1.0) != 1):
            return False
        bias = optional_input(self.node, 2)
        return bias is None or (is_constant(bias) and dims(bias) == (self.weight.rows,))

    @property
    def reads_tokens(self) -> bool:
        """Return whether it is a matrix product whose input has several rows for each sample."""
        if self.family is not Family.MATRIX or not self.is_linear:
            return False
        rank = rank_of(self.source)
        # A Gemm's input is a matrix even where its rank is not annotated.
        if rank == 2 or (rank is None and self.has_bias_input):
            # A matrix has one row for each sample, unless a Reshape has flattened the tokens into it.
            return op(self.source.producer()) == "Reshape"
        return rank != 1

    @property
    def owns_weight(self) -> bool:
        """Return whether the layer reads its weight directly and alone, so that it may change it."""
        return len(self.weight.value.uses()) == 1 and not self.weight.transposed

    def bias_site(self) -> Site | None:
        """Return the node and the input that hold a linear layer's bias. A MatMul's is in the Add behind it."""
        if self.has_bias_input:
            return (self.node, 2) if optional_input(self.node, 2) else None
        add = sole_reader(self.node.outputs[0])
        if add is None or op(add) != "Add":
            return None
        bias = other_input(add, self.node.outputs[0])
        if not _is_constant_row(bias, self.weight.rows):
            return None
        return add, add.inputs.index(bias)

    @property
    def result(self) -> ir.Value:
        """Return the layer's output with the bias added."""
        site = self.bias_site()
        if site is None:
            return self.node.outputs[0]
        adder, _ = site
        return adder.outputs[0]

    def bias(self) -> Array:
        """Return the bias as a float64 vector, or zeros if the layer has none."""
        site = self.bias_site()
        if site is None:
            return np.zeros(self.weight.rows)
        return array_of(input_of(*site)).reshape(-1).astype(np.float64)

    def write_bias(self, editor: Editor, bias: Array) -> None:
        """Replace the layer's bias, or give it one. A MatMul must already have an Add behind it."""
        bias = bias.astype(np.float32)
        name = f"{self.node.name}_bias"
        site = self.bias_site()
        if site:
            editor.set_input(*site, bias.reshape(dims(input_of(*site))), name)
        else:
            assert self.has_bias_input
            editor.set_input(self.node, 2, bias, name)


def norm_sites(source: ir.Value, channels: int) -> tuple[Site, Site | None] | None:
    """Return where the scale and any bias are stored, if this tensor comes out of a norm.

    The norm may be a single operator, or be written out and end in a Mul, or in a Mul and an Add.
    """
    last = source.producer()
    if last is None or source is not last.outputs[0]:
        return None
    scale_slot = operator_of(last).scale_input
    scale = None
    bias = None
    if scale_slot is not None:
        scale = _site_of_row(last, (scale_slot,), channels)
        bias = _site_of_row(last, (scale_slot + 1,), channels)
    elif op(last) == "Mul":
        scale = _site_of_row(last, (0, 1), channels)
    elif op(last) == "Add":
        bias = _site_of_row(last, (0, 1), channels)
        if bias is None:
            return None
        _, bias_slot = bias
        scaled = input_of(last, 1 - bias_slot)
        product = scaled.producer()
        if product is not None and op(product) == "Mul" and sole_reader(scaled) is last:
            scale = _site_of_row(product, (0, 1), channels)
    return (scale, bias) if scale else None


def _site_of_row(node: ir.Node, slots: tuple[int, ...], channels: int) -> Site | None:
    """Return the first of these inputs that is a constant with one number per channel."""
    for slot in slots:
        value = optional_input(node, slot)
        if value is not None and _is_constant_row(value, channels):
            return node, slot
    return None


def _is_constant_row(value: ir.Value, length: int) -> bool:
    """Return whether it is a constant of this many numbers, all along its last axis."""
    return is_constant(value) and dims(value)[-1:] == (length,) and math.prod(dims(value)) == length


def find_layers(model: ir.Model) -> dict[ir.Node, Layer]:
    """Return the layer of each node that has float weights to quantize, in running order."""
    layers = {}
    for node in model.graph.all_nodes():
        if weights := _weights(node):
            layers[node] = Layer(node, weights)
    return layers


def _float_rank(value: ir.Value | None) -> int:
    """Return the rank of a float32 constant that has elements, and 0 for anything else."""
    if value is None or not is_constant(value) or value.dtype != ir.DataType.FLOAT or 0 in dims(value):
        return 0
    return len(dims(value))


def _weights(node: ir.Node) -> tuple[Weight, ...]:
    """Return the node's quantizable weights. A node that is no layer has none."""
    operator = operator_of(node)
    if not operator.is_layer:
        return ()
    # Inputs that are left out count as rank 0.
    ranks = [_float_rank(value) for value in node.inputs] + [0] * _WEIGHT_SLOTS
    match operator.family:
        case Family.CONVOLUTION | Family.TRANSPOSED_CONVOLUTION if ranks[1] > 2:
            # A transposed filter has its outputs on axis 1. With one for each group, they follow axis 0 instead.
            is_depthwise = attribute(node, "group", 1) > 1 and dims(input_of(node, 1))[1] == 1
            output_axis = 0 if operator.family is Family.CONVOLUTION or is_depthwise else 1
            input_axis = 1 - output_axis
            return (Weight(input_of(node, 1), 1, (output_axis, *range(2, ranks[1]), input_axis)),)
        case Family.MATRIX | Family.ATTENTION:
            return _matrix_weight(node, ranks)
        case Family.RECURRENT if ranks[1] == ranks[2] == 3:
            return tuple(Weight(input_of(node, slot), slot, (0, 1, 2), row_axes=2) for slot in operator.weights)
        case Family.TABLE if op(node) != "Gather" or (ranks[0] == 2 and _is_embedding_lookup(node)):
            return tuple(Weight(input_of(node, slot), slot, (0, 1)) for slot in operator.weights if ranks[slot] == 2)
    return ()


def _is_embedding_lookup(gather: ir.Node) -> bool:
    """Return whether a Gather picks rows, by computed indices, from a table that is worth quantizing."""
    if attribute(gather, "axis", 0) != 0 or is_constant(gather.inputs[1]):
        return False
    table = input_of(gather)
    rows, width = dims(table)
    is_tied = any(op(reader) != "Gather" for reader in table.consumers())
    return width >= _NARROWEST_TABLE and (is_tied or rows * width >= _SMALLEST_TABLE)


def _matrix_weight(node: ir.Node, ranks: list[int]) -> tuple[Weight, ...]:
    """Return the constant operand of a matrix product. The right one is preferred, and may be behind a Transpose."""
    value = input_of(node, 1)
    rank = ranks[1]
    transposed = False
    producer = value.producer()
    if producer is not None and op(producer) == "Transpose" and _float_rank(producer.inputs[0]) == 2:
        value = input_of(producer)
        rank = 2
        transposed = True
    if rank == 1:
        return (Weight(value, 1, (0,), row_axes=0),)
    if rank:
        order = tuple(range(rank))
        # A right operand is stored as [inputs, outputs], unless exactly one of these transposes it.
        outputs_come_first = bool(attribute(node, "transB")) != transposed
        if not outputs_come_first:
            order = (*order[:-2], rank - 1, rank - 2)
        return (Weight(value, 1, order, row_axes=rank - 1, transposed=transposed),)
    if ranks[0] == 2:
        order = (1, 0) if attribute(node, "transA") else (0, 1)
        return (Weight(input_of(node), 0, order),)
    return ()
