"""Causal attention on a long prompt, a piece of the prompt at a time.

The kernel scores every token against every other, and then masks half of that. A piece needs only the tokens up to its
own end, so pieces take about half the time and a quarter of the memory. The graph itself looks at the mask, and takes
the prompt whole unless all that the pieces leave out is hidden.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.editor import Editor, hand_on, insert, remove
from quantkit.graph.nodes import input_of, name_of, op
from quantkit.passes.fusion.standard_attention import MASK, is_masked_with_cache

# Eight are a tenth quicker on 1,000 tokens, and make the model slower to load.
_PIECES = 4
# On fewer, the copies cost what the pieces save.
_FEWEST_TOKENS = 256
# The mildest mask that exporters write. Softmax gives such a score exactly nothing.
_HIDDEN = -1e4


@dataclass(frozen=True)
class _Cuts:
    applies: ir.Value
    lengths: ir.Value
    masks: Sequence[ir.Value]


def split_long_prompts(model: ir.Model) -> None:
    layers = [node for node in model.graph if op(node) == "Attention"]
    # A decoder that also attends to an encoder starts from a few tokens.
    if not all(map(is_masked_with_cache, layers)):
        return
    writer = _Writer(Editor(model))
    cuts: dict[ir.Value, _Cuts] = {}
    for node in layers:
        mask = input_of(node, MASK)
        if mask not in cuts:
            cuts[mask] = writer.cuts(mask, node)
        writer.branch(node, cuts[mask])


class _Writer:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor

    def cuts(self, mask: ir.Value, anchor: ir.Node) -> _Cuts:
        """Made once for all the layers that share a mask."""
        tokens = self._add(anchor, "Shape", mask, start=-2, end=-1)
        is_long = self._add(anchor, "Greater", tokens, np.array([_FEWEST_TOKENS - 1]))
        long, short = self._body(), self._body()
        long.outputs.extend(self._cut(long, mask, tokens))
        unused = (np.array(False), np.zeros(_PIECES, np.int64), *[np.zeros(0, np.float32)] * _PIECES)
        short.outputs.extend(self._add(short, "Constant", value=ir.Tensor(each)) for each in unused)
        for body in (long, short):
            for value, like in zip(body.outputs, unused, strict=True):
                value.type = ir.TensorType(ir.DataType.from_numpy(like.dtype))
        applies, lengths, *masks = self._choose(anchor, is_long, long, short)
        return _Cuts(applies, lengths, masks)

    def _cut(self, body: ir.Graph, mask: ir.Value, tokens: ir.Value) -> list[ir.Value]:
        shares = self._add(body, "Mul", tokens, np.arange(_PIECES + 1))
        places = self._add(body, "Div", shares, np.array(_PIECES))
        bounds = self._several(body, "Split", [places], _PIECES + 1, num_outputs=_PIECES + 1)
        total = self._add(body, "Shape", mask, start=-1)
        past = self._add(body, "Sub", total, tokens)
        lengths, masks, left_out = [], [], []
        for start, stop in pairwise(bounds):
            lengths.append(self._add(body, "Sub", stop, start))
            rows = self._add(body, "Slice", mask, start, stop, np.array([-2]))
            seen = self._add(body, "Add", past, stop)
            masks.append(self._add(body, "Slice", rows, np.array([0]), seen, np.array([-1])))
            if stop is not bounds[-1]:
                later = self._add(body, "Slice", rows, seen, total, np.array([-1]))
                left_out.append(self._add(body, "ReduceMax", later, keepdims=0))
        highest = self._add(body, "Max", *left_out)
        # A row that is wholly masked, as padding is, spreads its attention over the later tokens too.
        lowest_peak = self._add(body, "ReduceMin", self._add(body, "ReduceMax", mask, np.array([-1])), keepdims=0)
        gap = self._add(body, "Sub", highest, lowest_peak)
        is_hidden = self._add(body, "LessOrEqual", gap, np.array(_HIDDEN, np.float32))
        return [is_hidden, self._add(body, "Concat", *lengths, axis=0), *masks]

    def branch(self, node: ir.Node, cuts: _Cuts) -> None:
        settings = dict(node.attributes)
        in_pieces, whole = self._body(), self._body()
        pieces = [
            self._several(in_pieces, "Split", [each, cuts.lengths], _PIECES, axis=1) for each in node.inputs[:MASK]
        ]
        results, cache = [], node.inputs[MASK + 1 :]
        for *own, mask in zip(*pieces, cuts.masks, strict=True):
            result, *cache = self._several(in_pieces, "Attention", [*own, mask, *cache], 3, **settings)
            results.append(result)
        in_pieces.outputs.extend([self._add(in_pieces, "Concat", *results, axis=1), *filter(None, cache)])
        whole.outputs.extend(self._several(whole, "Attention", node.inputs, 3, **settings))
        for value in (*in_pieces.outputs, *whole.outputs):
            value.type = ir.TensorType(ir.DataType.FLOAT)
        for old, new in zip(node.outputs, self._choose(node, cuts.applies, in_pieces, whole), strict=True):
            hand_on(old, new)
        whole[0].name = name_of(node)
        remove(node)

    def _body(self) -> ir.Graph:
        return ir.Graph([], [], nodes=[], name=self._editor.node_names.fresh("prompt"))

    def _choose(self, anchor: ir.Node, condition: ir.Value, then: ir.Graph, other: ir.Graph) -> Sequence[ir.Value]:
        return self._several(anchor, "If", [condition], len(then.outputs), then_branch=then, else_branch=other)

    def _add(self, anchor: ir.Node | ir.Graph, kind: str, *inputs: ir.Value | Array, **settings: Any) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self._editor.constant(each, "prompt") for each in inputs]
        return self._several(anchor, kind, values, 1, **settings)[0]

    def _several(
        self, anchor: ir.Node | ir.Graph, kind: str, inputs: Sequence[ir.Value | None], count: int, **settings: Any
    ) -> Sequence[ir.Value]:
        node = self._editor.node(kind, inputs, f"prompt_{kind.lower()}", settings, outputs=count)
        insert(anchor, node)
        return node.outputs
