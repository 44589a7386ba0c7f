"""Writes a layer's masks as the one tensor that a fused kernel adds to the scores.

The masks stay what the model computes, so every padding and every sliding window means what it meant.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.oldest_runtime import MASKS_EACH_GROUPED_HEAD
from quantkit.passes.fusion.operands import OperandWriter
from quantkit.passes.fusion.scores import MaskTerm, may_hide

_LOWEST = np.finfo(np.float32).min
_JUST_UNDER_ONE = np.nextafter(np.float32(1), np.float32(0))


@dataclass(frozen=True)
class KernelMask:
    # [batch, heads, queries, keys], of which the batch and the heads may be 1.
    bias: ir.Value
    # A factor for the layer's result, which is zero where the model gives a wholly masked row zeros.
    row_factor: ir.Value | None


def write_mask(writer: OperandWriter) -> KernelMask | None:
    scoring = writer.layer.scoring
    if not scoring.masks:
        return None
    is_grouped = writer.layer.keys.read.count < writer.layer.queries.count
    if is_grouped and not all(_is_same_for_all_heads(writer, term) for term in scoring.masks):
        writer.editor.model.graph.meta[MASKS_EACH_GROUPED_HEAD] = True
    # Softmax gives a row of the lowest float equal weights. The runtime's kernel takes that value for a sign to give
    # zeros, so it is raised by one step. If it can only be a fill, that needs no pass over a bias for every head.
    computes_lowest = scoring.is_clamped or any(term.fill is None and may_hide(term.tensor) for term in scoring.masks)
    mask = _summed(writer, fill_factor=np.float32(1) if computes_lowest else _JUST_UNDER_ONE)
    if scoring.is_clamped:
        mask = writer.add("Max", mask, _LOWEST)
    row_factor = _row_factor(writer, mask) if scoring.zeroes_empty_rows and not scoring.is_clamped else None
    bias = writer.add("Mul", mask, _JUST_UNDER_ONE) if computes_lowest else mask
    if row_factor is not None:
        # Older runtimes turn a row of -inf into NaN, which no factor would make zero.
        bias = writer.add("Max", bias, _LOWEST)
    if not _covers_all_scores(writer):
        # The kernel broadcasts a mask over the batch and the heads only.
        shape = writer.add("Concat", np.array([1, 1]), writer.query_count.value, writer.key_count.value, axis=0)
        bias = writer.add("Expand", bias, shape)
    return KernelMask(bias, row_factor)


def _summed(writer: OperandWriter, fill_factor: np.float32) -> ir.Value:
    """Apply the masks, in their order, to scores of zero. Each fill is multiplied by `fill_factor`."""
    mask: ir.Value | None = None
    for term in writer.layer.scoring.masks:
        tensor = _by_head(writer, term)
        if term.fill is None:
            mask = tensor if mask is None else writer.add("Add", mask, tensor)
        else:
            kept = np.float32(0) if mask is None else mask
            fill = np.float32(term.fill) * fill_factor
            mask = writer.add("Where", tensor, *((fill, kept) if term.fills_where_true else (kept, fill)))
        if term.factor_after != 1:
            mask = writer.add("Mul", mask, np.float32(term.factor_after))
    assert mask is not None
    return mask


def _is_same_for_all_heads(writer: OperandWriter, term: MaskTerm) -> bool:
    shape = writer.facts.shape_or_none(term.tensor)
    return shape is not None and (len(shape) < 3 or shape[-3] == 1)


def _is_reshaped_by_head(writer: OperandWriter, term: MaskTerm) -> bool:
    return term.has_merged_heads and not _is_same_for_all_heads(writer, term)


def _by_head(writer: OperandWriter, term: MaskTerm) -> ir.Value:
    """Give the batch and the heads an axis each, where a model keeps them on one."""
    if not _is_reshaped_by_head(writer, term):
        return term.tensor
    head_count = writer.layer.queries.count
    shape = writer.facts.shape_or_none(term.tensor) or ()
    if len(shape) == 3 and shape[0] == writer.batch.symbolic * head_count:
        # An Expand would copy the tensor even though it has all its rows.
        whole = writer.add("Unsqueeze", term.tensor, np.array([0]))
    else:
        rows = writer.add("Mul", writer.batch.value, np.array([head_count]))
        whole = writer.add("Expand", term.tensor, writer.add("Concat", np.array([1]), rows, np.array([1, 1]), axis=0))
    return writer.add("Reshape", whole, np.array([-1, head_count, 0, 0]))


def _covers_all_scores(writer: OperandWriter) -> bool:
    wanted = (writer.query_count.symbolic, writer.key_count.symbolic)
    for term in writer.layer.scoring.masks:
        shape = writer.facts.shape_or_none(term.tensor) or ()
        has_four_axes = len(shape) == 4 or _is_reshaped_by_head(writer, term)
        if has_four_axes and shape[-2:] == wanted:
            return True
    return False


def _row_factor(writer: OperandWriter, mask: ir.Value) -> ir.Value:
    """Return 1 for each row that sees some key and 0 for the others, in the layout of the layer's result."""
    layer = writer.layer
    highest = writer.add("ReduceMax", writer.add("Expand", mask, np.ones(4, np.int64)), np.array([-1]))
    is_visible = writer.add("Greater", highest, np.float32(-np.inf))
    factor = writer.add("Transpose", writer.add("Cast", is_visible, to=ir.DataType.FLOAT), perm=[0, 2, 1, 3])
    if not all(_is_same_for_all_heads(writer, term) for term in layer.scoring.masks):
        factor = writer.add("Expand", factor, np.array([layer.queries.count, layer.values.read.width]))
    return writer.add("Reshape", factor, np.array([0, 0, -1]))
