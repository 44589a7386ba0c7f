"""Finds the oldest ONNX Runtime that computes a model correctly.

`make test-runtimes` runs such models on each release that is named here.
"""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from quantkit.graph.nodes import attribute, op, opset_of
from quantkit.graph.operators import microsoft

Version = tuple[int, ...]

# No older release has a build for a Python that quantkit supports, so none has been tried.
_OLDEST_TRIED: Version = (1, 15)
# onnxruntime.ai/docs/reference/compatibility: the first release that reads each later opset, and each IR version.
_BY_OPSET = {20: (1, 17), 21: (1, 18), 22: (1, 21), 23: (1, 23), 24: (1, 24, 1), 25: (1, 24, 1)}
_BY_IR_VERSION = {10: (1, 18), 11: (1, 23), 12: (1, 24, 1), 13: (1, 24, 1)}
# MatMulNBits got accuracy_level, and then 8 bits, in these releases.
_BY_BITS = {4: (1, 17), 8: (1, 22)}
# 1.23 reads opset 23, but has no kernels for its QuantizeLinear and DequantizeLinear.
_QDQ_OF_OPSET_23 = (1, 24, 1)
# 1.23.0 loads an Attention with grouped heads, and computes it wrongly.
_ATTENTION = (1, 23, 1)
# Older releases apply the soft cap after the mask, which undoes the mask.
_CAPPED_ATTENTION = (1, 27)
# Fusion notes this on a graph, since a mask's shape does not show in the file. Older releases refuse such a mask.
MASKS_EACH_GROUPED_HEAD = "quantkit.masks_each_grouped_head"
_MASK_FOR_EACH_GROUPED_HEAD = (1, 25)


def oldest_runtime(models: Iterable[ir.Model]) -> str | None:
    """Return the oldest release that runs all these models, or None if one is newer than these tables."""
    needs = [_OLDEST_TRIED]
    for model in models:
        if opset_of(model) > max(_BY_OPSET) or model.ir_version > max(_BY_IR_VERSION):
            return None
        needs.append(_BY_OPSET.get(opset_of(model), _OLDEST_TRIED))
        needs.append(_BY_IR_VERSION.get(model.ir_version, _OLDEST_TRIED))
        needs.extend(_needs_of_operators(model))
    return ".".join(map(str, max(needs)))


def _needs_of_operators(model: ir.Model) -> Iterator[Version]:
    """Yield the first release that supports each operator that needs more than the model's opset does."""
    if model.graph.meta.get(MASKS_EACH_GROUPED_HEAD):
        yield _MASK_FOR_EACH_GROUPED_HEAD
    for node in model.graph.all_nodes():
        if op(node) == microsoft("MatMulNBits"):
            yield _BY_BITS.get(attribute(node, "bits"), max(_BY_BITS.values()))
        elif op(node) in ("QuantizeLinear", "DequantizeLinear") and not node.domain and opset_of(model) >= 23:
            yield _QDQ_OF_OPSET_23
        elif op(node) == "Attention":
            yield _CAPPED_ATTENTION if attribute(node, "softcap") else _ATTENTION
