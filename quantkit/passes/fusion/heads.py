"""How attention's queries, keys and values come from a projection."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.nodes import input_of, is_constant, op
from quantkit.graph.symbolic.moves import MOVES
from quantkit.graph.symbolic.sizes import Dim, Unknown
from quantkit.passes.fusion.matching import Analysis, NoMatch
from quantkit.passes.fusion.replay import Replay, moves_whole_tokens
from quantkit.passes.fusion.rotary import AngleTable, Rotation, angle_table, pair_channels, rotation_of

_NOT_HEADS = "its queries, keys or values are not a projection that is cut into heads"


@dataclass(frozen=True)
class Operand:
    """A tensor of [batch, heads, tokens, channels], or with the batch and the heads on one axis."""

    value: ir.Value
    batch: Dim
    tokens: Dim
    # Whether its last two axes are swapped, as those of the keys are for their product.
    is_transposed: bool = False


@dataclass(frozen=True)
class Heads:
    """An operand, as a scaled and perhaps rotated choice of a source's values."""

    source: ir.Value
    # The nodes from the source to the operand.
    nodes: Sequence[ir.Node]
    # The source's axes in the order batch, tokens, and then those that hold heads and channels.
    axis_order: tuple[int, ...]
    # For each distinct head and each of its channels, the place in those last axes.
    places: Array
    # Whether the places are all of the source's, in order.
    is_whole: bool
    scale: float
    rotation: Rotation | None

    @property
    def count(self) -> int:
        return len(self.places)

    @property
    def width(self) -> int:
        return int(self.places.shape[1])

    @property
    def batch_axis(self) -> int:
        return self.axis_order[0]

    @property
    def token_axis(self) -> int:
        return self.axis_order[1]

    @property
    def is_laid_out(self) -> bool:
        """Whether the source is [batch, heads, tokens, channels] already."""
        return self.axis_order == (0, 2, 1, 3) and self.is_whole and self.rotation is None


def model_input_behind(value: ir.Value) -> ir.Value | None:
    """Return the model's input that this is, perhaps widened from float16."""
    producer = value.producer()
    source = input_of(producer) if producer is not None and op(producer) == "Cast" else value
    return source if source.is_graph_input() else None


def is_model_output(value: ir.Value) -> bool:
    """Return whether the model puts this out, perhaps narrowed to float16."""
    casts = (node.outputs[0] for node in value.consumers() if op(node) == "Cast")
    return any(each.is_graph_output() for each in (value, *casts))


def factor_slots(operands: Sequence[ir.Value], activations: Collection[str]) -> dict[ir.Node, int]:
    """Find each Mul that applies a factor on the way to these operands, and the input that it applies it to."""
    slots: dict[ir.Node, int] = {}
    seen: set[ir.Node] = set()
    pending = list(operands)
    while pending:
        node = pending.pop().producer()
        if node is None or node in seen or op(node) not in (*MOVES, "Neg", "Add", "Sub", "Mul", "Div"):
            continue
        seen.add(node)
        own = [slot for slot, value in enumerate(node.inputs) if value is not None and value.name in activations]
        if op(node) == "Mul" and len(own) == 1:
            slots[node] = own[0]
        if op(node) in (*MOVES, "Mul", "Div") or len(own) == len(node.inputs):
            pending += [input_of(node, slot) for slot in own]
    return slots


def find_heads(analysis: Analysis, operand: Operand, looks_past_output: bool = False) -> Heads:
    """Trace an operand back to its source. The way ends at a model's output, unless told to look past the operand."""
    try:
        return _Layout(analysis, operand, _WayBack(analysis, operand, looks_past_output, True).trace()).heads()
    except (NoMatch, Unknown):
        # Arithmetic that is no rotary embedding stays in the graph, and its result is the source.
        return _Layout(analysis, operand, _WayBack(analysis, operand, looks_past_output, False).trace()).heads()


