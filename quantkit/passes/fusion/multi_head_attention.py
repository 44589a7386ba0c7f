"""Lowers attention to ONNX Runtime's own MultiHeadAttention, which all of its providers run.

On a CPU it is the faster operator only without a mask and a cache. It then works on blocks of scores that stay in the
processor's cache, and never holds all of them.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, hand_on, insert
from quantkit.graph.operators import MICROSOFT
from quantkit.passes.fusion.heads import Heads
from quantkit.passes.fusion.layer import AttentionLayer, KeysOrValues
from quantkit.passes.fusion.masks import write_mask
from quantkit.passes.fusion.matching import NoMatch
from quantkit.passes.fusion.operands import OperandWriter
from quantkit.passes.fusion.standard_attention import StandardAttention

# Beside the standard operator, it is a fifth slower on 32 keys, as fast on 128, and a sixth faster on 1,500.
_FEWEST_KEYS = 256


class MultiHeadAttention:
    """This lowering takes any mask and cache. The operator has no grouped heads, so shared heads are repeated."""

    def write_layer(self, writer: OperandWriter) -> None:
        layer = writer.layer
        if layer.scoring.cap:
            raise NoMatch("MultiHeadAttention cannot cap its scores")
        if not layer.scale:
            raise NoMatch("MultiHeadAttention takes a scale of zero for its default")
        writer.release_inner_tensors()
        mask = write_mask(writer)
        bias = _with_four_axes(writer, mask.bias) if mask else None
        sides = (layer.keys, layer.values)
        pasts = [side.past for side in sides if side.past is not None]
        queries = writer.joined(layer.queries)
        if _is_grouped(layer) or any(side.is_given for side in sides):
            operands = _operands_by_head(writer, queries)
            pasts = []
        else:
            by_token = [writer.joined(side.new or side.read) for side in sides]
            operands = writer.with_one_batch([queries, *by_token], rank=3)
        # The two inputs that stay empty are the projections' bias, and a mask of padding alone.
        inputs = [*operands, None, None, bias, *pasts]
        settings = {"num_heads": layer.queries.count, "scale": layer.scale}
        node = writer.editor.node("MultiHeadAttention", inputs, layer.name, settings, MICROSOFT, 1 + len(pasts))
        context = insert(writer.anchor, node)
        # ONNX's shape inference does not know the operator. A Reshape that changes nothing tells it the rank again,
        # by which later layers are seen to read tokens or not.
        context.type = layer.result.type or ir.TensorType(ir.DataType.FLOAT)
        result = writer.add("Reshape", context, np.array([0, 0, layer.queries.count * layer.values.read.width]))
        for side, present in zip(sides, node.outputs[1:], strict=False):
            hand_on(side.read.source, present)
        if mask and mask.row_factor:
            result = writer.add("Mul", result, mask.row_factor)
        hand_on(layer.result, result)

    def finish(self, editor: Editor) -> None:
        """Each layer is complete by itself."""


class FastestOnCpu:
    """This lowering gives each layer whichever of the two operators a CPU runs faster."""

    def write_layer(self, writer: OperandWriter) -> None:
        lowering = MultiHeadAttention() if _runs_in_blocks(writer) else StandardAttention()
        lowering.write_layer(writer)

    def finish(self, editor: Editor) -> None:
        """Each layer is complete by itself."""


def _runs_in_blocks(writer: OperandWriter) -> bool:
    """Return whether the layer would get the CPU kernel that works in blocks, and may be long enough to gain by it."""
    layer = writer.layer
    if layer.scoring.masks or layer.scoring.cap or not layer.scale or _is_grouped(layer):
        return False
    if any(side.past is not None or side.is_given for side in (layer.keys, layer.values)):
        return False
    key_count = writer.key_count.symbolic
    return not isinstance(key_count, int) or key_count >= _FEWEST_KEYS


def _is_grouped(layer: AttentionLayer) -> bool:
    return layer.keys.read.count < layer.queries.count


def _with_four_axes(writer: OperandWriter, bias: ir.Value) -> ir.Value:
    """Give a mask all of [batch, heads, queries, keys], where it may lack the leading axes."""
    return writer.add("Expand", bias, np.ones(4, np.int64))


def _operands_by_head(writer: OperandWriter, queries: ir.Value) -> Sequence[ir.Value]:
    """Return the queries by token, and all the keys and values as [batch, heads, tokens, channels]."""
    layer = writer.layer
    by_head = [_repeated(writer, all_tokens(writer, side), side.read) for side in (layer.keys, layer.values)]
    # An axis is added for the time of the broadcast, so that the three have one rank.
    axis = np.array([1])
    lifted = writer.add("Unsqueeze", queries, axis)
    broadcast, *by_head = writer.with_one_batch([lifted, *by_head], rank=4)
    if broadcast is not lifted:
        queries = writer.add("Squeeze", broadcast, axis)
    return [queries, *by_head]


def all_tokens(writer: OperandWriter, side: KeysOrValues) -> ir.Value:
    """Write the cached and the new tokens as [batch, heads, tokens, channels], and put out any cache from there."""
    if side.new is None:
        return side.read.source if side.is_given else writer.apart(writer.joined(side.read), side.read)
    tokens = writer.apart(writer.joined(side.new), side.new)
    if side.past is not None:
        tokens = writer.add("Concat", side.past, tokens, axis=2)
    hand_on(side.read.source, tokens)
    return tokens


def _repeated(writer: OperandWriter, by_head: ir.Value, heads: Heads) -> ir.Value:
    """Repeat each head once for every query head of its group."""
    group = writer.layer.queries.count // heads.count
    if group == 1:
        return by_head
    return writer.add("Gather", by_head, np.arange(heads.count).repeat(group), axis=1)
