"""How attention's queries, keys and values come from a projection.

The nodes between the two are linear. So they are run on the numbers of the channels and of the positions, and what
comes out shows where each value went, whatever mix of reshapes, slices and repeats an exporter has written.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.fusion.probe import Probe, require
from quantkit.graph.nodes import input_of, is_constant, op, other_input

_MOVES = ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Flatten", "Expand", "Tile", "Slice", "Split", "Gather")


@dataclass(frozen=True)
class Rotation:
    """A rotary embedding of the first `width` channels of each head."""

    cos: ir.Value
    sin: ir.Value
    width: int
    is_interleaved: bool
    # Which of a table's columns hold one angle for each pair of channels.
    columns: slice


@dataclass(frozen=True)
class Heads:
    """A tensor of [batch, heads, tokens, channels], as a scaled and perhaps rotated choice of a source's values."""

    source: ir.Value
    nodes: Sequence[ir.Node]
    # The source's axes in the order batch, tokens, and then those that hold heads and channels.
    order: tuple[int, ...]
    # For each distinct head and each of its channels, the place in those last axes.
    places: Array
    is_whole: bool
    scale: float
    rotation: Rotation | None

    @property
    def count(self) -> int:
        return len(self.places)

    @property
    def is_laid_out(self) -> bool:
        """Whether the source is [batch, heads, tokens, channels] already."""
        return self.order == (0, 2, 1, 3) and self.is_whole and self.rotation is None


def given_input(value: ir.Value) -> ir.Value | None:
    """The model's input that this is, perhaps widened from float16."""
    maker = value.producer()
    source = input_of(maker) if maker is not None and op(maker) == "Cast" else value
    return source if source.is_graph_input() else None


def is_put_out(value: ir.Value) -> bool:
    casts = (node.outputs[0] for node in value.consumers() if op(node) == "Cast")
    return any(each.is_graph_output() for each in (value, *casts))


