"""Lowers attention to opset 23's Attention operator."""

from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, hand_on, insert
from quantkit.passes.fusion.masks import write_mask
from quantkit.passes.fusion.operands import OperandWriter

# The node's inputs are the queries, keys and values, then the mask, and then the cache's keys and values.
MASK = 3
# Marks a node that was written here with a mask and a cache. A model's own Attention may have any other form.
_MASKED_WITH_CACHE = "quantkit.masked_with_cache"


def is_masked_with_cache(node: ir.Node) -> bool:
    return bool(node.meta.get(_MASKED_WITH_CACHE))


class StandardAttention:
    def write_layer(self, writer: OperandWriter) -> None:
        layer = writer.layer
        writer.release_inner_tensors()
        # The runtime's quick product for a single token takes no scale, so a decoder's queries carry it.
        decodes = layer.keys.past is not None or layer.keys.is_given
        queries = writer.joined(layer.queries, layer.scale if decodes else 1.0)
        settings: dict[str, Any] = {"scale": 1.0 if decodes else layer.scale}
        if layer.scoring.cap:
            settings["softcap"] = layer.scoring.cap
        mask = write_mask(writer)
        bias = mask.bias if mask else None
        if layer.keys.is_given and layer.values.is_given:
            result = _attend_by_head(writer, queries, bias, settings)
        else:
            result = _attend_by_token(writer, queries, bias, settings)
        if mask and mask.row_factor:
            result = writer.add("Mul", result, mask.row_factor)
        hand_on(layer.result, result)

    def finish(self, editor: Editor) -> None:
        """Each layer is complete by itself."""


def _attend_by_token(
    writer: OperandWriter, queries: ir.Value, bias: ir.Value | None, settings: dict[str, Any]
) -> ir.Value:
    """Use the form that takes [batch, tokens, heads x channels], and appends to any cache."""
    layer = writer.layer
    sides = (layer.keys, layer.values)
    operands = writer.with_one_batch([queries, *(writer.joined(side.new or side.read) for side in sides)], rank=3)
    pasts = [side.past for side in sides if side.past is not None]
    settings = settings | {"q_num_heads": layer.queries.count, "kv_num_heads": layer.keys.read.count}
    node = writer.editor.node("Attention", [*operands, bias, *pasts], layer.name, settings, outputs=1 + len(pasts))
    node.meta[_MASKED_WITH_CACHE] = bias is not None and bool(pasts)
    insert(writer.anchor, node)
    for side, present in zip(sides, node.outputs[1:], strict=False):
        hand_on(side.read.source, present)
    return node.outputs[0]


def _attend_by_head(
    writer: OperandWriter, queries: ir.Value, bias: ir.Value | None, settings: dict[str, Any]
) -> ir.Value:
    """Use the form that takes [batch, heads, tokens, channels], in which the keys and values exist already."""
    layer = writer.layer
    operands = [writer.apart(queries, layer.queries)]
    for side in (layer.keys, layer.values):
        if side.new is None:
            operands.append(side.read.source)
        else:
            operands.append(writer.apart(writer.joined(side.new), side.new))
            hand_on(side.read.source, operands[-1])
    operands = writer.with_one_batch(operands, rank=4)
    context = writer.add("Attention", *operands, *([] if bias is None else [bias]), **settings)
    width = layer.queries.count * layer.values.read.width
    return writer.add("Reshape", writer.add("Transpose", context, perm=[0, 2, 1, 3]), np.array([0, 0, width]))
