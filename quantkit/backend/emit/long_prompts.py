"""This module makes causal attention take a long prompt one piece at a time.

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
from quantkit.graph.nodes import attribute, input_of, name_of, op
from quantkit.graph.operators import microsoft
from quantkit.passes.fusion.standard_attention import MASK, is_masked_with_cache

# Eight pieces are a tenth quicker on 1,000 tokens, and make the model slower to load.
_PIECES = 4
# On fewer tokens, the copies cost what the pieces save.
_FEWEST_TOKENS = 256
# This is the mildest mask that exporters write. Softmax gives such a score exactly nothing.
_HIDDEN = -1e4


@dataclass(frozen=True)
class _Cuts:
    """These tensors say, at run time, how a prompt is cut into pieces."""

    # This is true if the prompt is long, and the mask hides all that the pieces leave out.
    applies: ir.Value
    # These give each piece's number of tokens, and its part of the mask.
    lengths: ir.Value
    masks: Sequence[ir.Value]


def split_long_prompts(model: ir.Model) -> None:
    """Replace each Attention node of a decoder by an If that runs it in pieces when the prompt is long."""
    layers = [node for node in model.graph if op(node) == "Attention"]
    # A decoder that also attends to an encoder starts from a few tokens.
    if not all(map(is_masked_with_cache, layers)):
        return
    # 4-bit weights are chosen for their quick steps, of which the Ifs would take about a twentieth.
    if any(op(node) == microsoft("MatMulNBits") and attribute(node, "bits") == 4 for node in model.graph):
        return
    writer = _Writer(Editor(model))
    cuts: dict[ir.Value, _Cuts] = {}
    for node in layers:
        mask = input_of(node, MASK)
        if mask not in cuts:
            cuts[mask] = writer.cuts(mask, node)
        writer.branch(node, cuts[mask])


class _Writer:
    """The writer adds the If nodes and their bodies. An anchor is a node to write before, or a body to append to."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor

    def cuts(self, mask: ir.Value, anchor: ir.Node) -> _Cuts:
        """Write the nodes that cut a mask into pieces if the prompt is long. Layers that share the mask share them."""
        tokens = self._add(anchor, "Shape", mask, start=-2, end=-1)
        is_long = self._add(anchor, "Greater", tokens, np.array([_FEWEST_TOKENS - 1]))
        long = self._body()
        short = self._body()
        long.outputs.extend(self._cut(long, mask, tokens))
        # Both branches need the same outputs, although a short prompt uses only the first.
        # OpenVINO compiles an If only if they have the same ranks too, and are not empty.
        unused_masks = [np.zeros((1, 1, 1, 1), np.float32)] * _PIECES
        placeholders = (np.array(False), np.zeros(_PIECES, np.int64), *unused_masks)
        for placeholder in placeholders:
            short.outputs.append(self._add(short, "Constant", value=ir.Tensor(placeholder)))
        for body in (long, short):
            for value, placeholder in zip(body.outputs, placeholders, strict=True):
                value.type = ir.TensorType(ir.DataType.from_numpy(placeholder.dtype))
        applies, lengths, *masks = self._add_if(anchor, is_long, long, short)
        return _Cuts(applies, lengths, masks)

    def _cut(self, body: ir.Graph, mask: ir.Value, tokens: ir.Value) -> list[ir.Value]:
        """Write the body that cuts the mask evenly along its queries, and return the tensors of `_Cuts` in order."""
        multiples = self._add(body, "Mul", tokens, np.arange(_PIECES + 1))
        offsets = self._add(body, "Div", multiples, np.array(_PIECES))
        bounds = self._add_node(body, "Split", [offsets], _PIECES + 1, num_outputs=_PIECES + 1)
        all_keys = self._add(body, "Shape", mask, start=-1)
        cached_keys = self._add(body, "Sub", all_keys, tokens)
        lengths = []
        masks = []
        left_out_peaks = []
        for start, stop in pairwise(bounds):
            lengths.append(self._add(body, "Sub", stop, start))
            rows = self._add(body, "Slice", mask, start, stop, np.array([-2]))
            visible_keys = self._add(body, "Add", cached_keys, stop)
            masks.append(self._add(body, "Slice", rows, np.array([0]), visible_keys, np.array([-1])))
            if stop is not bounds[-1]:
                left_out = self._add(body, "Slice", rows, visible_keys, all_keys, np.array([-1]))
                left_out_peaks.append(self._add(body, "ReduceMax", left_out, keepdims=0))
        highest_left_out = self._add(body, "Max", *left_out_peaks)
        # A row that is wholly masked, as padding is, spreads its attention over the later tokens too.
        row_peaks = self._add(body, "ReduceMax", mask, np.array([-1]))
        lowest_peak = self._add(body, "ReduceMin", row_peaks, keepdims=0)
        gap = self._add(body, "Sub", highest_left_out, lowest_peak)
        is_hidden = self._add(body, "LessOrEqual", gap, np.array(_HIDDEN, np.float32))
        return [is_hidden, self._add(body, "Concat", *lengths, axis=0), *masks]

    def branch(self, node: ir.Node, cuts: _Cuts) -> None:
        """Replace an Attention node by an If that runs it either on the pieces in turn or on the whole prompt."""
        attributes = dict(node.attributes)
        in_pieces = self._body()
        whole = self._body()
        split_inputs = []
        for value in node.inputs[:MASK]:
            split_inputs.append(self._add_node(in_pieces, "Split", [value, cuts.lengths], _PIECES, axis=1))
        results = []
        # Each piece extends the cache that the next one reads.
        cache = node.inputs[MASK + 1 :]
        for queries, keys, values, mask in zip(*split_inputs, cuts.masks, strict=True):
            inputs = [queries, keys, values, mask, *cache]
            result, *cache = self._add_node(in_pieces, "Attention", inputs, 3, **attributes)
            results.append(result)
        joined = self._add(in_pieces, "Concat", *results, axis=1)
        in_pieces.outputs.extend([joined, *filter(None, cache)])
        whole.outputs.extend(self._add_node(whole, "Attention", node.inputs, 3, **attributes))
        for output in (*in_pieces.outputs, *whole.outputs):
            output.type = ir.TensorType(ir.DataType.FLOAT)
        outputs = self._add_if(node, cuts.applies, in_pieces, whole)
        for old, new in zip(node.outputs, outputs, strict=True):
            hand_on(old, new)
        whole[0].name = name_of(node)
        remove(node)

    def _body(self) -> ir.Graph:
        return ir.Graph([], [], nodes=[], name=self._editor.node_names.fresh("prompt"))

    def _add_if(self, anchor: ir.Node, condition: ir.Value, then: ir.Graph, other: ir.Graph) -> Sequence[ir.Value]:
        return self._add_node(anchor, "If", [condition], len(then.outputs), then_branch=then, else_branch=other)

    def _add(self, anchor: ir.Node | ir.Graph, op_type: str, *inputs: ir.Value | Array, **attributes: Any) -> ir.Value:
        """Add a node that has one output, and return that. Arrays among the inputs become constants."""
        values = [part if isinstance(part, ir.Value) else self._editor.constant(part, "prompt") for part in inputs]
        return self._add_node(anchor, op_type, values, 1, **attributes)[0]

    def _add_node(
        self,
        anchor: ir.Node | ir.Graph,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        outputs: int,
        **attributes: Any,
    ) -> Sequence[ir.Value]:
        """Add a node that has this many outputs, and return them."""
        node = self._editor.node(op_type, inputs, f"prompt_{op_type.lower()}", attributes, outputs=outputs)
        insert(anchor, node)
        return node.outputs