def find_heads(
    model: ir.Model, probe: Probe, end: ir.Value, run: int, batch: int, turned: bool = False, through_end: bool = False
) -> Heads:
    """`turned` is for keys, whose last two axes come swapped. The way back ends at a cache, unless `through_end`."""
    nodes, source, tables = _way_back(probe, end, through_end)
    shape, end_shape = probe.shape(source, run), probe.shape(end, run)
    require(len(shape) in (3, 4) and len(end_shape) in (3, 4) and shape[0] == batch and len(tables) in (0, 2))
    replay = probe.replay(model, nodes, end, run) if nodes else lambda given: np.asarray(given[source], np.float32)

    def result(values: Array, tables_as: Sequence[Array | float]) -> Array:
        given = {
            each: np.broadcast_to(fill, probe.shape(each, run)) for each, fill in zip(tables, tables_as, strict=False)
        }
        found = replay(given | {source: np.broadcast_to(values, shape)})
        require(found.size and found.size % (batch * end_shape[-2] * end_shape[-1]) == 0)
        found = found.reshape(batch, -1, *end_shape[-2:])
        return found.swapaxes(2, 3) if turned else found

    straight, across = (1.0, 0.0), (0.0, 1.0)
    ones = result(np.ones(()), straight)
    if np.ptp(ones):  # the sine has a minus in it
        tables.reverse()
        ones = result(np.ones(()), straight)
    scale = float(ones.flat[0])
    require(scale > 0 and not np.ptp(ones))
    coordinates: tuple[Array, ...] = np.indices(shape, sparse=True)
    wanted: tuple[Array, ...] = np.indices(ones.shape, sparse=True)
    moved = [np.rint(result(each, straight) / scale) for each in coordinates]
    token_axes = [
        axis for axis in range(1, len(shape) - 1) if shape[axis] == ones.shape[2] and (moved[axis] == wanted[2]).all()
    ]
    require(token_axes and (moved[0] == wanted[0]).all())
    token_axis = token_axes[-1]
    rest = [axis for axis in range(1, len(shape)) if axis != token_axis]
    sizes = [shape[axis] for axis in rest]
    places = np.ravel_multi_index([moved[axis].astype(np.int64) for axis in rest], sizes)
    require((places == places[:1, :, :1]).all())
    places = places[0, :, 0]
    rotation = None
    if tables:
        numbers = sum(coordinates[axis] * math.prod(sizes[index + 1 :]) for index, axis in enumerate(rest)) + 1
        partners = np.rint(result(np.asarray(numbers), across) / scale)
        require((partners == partners[:1, :, :1]).all())
        rotation = _rotation(
            probe, tables, places + 1, partners[0, :, 0], lambda *fills: result(np.ones(()), fills) / scale, run
        )
    distinct = places[:: max(1, int((places[:, 0] == places[0, 0]).sum()))]
    require(len(places) % len(distinct) == 0 and (np.repeat(distinct, len(places) // len(distinct), 0) == places).all())
    is_whole = np.array_equal(distinct.ravel(), np.arange(math.prod(sizes)))
    return Heads(source, nodes, (0, token_axis, *rest), distinct, is_whole, scale, rotation)


def _way_back(probe: Probe, end: ir.Value, through_end: bool) -> tuple[list[ir.Node], ir.Value, list[ir.Value]]:
    """The linear nodes before a tensor in running order, the data that they start from, and any tables of angles."""
    nodes: dict[ir.Node, None] = {}
    sources, tables = dict[ir.Value, None](), dict[ir.Value, None]()

    def visit(value: ir.Value) -> None:
        node = value.producer()
        is_kept = is_put_out(value) and not (through_end and value is end)
        if node is None or is_kept or node.graph is not end.graph or not _is_linear(probe, node):
            sources[value] = None
        elif node not in nodes:
            for each in filter(None, node.inputs):
                if probe.is_data(each):
                    visit(each)
                elif op(node) in ("Mul", "Div") and probe.number(each) is None:
                    tables[each] = None
            nodes[node] = None

    visit(end)
    require(len(sources) == 1)
    return list(nodes), next(iter(sources)), list(tables)


def _is_linear(probe: Probe, node: ir.Node) -> bool:
    inputs = [value for value in node.inputs if value is not None]
    data = [value for value in inputs if probe.is_data(value)]
    if op(node) in (*_MOVES, "Neg", "Identity"):
        return data == inputs[:1]
    if op(node) in ("Add", "Sub", "Concat"):
        return data == inputs and not any(map(given_input, inputs))
    if op(node) in ("Mul", "Div") and len(data) == 1:
        factor = other_input(node, data[0])
        if probe.number(factor) is not None:
            return op(node) == "Mul" or data[0] is inputs[0]
        return op(node) == "Mul" and not is_constant(factor)
    return False


def _rotation(
    probe: Probe, tables: list[ir.Value], own: Array, partners: Array, with_tables: Callable[..., Array], run: int
) -> Rotation:
    """`own` and `partners` say which channel the cosine and the sine multiply, with the sign of that."""
    width = int((partners[0] != own[0]).sum())
    require(width and width % 2 == 0 and (partners[:, width:] == own[:, width:]).all())
    pairs = np.arange(width // 2)
    is_interleaved = width > 2 and bool(partners[0, 0] == -own[0, 1])
    first, second = (2 * pairs, 2 * pairs + 1) if is_interleaved else (pairs, pairs + width // 2)
    require((partners[:, first] == -own[:, second]).all() and (partners[:, second] == own[:, first]).all())
    cos, sin = tables
    shape = probe.shape(cos, run)
    require(shape == probe.shape(sin, run) and shape[-1] in (width, width // 2))
    columns = slice(0, width // 2) if shape[-1] < width or not is_interleaved else slice(0, width, 2)
    # With its real tables, both channels of a pair must turn by the same angle: that of their own token.
    for table, fills, signs in ((cos, (probe.array(cos, run), 0.0), 1), (sin, (0.0, probe.array(sin, run)), -1)):
        got = with_tables(*fills)
        require(math.prod(shape[:-1]) in (got.shape[2], got.shape[0] * got.shape[2]))
        angles = probe.array(table, run)[..., columns].reshape(-1, 1, got.shape[2], width // 2)
        require(
            np.allclose(got[..., first], signs * angles, atol=1e-5) and np.allclose(got[..., second], angles, atol=1e-5)
        )
    return Rotation(cos, sin, width, is_interleaved, columns)
