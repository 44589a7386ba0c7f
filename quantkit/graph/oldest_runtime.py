"""The oldest ONNX Runtime that loads a model, from its opset, its IR version and the runtime's own operators."""

from collections.abc import Iterable

import onnx_ir as ir

from quantkit.graph.nodes import attribute, op, opset_of
from quantkit.graph.operators import microsoft

# onnxruntime.ai/docs/reference/compatibility: the first release that reads each opset, and each IR version.
_BY_OPSET = {13: 6, 14: 8, 15: 9, 16: 11, 17: 12, 18: 14, 19: 15, 20: 17, 21: 18, 22: 21, 23: 23, 24: 23, 25: 24}
_BY_IR = {7: 6, 8: 9, 9: 15, 10: 18, 11: 23, 12: 24, 13: 24}
# MatMulNBits got accuracy_level, and then 8 bits, in these releases.
_BY_BITS = {4: 17, 8: 22}


def oldest_runtime(models: Iterable[ir.Model]) -> str | None:
    """None where a model is newer than these tables."""
    needs: list[int | None] = []
    for model in models:
        needs += [_BY_OPSET.get(max(opset_of(model), 13)), _BY_IR.get(model.ir_version)]
        blocks = (node for node in model.graph.all_nodes() if op(node) == microsoft("MatMulNBits"))
        needs += [_BY_BITS.get(attribute(node, "bits")) for node in blocks]
    return None if None in needs else f"1.{max(filter(None, needs))}"