@dataclass
class _Piece:
    """The linear nodes before an operand in running order, and what they read."""

    nodes: list[ir.Node] = field(default_factory=list)
    sources: list[ir.Value] = field(default_factory=list)
    tables: dict[ir.Value, AngleTable] = field(default_factory=dict)


@dataclass(frozen=True)
class _WayBack:
    analysis: Analysis
    operand: Operand
    looks_past_output: bool
    takes_rotations: bool

    def trace(self) -> _Piece:
        piece = _Piece()
        self._visit(self.operand.value, piece)
        if len(set(piece.sources)) != 1 or len(piece.tables) not in (0, 2):
            raise NoMatch(_NOT_HEADS)
        return piece

    def _visit(self, value: ir.Value, piece: _Piece) -> None:
        node = value.producer()
        if node in piece.nodes:
            return
        is_needed = is_model_output(value) and not (self.looks_past_output and value is self.operand.value)
        is_elsewhere = node is None or node.graph is not self.operand.value.graph
        inputs = [] if node is None or is_elsewhere or is_needed else self._linear_inputs(node)
        if node is None or not inputs:
            piece.sources.append(value)
            return
        for each in inputs:
            self._visit(each, piece)
        for factor in node.inputs if op(node) == "Mul" else ():
            if factor is not None and factor not in inputs and self.analysis.facts.scalar(factor) is None:
                piece.tables[factor] = angle_table(self.analysis.facts, node, factor)
        piece.nodes.append(node)

    def _linear_inputs(self, node: ir.Node) -> list[ir.Value]:
        """Return the inputs that a node is linear in, or none if the way back ends here."""
        facts = self.analysis.facts
        inputs = [value for value in node.inputs if value is not None]
        activations = [value for value in inputs if self.analysis.is_activation(value)]
        if op(node) in MOVES and not moves_whole_tokens(facts, node, self.operand.batch, self.operand.tokens):
            return []
        if op(node) in ("Add", "Sub", "Concat", "Neg"):
            return inputs if self.takes_rotations and activations == inputs else []
        if op(node) in MOVES or (op(node) in ("Mul", "Div") and facts.scalar(inputs[1]) is not None):
            return inputs[:1]
        if op(node) == "Mul" and facts.scalar(inputs[0]) is not None:
            return inputs[1:]
        if op(node) == "Mul" and len(activations) == 1 and not any(map(is_constant, inputs)):
            return activations if self.takes_rotations else []
        return []


