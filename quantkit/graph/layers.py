"""Weighted nodes of a float model, each seen as a matrix with a row an output channel."""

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
# A node, and one of its inputs.
Site = tuple[ir.Node, int]


@dataclass(frozen=True)
class Weight:
    """A constant, and how its axes make a matrix: put them in `order`, and the first `row_axes` are the rows."""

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
        """Columns are in the order that integer kernels sum them: for a convolution, channel fastest."""
        return np.ascontiguousarray(array_of(self.value).transpose(self.order)).reshape(self.rows, -1)

    def some_rows(self, count: int) -> Array:
        """At most this many rows of a matrix product's weights, evenly spaced."""
        return np.ascontiguousarray(array_of(self.value).transpose(self.order)[:: -(-self.rows // count)])

    def tensor(self, matrix: Array) -> Array:
        shaped = matrix.reshape([self.shape[axis] for axis in self.order])
        return np.ascontiguousarray(shaped.transpose(np.argsort(self.order)))

    def broadcast(self, per_row: Array) -> Array:
        """One number a row, shaped to multiply the tensor."""
        shape = [self.shape[axis] if index < self.row_axes else 1 for index, axis in enumerate(self.order)]
        return np.ascontiguousarray(per_row.reshape(shape).transpose(np.argsort(self.order)))

    def write(self, tensor: Array) -> None:
        set_constant(self.value, ir.Tensor(tensor.astype(np.float32, copy=False)))


@dataclass(frozen=True)
class Layer:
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
        """A MatMul has none: its bias is an Add behind it."""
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
        """Whether each output is a row of the matrix times a patch of the input, plus a bias."""
        if not self.has_bias_input:
            return self.weight.slot == 1 and len(self.weight.shape) == 2
        if op(self.node) == "Gemm" and (attribute(self.node, "transA") or attribute(self.node, "alpha", 1.0) != 1):
            return False
        bias = optional_input(self.node, 2)
        plain_bias = bias is None or (is_constant(bias) and dims(bias) == (self.weight.rows,))
        return (
            self.family in (Family.CONVOLUTION, Family.MATRIX)
            and self.weight.slot == 1
            and plain_bias
            and attribute(self.node, "beta", 1.0) == 1
        )

    @property
    def reads_tokens(self) -> bool:
        """Whether it is a matrix product with several rows for each sample, perhaps flattened into one matrix."""
        rank = rank_of(self.source)
        flat = rank == 1 or (rank == 2 and op(self.source.producer()) != "Reshape")
        pooled = self.has_bias_input and rank is None and op(self.source.producer()) != "Reshape"
        return self.family is Family.MATRIX and self.is_linear and not (flat or pooled)

    @property
    def owns_weight(self) -> bool:
        return len(self.weight.value.uses()) == 1 and not self.weight.transposed

    def bias_site(self) -> tuple[ir.Node, int] | None:
        """The node and input that hold a linear layer's bias. A MatMul's is in the Add behind it."""
        if self.has_bias_input:
            return (self.node, 2) if optional_input(self.node, 2) else None
        add = sole_reader(self.node.outputs[0])
        if add is None or op(add) != "Add":
            return None
        bias = other_input(add, self.node.outputs[0])
        fits = (
            is_constant(bias) and math.prod(dims(bias)) == self.weight.rows and dims(bias)[-1:] == (self.weight.rows,)
        )
        return (add, add.inputs.index(bias)) if fits else None

    @property
    def result(self) -> ir.Value:
        """The output with the bias added."""
        site = self.bias_site()
        return (site[0] if site else self.node).outputs[0]

    def bias(self) -> Array:
        site = self.bias_site()
        return array_of(input_of(*site)).reshape(-1).astype(np.float64) if site else np.zeros(self.weight.rows)

    def write_bias(self, editor: Editor, bias: Array) -> None:
        bias, name, site = bias.astype(np.float32), f"{self.node.name}_bias", self.bias_site()
        if site:
            editor.set_input(*site, bias.reshape(dims(input_of(*site))), name)
        else:
            assert self.has_bias_input
            editor.set_input(self.node, 2, bias, name)


def norm_sites(source: ir.Value, channels: int) -> tuple[Site, Site | None] | None:
    """Where the scale and any bias of the norm that makes this tensor are, fused or written as a Mul and an Add."""

    def row_at(node: ir.Node, *slots: int) -> Site | None:
        constants = ((slot, value) for slot in slots if (value := optional_input(node, slot)) and is_constant(value))
        return next(
            ((node, slot) for slot, value in constants if dims(value)[-1:] == (math.prod(dims(value)),) == (channels,)),
            None,
        )

    last = source.producer()
    if last is None or source is not last.outputs[0]:
        return None
    if (slot := operator_of(last).scale_input) is not None:
        return (scale, row_at(last, slot + 1)) if (scale := row_at(last, slot)) else None
    if op(last) == "Mul":
        return (scale, None) if (scale := row_at(last, 0, 1)) else None
    if op(last) == "Add" and (bias := row_at(last, 0, 1)):
        scaled = input_of(last, 1 - bias[1])
        product = scaled.producer()
        if product is not None and op(product) == "Mul" and sole_reader(scaled) is last:
            return (scale, bias) if (scale := row_at(product, 0, 1)) else None
    return None


def find_layers(model: ir.Model) -> dict[ir.Node, Layer]:
    found = ((node, _weights(node)) for node in model.graph.all_nodes())
    return {node: Layer(node, weights) for node, weights in found if weights}


def _float_rank(value: ir.Value | None) -> int:
    """The rank of a float constant that has elements; otherwise 0."""
    if value is None or not is_constant(value) or value.dtype != ir.DataType.FLOAT or 0 in dims(value):
        return 0
    return len(dims(value))


def _weights(node: ir.Node) -> tuple[Weight, ...]:
    row = operator_of(node)
    if not row.is_layer:
        return ()
    ranks = [_float_rank(value) for value in (*node.inputs, None, None, None, None, None)]
    match row.family:
        case Family.CONVOLUTION | Family.TRANSPOSED_CONVOLUTION if ranks[1] > 2:
            # A transposed filter has its outputs on axis 1. With one for each group, they follow axis 0 instead.
            is_depthwise = attribute(node, "group", 1) > 1 and dims(input_of(node, 1))[1] == 1
            rows, channels = (0, 1) if row.family is Family.CONVOLUTION or is_depthwise else (1, 0)
            return (Weight(input_of(node, 1), 1, (rows, *range(2, ranks[1]), channels)),)
        case Family.MATRIX | Family.ATTENTION:
            return _matrix_weight(node, ranks)
        case Family.RECURRENT if ranks[1] == ranks[2] == 3:
            return tuple(Weight(input_of(node, slot), slot, (0, 1, 2), row_axes=2) for slot in row.weights)
        case Family.TABLE if op(node) != "Gather" or (ranks[0] == 2 and _looks_rows_up(node)):
            return tuple(Weight(input_of(node, slot), slot, (0, 1)) for slot in row.weights if ranks[slot] == 2)
    return ()


def _looks_rows_up(gather: ir.Node) -> bool:
    table = input_of(gather)
    tied = any(op(reader) != "Gather" for reader in table.consumers())
    large = (math.prod(dims(table)) >= _SMALLEST_TABLE or tied) and dims(table)[1] >= _NARROWEST_TABLE
    return large and attribute(gather, "axis", 0) == 0 and not is_constant(gather.inputs[1])


def _matrix_weight(node: ir.Node, ranks: list[int]) -> tuple[Weight, ...]:
    value, rank, transposed = input_of(node, 1), ranks[1], False
    producer = value.producer()
    if producer is not None and op(producer) == "Transpose" and _float_rank(producer.inputs[0]) == 2:
        value, rank, transposed = input_of(producer), 2, True
    if rank == 1:
        return (Weight(value, 1, (0,), row_axes=0),)
    if rank:
        axes = tuple(range(rank))
        rows_first = bool(attribute(node, "transB")) != transposed
        return (Weight(value, 1, axes if rows_first else (*axes[:-2], rank - 1, rank - 2), rank - 1, transposed),)
    if ranks[0] == 2:
        return (Weight(input_of(node), 0, (1, 0) if attribute(node, "transA") else (0, 1)),)
    return ()
