"""Writes the inputs that any fused attention operator takes: its queries, keys and values, and their sizes."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array
from quantkit.graph.editor import Editor
from quantkit.graph.nodes import attribute, input_of, is_constant, op, scalar_of
from quantkit.graph.symbolic.facts import Facts
from quantkit.passes.fusion.heads import Heads, model_input_behind
from quantkit.passes.fusion.layer import AttentionLayer
from quantkit.passes.fusion.rotary import AngleTable, Rotation
from quantkit.passes.fusion.sizes import RunTimeSize, SizeReader

# This marks a Gather that picks some heads' channels out of [batch, tokens, channels].
PICKS_HEADS = "quantkit.picks_heads"


class OperandWriter:
    """Adds nodes for one layer. What several layers write alike is shared afterwards."""

    def __init__(self, editor: Editor, facts: Facts, sizes: SizeReader, layer: AttentionLayer) -> None:
        anchor = layer.result.producer()
        assert anchor is not None
        self.editor = editor
        self.facts = facts
        self.layer = layer
        self.anchor = anchor
        self._sizes = sizes
        self.batch = self._batch_of(layer.queries)
        self.query_count = self._tokens_of(layer.queries)
        self.key_count = self._tokens_of(layer.keys.new or layer.keys.read)
        if past := layer.keys.past:
            past_count = sizes.read(anchor, model_input_behind(past) or past, 2)
            self.key_count = sizes.sum(anchor, past_count, self.key_count)

    def _batch_of(self, heads: Heads) -> RunTimeSize:
        return self._sizes.read(self.anchor, heads.source, heads.batch_axis)

    def _tokens_of(self, heads: Heads) -> RunTimeSize:
        return self._sizes.read(self.anchor, heads.source, heads.token_axis)

    def release_inner_tensors(self) -> None:
        self._sizes.answer_shapes_of(self.layer.inner_tensors, [self.batch, self.query_count, self.key_count])

    def add(self, op_type: str, *inputs: ir.Value | Array | np.generic, **attributes: Any) -> ir.Value:
        name = f"{self.layer.name}_{op_type.lower()}"
        values = [
            each if isinstance(each, ir.Value) else self.editor.constant(each, f"{name}_input") for each in inputs
        ]
        return self.editor.before(self.anchor, op_type, values, name, **attributes)

    def joined(self, heads: Heads, scale: float = 1.0) -> ir.Value:
        """Write heads as [batch, tokens, heads x channels], with this scale in place of their own."""
        value = heads.source
        if heads.axis_order != tuple(range(len(heads.axis_order))):
            value = self.add("Transpose", value, perm=list(heads.axis_order))
        if len(heads.axis_order) > 3:
            value = self.add("Reshape", value, np.array([0, 0, -1]))
        if not heads.is_whole:
            value = self.add("Gather", value, heads.places.ravel(), axis=-1)
            producer = value.producer()
            assert producer is not None
            producer.meta[PICKS_HEADS] = True
        if rotation := heads.rotation:
            tables = [self._angles(heads, rotation, table) for table in (rotation.cos, rotation.sin)]
            if rotation.width == heads.width:
                # All layers share the tables, so there the scale costs no node for each.
                tables = [self._scaled(table, scale) for table in tables]
                scale = 1.0
            settings = {"num_heads": heads.count, "interleaved": int(rotation.is_interleaved)}
            value = self.add("RotaryEmbedding", value, *tables, rotary_embedding_dim=rotation.width, **settings)
        return self._scaled(value, scale)

    def apart(self, joined: ir.Value, heads: Heads) -> ir.Value:
        """Turn [batch, tokens, heads x channels] into [batch, heads, tokens, channels]."""
        by_token = self.add("Reshape", joined, np.array([0, 0, heads.count, heads.width]))
        return self.add("Transpose", by_token, perm=[0, 2, 1, 3])

    def with_one_batch(self, operands: list[ir.Value], rank: int) -> list[ir.Value]:
        """Broadcast the queries, keys and values over each other's batch, which the kernels do not do."""
        layer = self.layer
        own = [layer.queries, layer.keys.new or layer.keys.read, layer.values.new or layer.values.read]
        batches = [self._batch_of(heads) for heads in own]
        expanded = []
        for value, own_batch in zip(operands, batches, strict=True):
            others = {each.symbolic: each.value for each in batches if each.symbolic not in (1, own_batch.symbolic)}
            for batch in others.values():
                value = self.add("Expand", value, self.add("Concat", batch, np.ones(rank - 1, np.int64), axis=0))
            expanded.append(value)
        return expanded

    def _scaled(self, value: ir.Value, scale: float) -> ir.Value:
        return value if math.isclose(scale, 1, rel_tol=1e-6) else self.add("Mul", value, np.float32(scale))

    def _angles(self, heads: Heads, rotation: Rotation, table: AngleTable) -> ir.Value:
        """Write a table as [batch, tokens, pairs]."""
        columns = rotation.columns
        whole = self._without_spare_axes(table)
        angles = self._before_doubling(whole, columns.stop) if columns.step == 1 else None
        if angles is None:
            bounds = (np.array([each]) for each in (columns.start, columns.stop, -1, columns.step))
            angles = self.add("Slice", whole, *bounds)
        if table.batch_axis is not None and table.token_axis is None:
            angles = self.add("Unsqueeze", angles, np.array([1]))
        # The table has this width already. OpenVINO compiles a RotaryEmbedding only if the graph states it.
        pairs = np.array([rotation.width // 2])
        shape = self.add("Concat", self._batch_of(heads).value, self._tokens_of(heads).value, pairs, axis=0)
        return self.add("Expand", angles, shape)

    def _before_doubling(self, table: ir.Value, width: int) -> ir.Value | None:
        """Compute the first columns of a table such as `cos(concat(angles, angles))` alone, if it has that form."""
        node = table.producer()
        if node is None:
            return None
        if op(node) == "Concat":
            shape = self.facts.shape_or_none(input_of(node))
            is_first_part = shape and shape[-1] == width and attribute(node, "axis") in (-1, len(shape) - 1)
            return input_of(node) if is_first_part else None
        is_scaling = op(node) == "Mul" and scalar_of(node.inputs[1]) is not None
        if op(node) not in ("Cos", "Sin", "Cast") and not is_scaling:
            return None
        part = self._before_doubling(input_of(node), width)
        if part is None:
            return None
        return self.add(node.op_type, part, *filter(None, node.inputs[1:]), **node.attributes)

    def _without_spare_axes(self, table: AngleTable) -> ir.Value:
        rank = len(self.facts.shape(table.value))
        spare_axes = [axis for axis in range(rank - 1) if axis not in (table.batch_axis, table.token_axis)]
        if table.batch_axis is None and table.token_axis:
            # The first axis has the size 1, and broadcasts over the batch.
            spare_axes.remove(0)
        if not spare_axes:
            return table.value
        producer = table.value.producer()
        is_unsqueezed = producer is not None and op(producer) == "Unsqueeze" and is_constant(producer.inputs[1])
        if producer is not None and is_unsqueezed and self.facts.integers(producer.inputs[1]) == spare_axes:
            return input_of(producer)
        return self.add("Squeeze", table.value, np.array(spare_axes))
