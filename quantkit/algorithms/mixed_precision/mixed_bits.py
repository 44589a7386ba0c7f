"""The most sensitive layers of a 4-bit model keep 8 bits."""

import math

import numpy as np
import onnx_ir as ir

from quantkit.backend.draft import Draft
from quantkit.backend.plan.assignment import Choice
from quantkit.backend.plan.precision import Precision, Reason
from quantkit.backend.plan.targets import Target
from quantkit.core.types import Array
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import dims, name_of
from quantkit.graph.operators import Family
from quantkit.numerics.blocks import quantize_blocks

# A ranking of the layers needs only this many rows of the weights, and of the input.
_RANKING_WEIGHT_ROWS = 256
_RANKING_INPUT_ROWS = 1024


def sensitive_layers(draft: Draft) -> dict[str, Choice]:
    """Choose 8 bits for the layers with the largest 4-bit error for each weight."""
    plan = draft.plan
    layers = [layer for layer in plan.fitted_on_rows() if plan.formats[layer.weight.value].format.type.bits < 8]
    target = plan.scheme.target
    # An output layer that is tied to a table meets the logits directly, and its errors enter the model a second time.
    tied = {layer.weight.value for layer in plan.layers.values() if layer.family is Family.TABLE}
    errors: dict[ir.Value, float] = {}
    for layer in layers:
        weight = layer.weight.value
        if weight not in errors and weight not in tied and name_of(layer.source) in draft.rows:
            errors[weight] = _relative_error(layer, draft) / layer.weight.size
    kept = _worst_within_budget(errors, plan.scheme.eight_bit_share)
    if plan.scheme.eight_bit_share:
        kept |= tied
    if not (target.dynamic_ops or target.has_only_blocks or target.built_by_tensorrt):
        return {}
    default = plan.assignment.default
    choices = {}
    for layer in layers:
        if layer.weight.value in kept:
            choices[name_of(layer.node)] = Choice(_in_8_bits(layer, default, target), Reason.SENSITIVE)
    if target.has_only_blocks and plan.scheme.eight_bit_share:
        # A table's errors enter the first layer whole, and no rounding can make them cancel.
        for layer in plan.layers.values():
            if layer.family is Family.TABLE:
                choices[name_of(layer.node)] = Choice(default.in_8_bit_blocks(), Reason.SENSITIVE)
    return choices


def _in_8_bits(layer: Layer, default: Precision, target: Target) -> Precision:
    """Return the precision in which the target runs a layer that keeps 8 bits."""
    if target.has_only_blocks:
        return default.in_8_bit_blocks()
    if target.dynamic_ops:
        return default.dynamic(layer.reads_tokens)
    return default.stored()


def _relative_error(layer: Layer, draft: Draft) -> float:
    """Return the noise that rounding to nearest adds to the layer's output, as a share of that output's power."""
    inputs = draft.rows[name_of(layer.source)]().subsample(_RANKING_INPUT_ROWS)

    def output_power(weights: Array) -> float:
        return float(inputs.worth @ np.square(inputs.values @ weights.T).sum(1))

    form = draft.plan.formats[layer.weight.value].format
    matrix = layer.weight.some_rows(_RANKING_WEIGHT_ROWS)
    blocks = quantize_blocks(matrix, form)
    # The slice drops the padding of the last block.
    rounded = blocks.dequantized()[:, : matrix.shape[1]]
    return output_power(rounded - matrix) / (output_power(matrix) + 1e-30)


def _worst_within_budget(errors: dict[ir.Value, float], share: float) -> set[ir.Value]:
    """Take weights in order of falling error, and pass over those that do not fit in what is left of the budget."""
    sizes = {weight: math.prod(dims(weight)) for weight in errors}
    budget = share * sum(sizes.values())
    kept = set()
    for weight in sorted(errors, key=lambda weight: -errors[weight]):
        if sizes[weight] <= budget:
            kept.add(weight)
            budget -= sizes[weight]
    return kept
