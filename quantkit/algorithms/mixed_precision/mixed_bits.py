"""Which layers of a 4-bit model keep 8 bits."""

import math

import numpy as np
import onnx_ir as ir

from quantkit.backend.draft import Draft
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.precision import Reason
from quantkit.graph.nodes import dims, name_of
from quantkit.numerics.blocks import quantize_blocks

# Of the block-wise weights. That makes the model about a tenth larger.
_SHARE = 0.17
# A ranking needs only this many rows of the weights, and four times as many of the input.
_TELLING_ROWS = 256


def sensitive_layers(draft: Draft) -> dict[str, Choice]:
    """Those whose output plain rounding disturbs most, for each of their weights."""
    plan, harm = draft.plan, dict[ir.Value, float]()
    layers = [layer for layer in plan.fitted_on_rows() if plan.formats[layer.weight.value].format.type.bits < 8]
    for layer in layers:
        if layer.weight.value in harm or name_of(layer.source) not in draft.rows:
            continue
        rows, form = (
            draft.rows[name_of(layer.source)]().subsample(4 * _TELLING_ROWS),
            plan.formats[layer.weight.value].format,
        )
        matrix = layer.weight.some_rows(_TELLING_ROWS)
        error = quantize_blocks(matrix, form.type.bits, form.block_size).dequantized()[:, : matrix.shape[1]] - matrix
        noise, signal = (float(rows.worth @ np.square(rows.values @ each.T).sum(1)) for each in (error, matrix))
        harm[layer.weight.value] = noise / (signal + 1e-30) / layer.weight.size
    allowance, kept = _SHARE * sum(math.prod(dims(value)) for value in harm), set()
    for value in sorted(harm, key=lambda value: -harm[value]):
        if math.prod(dims(value)) <= allowance:
            kept.add(value)
            allowance -= math.prod(dims(value))
    precision = plan.assignment.default.dynamic if plan.scheme.target.dynamic_ops else None
    return {
        name_of(layer.node): Choice(precision(layer.reads_tokens), Reason.SENSITIVE)
        for layer in layers
        if precision and layer.weight.value in kept
    }
