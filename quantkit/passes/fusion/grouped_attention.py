"""Lowers attention to GroupQueryAttention, which can append to its cache in place, as ONNX Runtime GenAI runs it.

A shared cache is as long as the longest text, so lengths come from the attention mask, and never from the cache.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, hand_on, insert, prune
from quantkit.graph.nodes import attribute, input_of, is_float, name_of, op
from quantkit.graph.operators import MICROSOFT, microsoft
from quantkit.passes.fusion.matching import NoMatch
from quantkit.passes.fusion.operands import OperandWriter
from quantkit.passes.fusion.windows import read_window

_PASTS = slice(3, 5)
_NO_WINDOW = -1


class GroupedAttention:
    def __init__(self, longest_text: int) -> None:
        self._longest_text = longest_text

    def write_layer(self, writer: OperandWriter) -> None:
        layer = writer.layer
        keys, values = layer.keys, layer.values
        if keys.new is None or values.new is None or keys.past is None or values.past is None:
            raise NoMatch("it has attention without a cache")
        window = read_window(writer.editor.model, writer.facts, layer.scoring.masks, self._longest_text)
        writer.release_inner_tensors()
        settings = {
            "num_heads": layer.queries.count,
            "kv_num_heads": keys.read.count,
            "scale": 1.0,
            "softcap": layer.scoring.cap,
            "local_window_size": window or _NO_WINDOW,
        }
        operands = [writer.joined(layer.queries, layer.scale), writer.joined(keys.new), writer.joined(values.new)]
        inputs = [*operands, keys.past, values.past, *_kernel_lengths(writer)]
        node = writer.editor.node("GroupQueryAttention", inputs, layer.name, settings, MICROSOFT, outputs=3)
        insert(writer.anchor, node)
        for old, new in zip((layer.result, keys.read.source, values.read.source), node.outputs, strict=True):
            hand_on(old, new)

    def finish(self, editor: Editor) -> None:
        graph = editor.model.graph
        layers = [node for node in graph if op(node) == microsoft("GroupQueryAttention")]
        caches = {value for value in graph.inputs if is_float(value)}
        if not layers or caches != {value for node in layers for value in node.inputs[_PASTS]}:
            raise NoMatch("its cache is not just the float32 keys and values of attention that quantkit can fuse")
        for layer in layers:
            for cache in (*filter(None, layer.inputs[_PASTS]), *layer.outputs[1:]):
                for reader in [node for node in cache.consumers() if node is not layer]:
                    _answer_from_the_mask(editor, reader)
        prune(editor.model)


def _model_input(editor: Editor, name: str) -> ir.Value:
    return next(value for value in editor.model.graph.inputs if name_of(value) == name)


def _kernel_lengths(writer: OperandWriter) -> list[ir.Value]:
    """Return the place of each text's last token, and the length of the longest text."""
    mask = _model_input(writer.editor, "attention_mask")
    last_places = writer.add("Sub", writer.add("ReduceSum", mask, np.array([1]), keepdims=0), np.array([1]))
    total = writer.add("Squeeze", writer.add("Shape", mask, start=1))
    return [writer.add("Cast", each, to=ir.DataType.INT32) for each in (last_places, total)]


def _answer_from_the_mask(editor: Editor, reader: ir.Node) -> None:
    """Give a node that asks for a cache's shape the number of tokens in it, and not its capacity."""
    if op(reader) != "Shape":
        raise NoMatch(f"a {reader.op_type} node reads its cache")

    def add(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return editor.before(reader, op_type, inputs, "lengths", **attributes)

    cache = input_of(reader)
    length = add("Shape", _model_input(editor, "attention_mask"), start=1)
    if cache.is_graph_input():
        length = add("Sub", length, add("Shape", _model_input(editor, "input_ids"), start=1))
    is_length = editor.constant(np.array([False, False, True, False]), "is_length")
    shape = add("Where", is_length, length, add("Shape", cache))
    asked = np.arange(4)[attribute(reader, "start", 0) : attribute(reader, "end")]
    hand_on(reader.outputs[0], add("Gather", shape, editor.constant(asked, "axes")))
