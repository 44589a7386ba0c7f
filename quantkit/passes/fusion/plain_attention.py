"""Lowers attention to two products and a Softmax, for a provider whose fused operator cannot be trusted.

The layer still gains what fusion finds: one operator for each rotary embedding, one mask for all the layers, and
keys and values that are not repeated for each head of their group.
"""

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor, hand_on
from quantkit.passes.fusion.masks import write_mask
from quantkit.passes.fusion.multi_head_attention import all_tokens
from quantkit.passes.fusion.operands import OperandWriter


class PlainAttention:
    """This lowering takes any mask, cache and soft cap, and writes no attention operator."""

    def write_layer(self, writer: OperandWriter) -> None:
        layer = writer.layer
        head_count = layer.queries.count
        shared_count = layer.keys.read.count
        writer.release_inner_tensors()
        mask = write_mask(writer)
        # The queries carry the scale, so that a product in float16 stays small.
        queries = writer.apart(writer.joined(layer.queries, layer.scale), layer.queries)
        keys = writer.add("Transpose", all_tokens(writer, layer.keys), perm=[0, 1, 3, 2])
        values = all_tokens(writer, layer.values)

        def regrouped(tensor: ir.Value, heads: int) -> ir.Value:
            """Move rows between the axes of heads and tokens. The heads of a group are one long run of queries."""
            if head_count == shared_count:
                return tensor
            return writer.add("Reshape", tensor, np.array([0, heads, -1, 0]))

        scores = regrouped(writer.add("MatMul", regrouped(queries, shared_count), keys), head_count)
        if layer.scoring.cap:
            cap = np.float32(layer.scoring.cap)
            scores = writer.add("Mul", writer.add("Tanh", writer.add("Div", scores, cap)), cap)
        if mask:
            scores = writer.add("Add", scores, mask.bias)
        probabilities = writer.add("Softmax", scores, axis=-1)
        context = regrouped(writer.add("MatMul", regrouped(probabilities, shared_count), values), head_count)
        by_token = writer.add("Transpose", context, perm=[0, 2, 1, 3])
        result = writer.add("Reshape", by_token, np.array([0, 0, head_count * layer.values.read.width]))
        if mask and mask.row_factor:
            result = writer.add("Mul", result, mask.row_factor)
        hand_on(layer.result, result)

    def finish(self, editor: Editor) -> None:
        """Each layer is complete by itself."""
