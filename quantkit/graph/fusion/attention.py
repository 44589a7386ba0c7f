"""Attention with its cache, its grouped heads and its rotary embeddings, as opset 23's operators.

The masks stay what the model computes, so every padding and every sliding window means what it meant.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.editor import Editor, hand_on, insert
from quantkit.graph.fusion.heads import Heads, Rotation, find_heads, given_input, is_put_out
from quantkit.graph.fusion.probe import NoMatch, Probe, count_matches, require
from quantkit.graph.fusion.scores import Scores, find_scores
from quantkit.graph.fusion.sizes import Size, Sizes
from quantkit.graph.nodes import attribute, input_of, name_of, op, sole_reader

# The fused node's inputs are the queries, keys and values, then the mask, and then the cache's keys and values.
MASK = 3
_LOWEST = np.finfo(np.float32).min
_TO_TOKENS = ("Reshape", "Transpose")


@dataclass(frozen=True)
class _Side:
    """The keys or the values."""

    # All of them, as the product reads them.
    read: Heads
    # Where they are a cache with new tokens appended: the cache, and those tokens.
    past: ir.Value | None = None
    new: Heads | None = None

    @property
    def is_given(self) -> bool:
        """Whether they exist as [batch, heads, tokens, channels] in any case, as an input or an output."""
        source = self.read.source
        return self.past is None and self.read.is_laid_out and bool(given_input(source) or is_put_out(source))


@dataclass(frozen=True)
class _Match:
    scores: Scores
    queries: Heads
    keys: _Side
    values: _Side
    # The nodes from the second product to its result as [batch, tokens, channels].
    ending: list[ir.Node]
    runs: list[int]

    @property
    def result(self) -> ir.Value:
        return self.ending[-1].outputs[0]


def has_cache(fused: ir.Node) -> bool:
    return len(fused.inputs) == MASK + 3 and len(fused.outputs) == 3 and all(fused.inputs)


def fuse_attention(editor: Editor, probe: Probe) -> int:
    return count_matches(
        editor.model, "Softmax", lambda node: _Writer(editor, probe, _match(editor.model, probe, node)).write()
    )


def _match(model: ir.Model, probe: Probe, softmax: ir.Node) -> _Match:
    scores = find_scores(probe, softmax)
    runs = probe.runs_of(softmax.outputs[0])
    run = runs[-1]
    ending, batch = _ending(model, probe, scores.second, run)
    queries = find_heads(model, probe, input_of(scores.first), run, batch)
    keys = _side(model, probe, input_of(scores.first, 1), run, batch, turned=True)
    values = _side(model, probe, input_of(scores.second, 1), run, batch, turned=False)
    heads = math.prod(probe.shape(scores.first.outputs[0], run)[:-2]) // batch
    require(queries.count == heads and keys.read.count == values.read.count and heads % keys.read.count == 0)
    require(values.read.scale == 1 and (keys.past is None) == (values.past is None))
    return _Match(scores, queries, keys, values, ending, runs)


def _ending(model: ir.Model, probe: Probe, product: ir.Node, run: int) -> tuple[list[ir.Node], int]:
    """The nodes that join the heads again, and the size of the batch."""
    context = product.outputs[0]
    nodes: list[ir.Node] = []
    while (node := sole_reader((nodes[-1] if nodes else product).outputs[0])) and op(node) in _TO_TOKENS:
        nodes.append(node)
        shape, joined = probe.shape(context, run), probe.shape(node.outputs[0], run)
        if len(joined) == 3 and joined[1] == shape[-2]:
            numbers = (np.arange(math.prod(shape)) % (1 << 23)).astype(np.float32).reshape(shape)
            wanted = numbers.reshape(joined[0], -1, *shape[-2:]).swapaxes(1, 2).reshape(joined)
            require(np.array_equal(probe.replay(model, nodes, node.outputs[0], run)({context: numbers}), wanted))
            return nodes, joined[0]
    raise NoMatch


def _side(model: ir.Model, probe: Probe, operand: ir.Value, run: int, batch: int, turned: bool) -> _Side:
    read = find_heads(model, probe, operand, run, batch, turned)
    maker = read.source.producer()
    if maker is not None and op(maker) == "Concat" and given_input(input_of(maker)):
        require(read.is_laid_out and len(maker.inputs) == 2 and attribute(maker, "axis") in (2, -2))
        new = find_heads(model, probe, input_of(maker, 1), run, batch)
        require(new.count == read.count and new.scale == 1)
        return _Side(read, input_of(maker), new)
    if read.is_laid_out and is_put_out(read.source):
        with suppress(NoMatch):
            new = find_heads(model, probe, read.source, run, batch, through_end=True)
            return _Side(read, new=new if new.scale == 1 and new.count == read.count and new.nodes else None)
    return _Side(read)


class _Writer:
    def __init__(self, editor: Editor, probe: Probe, match: _Match) -> None:
        self._editor = editor
        self._probe = probe
        self._match = match
        self._anchor = match.ending[-1]
        self._name = name_of(match.scores.second)
        queries, keys = match.queries, match.keys
        self._sizes = Sizes(editor, probe, self._anchor, match.runs)
        self._batch = self._sizes.of(queries.source, 0)
        self._tokens = self._sizes.of(queries.source, queries.order[1])
        if keys.past is not None and keys.new is not None:
            new = self._sizes.of(keys.new.source, keys.new.order[1])
            self._total = self._sizes.sum(self._sizes.of(given_input(keys.past) or keys.past, 2), new)
        else:
            made = keys.new or keys.read
            self._total = self._sizes.of(made.source, made.order[1])

    def write(self) -> None:
        match, scores = self._match, self._match.scores
        sides = (match.keys, match.values)
        parts = [match.queries, *(each for side in sides for each in (side.read, side.new) if each)]
        replaced = [*scores.nodes, *match.ending[:-1], *(node for each in parts for node in each.nodes)]
        inner = [value for node in replaced for value in node.outputs]
        inner += [side.read.source for side in sides if side.past is not None]
        self._sizes.relieve(inner, (self._batch, self._tokens, self._total))
        scale = scores.scale * match.queries.scale * match.keys.read.scale
        # The runtime's quick product for a single token takes no scale, so a decoder's queries carry it.
        decodes = match.keys.past is not None or match.keys.is_given
        settings = {"scale": 1.0 if decodes else scale} | ({"softcap": scores.cap} if scores.cap else {})
        queries, mask = self._joined(match.queries, scale if decodes else 1.0), self._mask()
        if match.keys.is_given and match.values.is_given:
            result = self._on_given(self._apart(queries, match.queries), mask, settings)
        else:
            settings |= {"q_num_heads": match.queries.count, "kv_num_heads": match.keys.read.count}
            inputs = [queries, *(self._joined(side.new or side.read) for side in sides), mask]
            pasts = [side.past for side in sides if side.past is not None]
            fused = self._editor.node("Attention", [*inputs, *pasts], self._name, settings, outputs=1 + len(pasts))
            result = insert(self._anchor, fused)
            for side, present in zip(sides, fused.outputs[1:], strict=False):
                hand_on(side.read.source, present)
        hand_on(match.result, result)

    def _on_given(self, queries: ir.Value, mask: ir.Value | None, settings: dict[str, Any]) -> ir.Value:
        given = []
        for side in (self._match.keys, self._match.values):
            given.append(side.read.source)
            if side.new:
                given[-1] = self._apart(self._joined(side.new), side.new)
                hand_on(side.read.source, given[-1])
        context = self._add("Attention", queries, *given, *([mask] if mask else []), **settings)
        width = self._match.queries.count * self._match.values.read.places.shape[1]
        return self._add("Reshape", self._add("Transpose", context, perm=[0, 2, 1, 3]), np.array([0, 0, width]))

    def _add(self, kind: str, *inputs: ir.Value | Array | np.generic, **settings: Any) -> ir.Value:
        editor, name = self._editor, f"{self._name}_{kind.lower()}"
        values = [each if isinstance(each, ir.Value) else editor.constant(each, f"{name}_input") for each in inputs]
        return editor.before(self._anchor, kind, values, name, **settings)

    def _scaled(self, value: ir.Value, scale: float) -> ir.Value:
        return value if math.isclose(scale, 1, rel_tol=1e-6) else self._add("Mul", value, np.float32(scale))

    def _joined(self, heads: Heads, scale: float = 1.0) -> ir.Value:
        """As [batch, tokens, heads x channels], with this scale in place of its own."""
        value = heads.source
        if heads.order != tuple(range(len(heads.order))):
            value = self._add("Transpose", value, perm=list(heads.order))
        if len(heads.order) > 3:
            value = self._add("Reshape", value, np.array([0, 0, -1]))
        if not heads.is_whole:
            value = self._add("Gather", value, heads.places.ravel(), axis=-1)
        if rotation := heads.rotation:
            tokens = self._sizes.of(heads.source, heads.order[1])
            tables = [self._angles(table, rotation, tokens) for table in (rotation.cos, rotation.sin)]
            if rotation.width == heads.places.shape[1]:
                # All layers share the tables, so there the scale costs no node for each.
                tables, scale = [self._scaled(table, scale) for table in tables], 1.0
            settings = {"num_heads": heads.count, "interleaved": int(rotation.is_interleaved)}
            value = self._add("RotaryEmbedding", value, *tables, rotary_embedding_dim=rotation.width, **settings)
        return self._scaled(value, scale)

    def _apart(self, joined: ir.Value, heads: Heads) -> ir.Value:
        shaped = self._add("Reshape", joined, np.array([0, 0, *heads.places.shape]))
        return self._add("Transpose", shaped, perm=[0, 2, 1, 3])

    def _angles(self, table: ir.Value, rotation: Rotation, tokens: Size) -> ir.Value:
        """As [batch, tokens, pairs]. Every layer writes the same nodes, which are then shared."""
        columns, runs = rotation.columns, self._match.runs
        rows = tuple(math.prod(self._probe.shape(table, run)[:-1]) for run in runs)
        bounds = (columns.start, columns.stop, -1, columns.step or 1)
        halved = self._add("Slice", table, *(np.array([each]) for each in bounds))
        shape = self._add("Concat", np.array([-1]), tokens.value, np.array([rotation.width // 2]), axis=0)
        shaped = self._add("Reshape", halved, shape)
        if rows != tokens.signature:
            return shaped
        return self._add("Expand", shaped, self._add("Concat", self._batch.value, np.array([1, 1]), axis=0))

    def _by_head(self, mask: ir.Value) -> ir.Value:
        """Some models keep the batch and the heads on one axis."""
        shape = self._probe.shape(mask, self._match.runs[-1])
        if len(shape) != 3 or shape[0] == 1:
            return mask
        widened = self._add("Unsqueeze", mask, np.array([0]))
        return self._add("Reshape", widened, np.array([-1, self._match.queries.count, 0, 0]))

    def _mask(self) -> ir.Value | None:
        scores, runs = self._match.scores, self._match.runs
        terms = list(map(self._by_head, scores.addends))
        for where, slot in scores.fills:
            sides = (np.float32(0), input_of(where, 3 - slot))
            terms.append(self._add("Where", self._by_head(input_of(where)), *(sides if slot == 1 else sides[::-1])))
        if not terms:
            return None
        mask = reduce(partial(self._add, "Add"), terms)
        if scores.is_guarded or len(terms) > 1:
            # Older runtimes turn a row of infinities into NaN, which would spread from the padding.
            mask = self._add("Max", mask, _LOWEST)
        given = [*scores.addends, *(input_of(where) for where, _ in scores.fills)]
        shapes = [np.broadcast_shapes(*(self._probe.shape(each, run)[-2:] for each in given)) for run in runs]
        wanted = list(zip(self._tokens.signature, self._total.signature, strict=True))
        if shapes == wanted and max(self._tokens.signature) > 1:
            return mask
        # The kernel broadcasts a mask over the batch and the heads only.
        return self._add("Expand", mask, self._add("Concat", self._tokens.value, self._total.value, axis=0))
