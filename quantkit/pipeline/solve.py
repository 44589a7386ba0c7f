"""Solving fills in a plan's numbers. Every weight that no algorithm has quantized is rounded here."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.backend.draft import Draft
from quantkit.backend.plan.parameters import Parameters
from quantkit.backend.plan.plan import Plan, QParamsId
from quantkit.backend.plan.weight_formats import WeightFormat
from quantkit.core.events import warn
from quantkit.core.modes import Mode
from quantkit.core.types import Array
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import array_of, is_constant, name_of, optional_input
from quantkit.numerics.blocks import quantize_blocks
from quantkit.numerics.parallel import ordered_map
from quantkit.numerics.qparams import BlockWeight, QParams, QuantizedWeight
from quantkit.numerics.rounding import fit_scales, qvalue_type, round_nearest

# Below this, float16 has too few digits left for a scale.
SMALLEST_FLOAT16_SCALE = 2.0**-16
# This is half of int32, which leaves the other half to the products that are added to the bias.
_LARGEST_QUANTIZED_BIAS = 2.0**30
# Weights are worked on in chunks of this many, which fit the cache.
_CHUNK_SIZE = 1 << 17
# Two weights of this many elements, with their temporaries, would take too much memory at once.
_LARGE_WEIGHT = 1 << 25
# Training leaves channels behind that do nothing. Their weights are below this share of the largest one.
_DEAD_CHANNEL = 1e-5
# A few lost channels are usual under one scale, so only more than this share earns a warning.
_LOST_SHARE = 0.1


@dataclass(frozen=True)
class Problem:
    """A problem is a rewritten draft, with the parameters that have been found for it so far."""

    draft: Draft
    parameters: Parameters
    # Reconstruction will fit these weights afterwards, so no costly algorithm should round them first.
    weights_to_refit: Collection[ir.Value]


Biases = dict[ir.Node, Array]
# A solver adds to the problem's parameters, in place.
Solver = Callable[[Problem], None]
# A rounder takes some rows of a weight, their scales, the weight's format and a layer that reads it.
RowRounder = Callable[[Array, Array, WeightFormat, Layer], QuantizedWeight]
# A corrector takes the layers that share a weight, its format, and its matrix before and after rounding.
BiasCorrector = Callable[[Draft, list[Layer], WeightFormat, Array, QuantizedWeight], Biases]


def round_rows_to_nearest(rows: Array, scales: Array, form: WeightFormat, layer: Layer) -> QuantizedWeight:
    return QuantizedWeight(round_nearest(rows, scales, form.limit), scales)


def round_weights(problem: Problem, round_rows: RowRounder, correct_biases: BiasCorrector | None) -> None:
    """Quantize each weight that the parameters still lack, and correct the biases of the layers that read it."""
    plan = problem.draft.plan
    parameters = problem.parameters
    readers: dict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in plan.layers.values():
        for weight in layer.weights:
            if weight.value not in parameters.weights:
                readers[weight.value].append(layer)

    def solve(value: ir.Value) -> tuple[QuantizedWeight | BlockWeight, Biases]:
        form = plan.formats[value]
        layers = readers[value]
        matrix = form.weight.matrix()
        if form.blocks:
            return _quantize_in_blocks(matrix, form), {}
        least = least_scales(layers, plan, parameters.qparams, len(matrix))
        quantized = _quantize_by_rows(matrix, form, layers[0], least, round_rows)
        biases = correct_biases(problem.draft, layers, form, matrix, quantized) if correct_biases else {}
        return quantized, biases

    largest = max((math.prod(form.weight.shape) for form in plan.formats.values()), default=0)
    threads = 2 if largest < _LARGE_WEIGHT else 1
    for value, (quantized, biases) in zip(readers, ordered_map(solve, readers, threads), strict=True):
        parameters.weights[value] = quantized
        parameters.biases.update(biases)


def least_scales(layers: list[Layer], plan: Plan, qparams: dict[QParamsId, QParams], rows: int) -> Array:
    """Return each row's smallest weight scale that its type can hold, and at which its bias still fits int32."""
    least = np.full(rows, SMALLEST_FLOAT16_SCALE if plan.scheme.in_float16 else 0.0)
    for layer in layers:
        bias = optional_input(layer.node, 2)
        is_int32 = plan.mode(layer.node) is Mode.INTEGER and plan.scheme.target.integer_bias
        if not is_int32 or bias is None or not is_constant(bias):
            continue
        # The scale of an integer bias is the input's scale times the weight's.
        input_scale = qparams[plan.qparams_id(layer.node, layer.source)].scale
        needed = np.abs(array_of(bias).astype(np.float64)) / (input_scale * _LARGEST_QUANTIZED_BIAS)
        if needed.size % rows == 0:
            least = np.maximum(least, needed.reshape(-1, rows).max(0))
        else:
            least = np.maximum(least, needed.max())
    return least.astype(np.float32)


def _row_chunks(matrix: Array) -> list[slice]:
    step = max(1, _CHUNK_SIZE // matrix.shape[1])
    return [slice(start, start + step) for start in range(0, len(matrix), step)]


def _quantize_in_blocks(matrix: Array, form: WeightFormat) -> BlockWeight:
    chunks = [quantize_blocks(matrix[rows], form.format) for rows in _row_chunks(matrix)]
    return BlockWeight.joined(chunks, axis=0)


def _quantize_by_rows(
    matrix: Array, form: WeightFormat, layer: Layer, least: Array, round_rows: RowRounder
) -> QuantizedWeight:
    """Quantize a matrix with a scale for each row, or one for all. No scale is smaller than its entry in `least`."""
    chunks = _row_chunks(matrix)
    scales = np.concatenate([fit_scales(matrix[rows], form.limit) for rows in chunks])
    scales = np.maximum(scales, least)
    if not form.per_channel:
        scales[:] = scales.max()
    qvalues = np.empty(matrix.shape, qvalue_type(form.limit))
    for rows in chunks:
        rounded = round_rows(matrix[rows], scales[rows], form, layer)
        qvalues[rows] = rounded.qvalues
        scales[rows] = rounded.scales
    if not form.per_channel:
        _warn_of_lost_channels(layer, matrix, qvalues)
    return QuantizedWeight(qvalues, scales)


def _warn_of_lost_channels(layer: Layer, matrix: Array, qvalues: Array) -> None:
    """Warn if one scale for all rounds many channels to next to nothing, which no range of activations shows."""
    peaks = np.abs(matrix).max(1)
    is_alive = peaks > peaks.max() * _DEAD_CHANNEL
    is_lost = is_alive & (np.abs(qvalues.astype(np.float32)).max(1) <= 1)
    if is_lost.sum() > _LOST_SHARE * is_alive.sum():
        warn(
            f"{name_of(layer.node)!r} has one scale for all its weights, which leaves next to nothing of "
            f"{is_lost.sum()} of its {len(matrix)} channels. Check the result on real data, or --exclude that node."
        )