class _Layout:
    """Replays a piece on numbered values to guess what it does, and then on random ones to confirm the guess."""

    def __init__(self, analysis: Analysis, operand: Operand, piece: _Piece) -> None:
        self._facts = analysis.facts
        self._operand = operand
        self._nodes = piece.nodes
        self._source = piece.sources[0]
        # The cosines first, once `_scale` has told them apart.
        self._tables = list(piece.tables.values())
        self._replay = Replay(self._facts, piece.nodes, self._source, operand.batch, operand.tokens)
        self._shape = self._replay.shape_of(self._source)

    def heads(self) -> Heads:
        source_shape = self._facts.shape(self._source)
        if len(source_shape) < 3:
            raise NoMatch(_NOT_HEADS)
        scale = self._scale()
        # PyTorch's own attention module puts the tokens before the batch.
        batch_axes = [axis for axis in (0, 1) if source_shape[axis] == self._operand.batch]
        token_axes = [axis for axis, size in enumerate(source_shape) if size == self._operand.tokens]
        for batch_axis, token_axis in itertools.product(batch_axes, reversed(token_axes)):
            if batch_axis != token_axis:
                heads = self._guess(batch_axis, token_axis, scale)
                if heads is not None and self._is_confirmed(heads):
                    return _without_repeats(heads)
        raise NoMatch(_NOT_HEADS)

    def _run(self, source: Array, tables: Sequence[Array | float]) -> Array:
        """Return the operand as [batch, heads, tokens, channels]."""
        given = {table.value: np.asarray(fill) for table, fill in zip(self._tables, tables, strict=False)}
        result = self._replay.run(given | {self._source: source}, self._operand.value)
        result = result.reshape(self._replay.batch, -1, *result.shape[-2:])
        return result.swapaxes(2, 3) if self._operand.is_transposed else result

    def _scale(self) -> float:
        ones = np.ones(self._shape)
        result = self._run(ones, (1.0, 0.0))
        if np.ptp(result):  # the first table was the sine, which has a minus for half of the channels
            self._tables.reverse()
            result = self._run(ones, (1.0, 0.0))
        if np.ptp(result) or not result.flat[0] > 0:
            raise NoMatch(_NOT_HEADS)
        return float(result.flat[0])

    def _guess(self, batch_axis: int, token_axis: int, scale: float) -> Heads | None:
        channel_axes = [axis for axis in range(len(self._shape)) if axis not in (batch_axis, token_axis)]
        sizes = [size if axis in channel_axes else 1 for axis, size in enumerate(self._shape)]
        channels = math.prod(sizes)
        # Counted from one, so that a sign shows.
        numbers = np.broadcast_to(np.arange(1.0, channels + 1).reshape(sizes), self._shape)
        own = np.rint(self._run(numbers, (1.0, 0.0))[0, :, 0] / scale).astype(np.int64)
        if own.min() < 1 or own.max() > channels:
            return None
        rotation = None
        if self._tables:
            partners = np.rint(self._run(numbers, (0.0, 1.0))[0, 0, 0] / scale)
            rotation = rotation_of(self._facts, self._tables[0], self._tables[1], own[0], partners)
        places = own - 1
        is_whole = np.unique(places).size == channels
        axis_order = (batch_axis, token_axis, *channel_axes)
        return Heads(self._source, self._nodes, axis_order, places, is_whole, scale, rotation)

    def _is_confirmed(self, heads: Heads) -> bool:
        rng = np.random.default_rng(0)
        source = rng.random(self._shape)
        by_token = source.transpose(heads.axis_order).reshape(self._replay.batch, self._replay.tokens, -1)
        expected = by_token[..., heads.places].swapaxes(1, 2) * heads.scale
        tables = []
        if rotation := heads.rotation:
            angles = [self._random_angles(table, rotation, rng) for table in self._tables]
            expected = rotation.apply(expected, *angles)
            tables = [self._as_given(table, rotation, each) for table, each in zip(self._tables, angles, strict=True)]
        actual = self._run(source, tables)
        return actual.shape == expected.shape and np.allclose(actual, expected)

    def _random_angles(self, table: AngleTable, rotation: Rotation, rng: np.random.Generator) -> Array:
        batch = 1 if table.batch_axis is None else self._replay.batch
        tokens = 1 if table.token_axis is None else self._replay.tokens
        return rng.random((batch, tokens, rotation.width // 2))

    def _as_given(self, table: AngleTable, rotation: Rotation, angles: Array) -> Array:
        """Lay [batch, tokens, pairs] out as the graph holds this table."""
        *leading, width = self._facts.shape(table.value)
        if width == rotation.width:
            pairs = angles
            angles = np.empty((*pairs.shape[:2], rotation.width))
            for channels in pair_channels(rotation.width, rotation.is_interleaved):
                angles[..., channels] = pairs
        sizes = {table.batch_axis: angles.shape[0], table.token_axis: angles.shape[1]}
        return angles.reshape(*(sizes.get(axis, 1) for axis in range(len(leading))), -1)


def _without_repeats(heads: Heads) -> Heads:
    """Keep one of each group of equal heads, which grouped-query attention repeats by itself."""
    group_size = int((heads.places == heads.places[0]).all(axis=1).sum())
    distinct = heads.places[::group_size]
    if not np.array_equal(np.repeat(distinct, group_size, axis=0), heads.places):
        distinct = heads.places
    is_in_order = np.array_equal(distinct.ravel(), np.arange(distinct.size))
    return replace(heads, places=distinct, is_whole=heads.is_whole and is_in_order)
