"""For each operator, the shapes of its outputs from those of its inputs. The forms are those of opset 18 and later."""

from collections.abc import Callable, Iterable
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from quantkit.graph.nodes import attribute, op, optional_input
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.moves import slices_of
from quantkit.graph.symbolic.sizes import (
    Dim,
    Shape,
    Unknown,
    exact_quotient,
    is_made_of_lengths,
    is_never_negative,
    product,
)

_KEEP_THE_SHAPE = """
    Abs BatchNormalization Cast CastLike Ceil Celu Clip Cos CumSum DequantizeLinear Dropout Elu Erf Exp Floor Gelu
    GroupNormalization HardSigmoid HardSwish Identity InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Log
    LogSoftmax LpNormalization Mish Neg Not PRelu QuantizeLinear RMSNormalization Reciprocal Relu RotaryEmbedding Round
    ScatterElements ScatterND Selu Sigmoid Sign Sin Softmax Softplus Sqrt Tanh Trilu
""".split()  # noqa: SIM905
_BROADCAST = """
    Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod Mul Or Pow Sub Sum Where Xor
""".split()  # noqa: SIM905
_REDUCE = ("ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
_POOL = ("AveragePool", "MaxPool", "GlobalAveragePool")


def shapes_of(facts: Facts, node: ir.Node) -> list[Shape]:
    """Return the shapes of a node's first outputs, or raise `Unknown`."""
    if op(node) == "Split":
        return _split(facts, node)
    if op(node) not in _RULES:
        raise Unknown
    return [_RULES[op(node)](facts, node)]


def _broadcast_shapes(facts: Facts, shapes: Iterable[Shape]) -> Shape:
    result: list[Dim] = []
    for shape in shapes:
        pairs = zip_longest(result, reversed(shape), fillvalue=1)
        result = [facts.symbols.broadcast(first, second) for first, second in pairs]
    return tuple(reversed(result))


def _same(facts: Facts, node: ir.Node) -> Shape:
    return facts.shape(node.inputs[0])


def _elementwise(facts: Facts, node: ir.Node) -> Shape:
    return _broadcast_shapes(facts, map(facts.shape, node.inputs))


def _shape(facts: Facts, node: ir.Node) -> Shape:
    return (len(facts.shape(node.inputs[0])[attribute(node, "start", 0) : attribute(node, "end")]),)


def _requested(facts: Facts, node: ir.Node, slot: int) -> list[Dim]:
    """Return the sizes that an input asks for. One that might be -1 at run time tells nothing of the result."""
    sizes = facts.sizes(node.inputs[slot])
    output = node.outputs[0]
    return [size if is_made_of_lengths(size) else facts.own_size(output, axis) for axis, size in enumerate(sizes)]


def _reshape(facts: Facts, node: ir.Node) -> Shape:
    sizes = _requested(facts, node, 1)
    if not attribute(node, "allowzero"):
        sizes = [facts.shape(node.inputs[0])[axis] if size == 0 else size for axis, size in enumerate(sizes)]
    if -1 in sizes:
        axis = sizes.index(-1)
        source = facts.shape_or_none(node.inputs[0]) if node.inputs[0] else None
        others = product(size for size in sizes if size != -1)
        rest = None if source is None else exact_quotient(product(source), others)
        sizes[axis] = facts.own_size(node.outputs[0], axis) if rest is None else rest
    return tuple(sizes)


def _flatten(facts: Facts, node: ir.Node) -> Shape:
    shape = facts.shape(node.inputs[0])
    axis = attribute(node, "axis", 1)
    return product(shape[:axis]), product(shape[axis:])


def _squeeze(facts: Facts, node: ir.Node) -> Shape:
    if not optional_input(node, 1):
        return tuple(size for size in facts.fixed_shape(node.inputs[0]) if size != 1)
    shape = facts.shape(node.inputs[0])
    axes = {axis % len(shape) for axis in facts.integers(node.inputs[1])}
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _unsqueeze(facts: Facts, node: ir.Node) -> Shape:
    sizes = list(facts.shape(node.inputs[0]))
    axes = facts.integers(node.inputs[1])
    rank = len(sizes) + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        sizes.insert(axis, 1)
    return tuple(sizes)


def _transpose(facts: Facts, node: ir.Node) -> Shape:
    shape = facts.shape(node.inputs[0])
    return tuple(shape[axis] for axis in attribute(node, "perm", reversed(range(len(shape)))))


def _expand(facts: Facts, node: ir.Node) -> Shape:
    return _broadcast_shapes(facts, [facts.shape(node.inputs[0]), tuple(facts.sizes(node.inputs[1]))])


def _tile(facts: Facts, node: ir.Node) -> Shape:
    repeats = facts.sizes(node.inputs[1])
    return tuple(size * times for size, times in zip(facts.shape(node.inputs[0]), repeats, strict=True))


def _concat(facts: Facts, node: ir.Node) -> Shape:
    shapes = [facts.shape(value) for value in node.inputs]
    joined_axis = attribute(node, "axis") % len(shapes[0])
    result: list[Dim] = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        if axis == joined_axis:
            result.append(sum(sizes))
        else:
            # These are all equal. The last input is preferred, because a cache comes first and says little.
            result.append(next((size for size in sizes if isinstance(size, int)), sizes[-1]))
    return tuple(result)


def _split(facts: Facts, node: ir.Node) -> list[Shape]:
    shape = facts.shape(node.inputs[0])
    axis = attribute(node, "axis", 0) % len(shape)
    if optional_input(node, 1):
        pieces = facts.sizes(node.inputs[1])
    elif (piece := exact_quotient(shape[axis], len(node.outputs))) is not None:
        pieces = [piece] * len(node.outputs)
    else:
        pieces = [facts.own_size(value, axis) for value in node.outputs]
    return [(*shape[:axis], size, *shape[axis + 1 :]) for size in pieces]


def _slice(facts: Facts, node: ir.Node) -> Shape:
    sizes = list(facts.shape(node.inputs[0]))
    for taken in slices_of(facts, node):
        size = sizes[taken.axis]
        if not taken.keeps_all_of(size):
            sizes[taken.axis] = facts.symbols.derived(_sliced_length, size, taken.start, taken.stop, taken.step)
    return tuple(sizes)


def _sliced_length(size: int, start: int, stop: int, step: int) -> int:
    return len(range(size)[start:stop:step])


def _gather(facts: Facts, node: ir.Node) -> Shape:
    shape = facts.shape(node.inputs[0])
    axis = attribute(node, "axis", 0) % len(shape)
    return (*shape[:axis], *facts.shape(node.inputs[1]), *shape[axis + 1 :])


def _gather_nd(facts: Facts, node: ir.Node) -> Shape:
    *places, depth = facts.shape(node.inputs[1])
    if not isinstance(depth, int):
        raise Unknown
    return (*places, *facts.shape(node.inputs[0])[attribute(node, "batch_dims", 0) + depth :])


def _range(facts: Facts, node: ir.Node) -> Shape:
    [start], [stop], [step] = (facts.sizes(value) for value in node.inputs)
    if isinstance(step, float):
        raise Unknown
    if step == 1 and is_never_negative(stop - start):
        return (stop - start,)
    return (facts.symbols.derived(_range_length, start, stop, step),)


def _range_length(start: int, stop: int, step: int) -> int:
    return len(range(start, stop, step))


def _pad(facts: Facts, node: ir.Node) -> Shape:
    sizes = list(facts.shape(node.inputs[0]))
    pads = facts.sizes(node.inputs[1])
    axes = facts.integers(node.inputs[3]) if optional_input(node, 3) else range(len(sizes))
    for index, axis in enumerate(axes):
        sizes[axis] = sizes[axis] + pads[index] + pads[index + len(axes)]
    return tuple(sizes)


def _reduce(facts: Facts, node: ir.Node) -> Shape:
    shape = facts.shape(node.inputs[0])
    axes = {axis % len(shape) for axis in facts.integers(node.inputs[1])} if optional_input(node, 1) else set()
    if not axes and not attribute(node, "noop_with_empty_axes"):
        axes = set(range(len(shape)))
    if attribute(node, "keepdims", 1):
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def _matmul(facts: Facts, node: ir.Node) -> Shape:
    left, right = (facts.shape(value) for value in node.inputs)
    if min(len(left), len(right)) < 2:
        raise Unknown
    return (*_broadcast_shapes(facts, [left[:-2], right[:-2]]), left[-2], right[-1])


def _gemm(facts: Facts, node: ir.Node) -> Shape:
    rows = facts.shape(node.inputs[0])[1 if attribute(node, "transA") else 0]
    columns = facts.shape(node.inputs[1])[0 if attribute(node, "transB") else 1]
    return rows, columns


def _windowed(facts: Facts, node: ir.Node) -> Shape:
    """A convolution or a pooling keeps its batch. Its other sizes are left as new symbols."""
    shape = facts.shape(node.inputs[0])
    channels = facts.shape(node.inputs[1])[0] if op(node) == "Conv" else shape[1]
    return shape[0], channels, *(facts.own_size(node.outputs[0], axis) for axis in range(2, len(shape)))


def _conv(facts: Facts, node: ir.Node) -> Shape:
    """Return a convolution's shape. Without a stride, it changes each length by a fixed number."""
    if set(attribute(node, "strides", [1])) != {1} or attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return _windowed(facts, node)
    batch, _, *lengths = facts.shape(node.inputs[0])
    channels, _, *kernel = facts.shape(node.inputs[1])
    pads = attribute(node, "pads", [0, 0] * len(kernel))
    dilations = attribute(node, "dilations", [1] * len(kernel))
    for axis, size in enumerate(kernel):
        lengths[axis] += pads[axis] + pads[axis + len(kernel)] - dilations[axis] * (size - 1)
    return batch, channels, *lengths


_RULES: dict[str, Callable[[Facts, ir.Node], Shape]] = {
    **dict.fromkeys(_KEEP_THE_SHAPE, _same),
    **dict.fromkeys(_BROADCAST, _elementwise),
    **dict.fromkeys(_REDUCE, _reduce),
    **dict.fromkeys(_POOL, _windowed),
    "Concat": _concat,
    "ConstantOfShape": lambda facts, node: tuple(facts.sizes(node.inputs[0])),
    "Conv": _conv,
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": _gather,
    "GatherElements": lambda facts, node: facts.shape(node.inputs[1]),
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "NonZero": lambda facts, node: np.argwhere(facts.numbers(node.inputs[0])).shape[::-1],
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": _shape,
    "Size": lambda facts, node: (),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
