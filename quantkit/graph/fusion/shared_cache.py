"""Fused attention as GroupQueryAttention, which can append to its cache in place, as ONNX Runtime GenAI runs it.

A shared cache is as long as the longest text, so lengths come from the attention mask, and never from the cache.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.attention import MASKING
from quantkit.graph.editor import Editor, hand_on, prune, replace
from quantkit.graph.fusion.attention import MASK, has_cache
from quantkit.graph.fusion.fuse import FusionFailure, FusionTrial, require_same
from quantkit.graph.nodes import attribute, input_of, name_of, op
from quantkit.graph.operators import MICROSOFT
from quantkit.graph.taps import Taps
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Settings


def with_shared_cache(fused: ir.Model, trials: Sequence[FusionTrial], runtime: Runtime, label: str) -> ir.Model:
    """A copy that has been seen to compute the same."""
    model = fused.clone()
    layers = [node for node in model.graph if op(node) == "Attention" and has_cache(node)]
    caches = {value for value in model.graph.inputs if name_of(value).startswith("past")}
    if not layers or caches != {value for node in layers for value in node.inputs[MASK + 1 :]}:
        raise FusionFailure("its cache is not just the float32 keys and values of attention that quantkit can fuse")
    # GenAI pads in its own way.
    trials = [trial for trial in trials if trial.feed["attention_mask"].all()]
    masks = [name_of(input_of(node, MASK)) for node in layers]
    taps = Taps(fused, list(dict.fromkeys(masks)), runtime, label, Settings("none", arena=False))
    seen = taps.run(max(trials, key=lambda trial: trial.feed["attention_mask"].size).feed)
    editor = Editor(model)
    lengths = _Lengths(editor)
    for node, mask in zip(layers, masks, strict=True):
        replace(node, _grouped(editor, node, lengths, _window(seen[mask][0])))
    prune(model)
    lengths.relieve_caches()
    prune(model)
    outputs = [name_of(value) for value in model.graph.outputs]
    require_same(lambda feed: taps.outputs(feed, outputs), model, trials, runtime)
    return model


def _window(mask: Array) -> int:
    """How many tokens the last one sees, or -1 for all."""
    last = mask[..., -1, :]
    if last[last > MASKING].any():
        raise FusionFailure("its attention adds a bias to the scores")
    visible = int((last > MASKING).sum(-1).max())
    return visible if visible < last.shape[-1] else -1


class _Lengths:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._first = editor.model.graph[0]
        given = {name_of(value): value for value in editor.model.graph.inputs}
        mask, one = given["attention_mask"], editor.constant(np.array([1]), "one")
        self._total = self._add("Shape", mask, start=1)
        self._past = self._add("Sub", self._total, self._add("Shape", given["input_ids"], start=1))
        last = self._add("Sub", self._add("ReduceSum", mask, one, keepdims=0), one)
        # As the kernel takes them: the place of each text's last token, and the length of the longest.
        self.inputs = [
            self._add("Cast", each, to=ir.DataType.INT32) for each in (last, self._add("Squeeze", self._total))
        ]

    def _add(self, kind: str, *inputs: ir.Value, **settings: int) -> ir.Value:
        return self._editor.before(self._first, kind, inputs, "lengths", **settings)

    def relieve_caches(self) -> None:
        for layer in [node for node in self._editor.model.graph if node.op_type == "GroupQueryAttention"]:
            for value in (*filter(None, layer.inputs[3:5]), *layer.outputs[1:]):
                for reader in [each for each in value.consumers() if each is not layer]:
                    self._answer(reader, self._past if value.is_graph_input() else self._total)

    def _answer(self, reader: ir.Node, length: ir.Value) -> None:
        if op(reader) != "Shape":
            raise FusionFailure(f"a {reader.op_type} node reads its cache")
        source, editor = input_of(reader), self._editor
        whole = editor.before(reader, "Shape", [source], "lengths")
        is_length = editor.constant(np.array([False, False, True, False]), "is_length")
        true = editor.before(reader, "Where", [is_length, length, whole], "lengths")
        asked = np.arange(4)[attribute(reader, "start", 0) : attribute(reader, "end")]
        hand_on(reader.outputs[0], editor.before(reader, "Gather", [true, editor.constant(asked, "axes")], "lengths"))


def _grouped(editor: Editor, node: ir.Node, lengths: _Lengths, window: int) -> ir.Node:
    settings = {
        "num_heads": attribute(node, "q_num_heads"),
        "kv_num_heads": attribute(node, "kv_num_heads"),
        "scale": attribute(node, "scale"),
        "softcap": attribute(node, "softcap", 0.0),
        "local_window_size": window,
    }
    inputs = [*node.inputs[:MASK], *node.inputs[MASK + 1 :], *lengths.inputs]
    return editor.node("GroupQueryAttention", inputs, name_of(node), settings, MICROSOFT, outputs=3)
