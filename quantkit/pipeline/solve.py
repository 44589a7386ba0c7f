"""Grids, integer weights and corrected biases, from one pass's statistics."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.bias_correction import takes_new_bias
from quantkit.algorithms.gptq import gptq_weights
from quantkit.algorithms.per_token.input_ranges import fit_input_ranges
from quantkit.algorithms.trained_scales import kept_qparams, kept_weights
from quantkit.algorithms.windows import tap_coverage
from quantkit.backend.draft import Draft
from quantkit.backend.plan.parameters import Parameters
from quantkit.backend.plan.plan import Plan, QParamsId
from quantkit.backend.plan.weight_formats import WeightFormat
from quantkit.calibration.layer_inputs import input_stats
from quantkit.calibration.methods import RangeMethod, choose_range
from quantkit.calibration.statistics import Statistics
from quantkit.core.events import warn
from quantkit.core.modes import Mode
from quantkit.core.types import Array
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import array_of, is_constant, name_of, op, optional_input
from quantkit.graph.roles import is_multiplier
from quantkit.graph.trained import trained_qparams, trained_weights
from quantkit.numerics.blocks import quantize_blocks
from quantkit.numerics.formats import UINT16, TensorFormat
from quantkit.numerics.parallel import ordered_map
from quantkit.numerics.qparams import BlockWeight, QParams, QuantizedWeight, fit_qparams
from quantkit.numerics.rounding import fit_scales, qvalue_type, round_across_kernel, round_nearest, search_scales

# Half of int32, which leaves the other half to the products that are added to the bias.
_LARGEST_QUANTIZED_BIAS = 2.0**30
# Weights are worked on in pieces that fit the cache.
_CHUNK = 1 << 17
# In a row this short, a slightly different scale often rounds much better.
_SHORT_ROW = 64
# Pixels scaled to -1..1 all lie halfway between two integers, and would round at random. This rounds them towards zero.
_TIE_BREAK = 1 + 2.0**-12
_SHORT_ROW_FACTORS = np.linspace(1, 1.15, 12)
# Of the largest weight. Training leaves channels this small behind, which do nothing.
_DEAD_CHANNEL = 1e-5
_LOST_SHARE = 0.1
# Below this, float16 has too few digits left for a scale.
_SMALLEST_FLOAT16_SCALE = 2.0**-16
# The NPU's 16-bit kernels have these outputs whatever the model says (ORT: quant_config.py of the QNN provider).
_FIXED_QPARAMS = {"Sigmoid": QParams(2.0**-16, 0, "uint16"), "Tanh": QParams(2.0**-15, 32768, "uint16")}


def solve_parameters(draft: Draft, refitted: Collection[ir.Value] = ()) -> Parameters:
    """Weights that will be refitted get plain rounding for now, so that GPTQ runs on each only once."""
    plan, statistics, method = draft.plan, draft.statistics, draft.method
    qparams = {qparams: _qparams(qparams[0], qparams[1], plan, statistics, method) for qparams in plan.qparams()}
    parameters = Parameters(
        qparams,
        {} if "rounding" in plan.scheme.skip else gptq_weights(plan, draft.rows, refitted),
        {},
        *fit_input_ranges(draft),
    )
    for value, form in plan.formats.items():
        if kept := trained_weights(value) and kept_weights(form):
            parameters.weights[value] = kept
        elif trained_weights(value):
            warn("Some trained weights cannot keep their scales in this format, and are rounded again.")
    users: dict[ir.Value, list[Layer]] = defaultdict(list)
    for layer in plan.layers.values():
        for weight in (weight for weight in layer.weights if weight.value not in parameters.weights):
            users[weight.value].append(layer)

    def solve(value: ir.Value) -> tuple[QuantizedWeight | BlockWeight, dict[ir.Node, Array]]:
        return _solve_weight(plan.formats[value], users[value], plan, statistics, qparams)

    largest = max((math.prod(each.weight.shape) for each in plan.formats.values()), default=0)
    for value, (qvalues, biases) in zip(users, ordered_map(solve, users, 2 if largest < 1 << 25 else 1), strict=True):
        parameters.weights[value] = qvalues
        parameters.biases.update(biases)
    return parameters


def _qparams(owner: ir.Value, form: TensorFormat, plan: Plan, statistics: Statistics, method: RangeMethod) -> QParams:
    floor, ceiling = plan.bounds.get(owner, (-math.inf, math.inf))
    if trained := trained_qparams(owner):
        if kept := kept_qparams(trained, form, (floor, ceiling)):
            # An NPU would run the Clip of the integers on the CPU.
            return replace(kept, ceiling=None) if plan.scheme.target.npu_ops else kept
        warn(f"{plan.scheme.target.name} cannot hold the trained activations' scales, so it keeps only their ranges.")
    if plan.scheme.target.npu_ops and form.type is UINT16 and (fixed := _FIXED_QPARAMS.get(op(owner.producer()))):
        return fixed
    if is_constant(owner):
        low, high = float(array_of(owner).min(initial=0)), float(array_of(owner).max(initial=0))
    elif trained:
        low, high = trained.low * trained.scale, trained.high * trained.scale
    elif is_multiplier(owner):
        low, high = 0.0, 1.0
    else:
        low, high = choose_range(statistics[name_of(owner)], method, form.type.steps, form.symmetric)
        if owner.is_graph_input() and method.name == "auto":
            low, high = low * _TIE_BREAK, high * _TIE_BREAK
    low, high = max(low, floor), min(high, ceiling)
    if low == high == 0:
        low, high = (0.0, min(1.0, ceiling)) if ceiling > 0 else (max(-1.0, floor), 0.0)
    qparams = fit_qparams(low, high, form.type.name, form.symmetric)
    if plan.scheme.in_float16:
        return replace(qparams, scale=float(np.float16(max(qparams.scale, _SMALLEST_FLOAT16_SCALE))))
    return qparams


def least_scales(layers: list[Layer], plan: Plan, qparams: dict[QParamsId, QParams], rows: int) -> Array:
    """Each row's smallest weight scale that its type can hold, and at which its bias still fits int32."""
    least = np.full(rows, _SMALLEST_FLOAT16_SCALE * plan.scheme.in_float16)
    for layer in layers:
        bias = optional_input(layer.node, 2)
        in_int32 = plan.mode(layer.node) is Mode.INTEGER and plan.scheme.target.integer_bias
        if in_int32 and bias is not None and is_constant(bias):
            step = qparams[plan.qparams_id(layer.node, layer.source)].scale
            needed = np.abs(array_of(bias).astype(np.float64)) / (step * _LARGEST_QUANTIZED_BIAS)
            least = np.maximum(least, needed.reshape(-1, rows).max(0) if needed.size % rows == 0 else needed.max())
    return least.astype(np.float32)


def _solve_weight(
    form: WeightFormat, layers: list[Layer], plan: Plan, statistics: Statistics, qparams: dict[QParamsId, QParams]
) -> tuple[QuantizedWeight | BlockWeight, dict[ir.Node, Array]]:
    matrix, scheme = form.weight.matrix(), plan.scheme
    step = max(1, _CHUNK // matrix.shape[1])
    chunks = [slice(start, start + step) for start in range(0, len(matrix), step)]
    if form.blocks:
        parts = [quantize_blocks(matrix[rows], form.format.type.bits, form.format.block_size) for rows in chunks]
        return BlockWeight.joined(parts, axis=0), {}
    scales = np.concatenate([fit_scales(matrix[rows], form.limit) for rows in chunks])
    scales = np.maximum(scales, least_scales(layers, plan, qparams, len(matrix)))
    if not form.per_channel:
        scales[:] = scales.max()
    careful = "rounding" not in scheme.skip
    kernel = layers[0].kernel if careful and math.prod(layers[0].kernel) in range(2, 128) else ()
    qvalues = np.empty(matrix.shape, qvalue_type(form.limit))
    for rows in chunks:
        if careful and form.per_channel and matrix.shape[1] <= _SHORT_ROW and layers[0].is_linear:
            scales[rows] = search_scales(matrix[rows], scales[rows], form.limit, kernel, _SHORT_ROW_FACTORS)
        qvalues[rows] = (
            round_across_kernel(matrix[rows], scales[rows], form.limit, kernel)
            if kernel
            else round_nearest(matrix[rows], scales[rows], form.limit)
        )
    weight = QuantizedWeight(qvalues, scales)
    if not form.per_channel:
        _warn_of_lost_channels(layers[0], matrix, qvalues)
    same_rows = [layer for layer in layers if layer.weight.order == form.weight.order and takes_new_bias(layer, plan)]
    shifts = {
        layer: _mean_error(layer, matrix, weight, statistics)
        for layer in same_rows
        if plan.mode(layer.node) in (Mode.INTEGER, Mode.STORED)
    }
    return weight, {layer.node: layer.bias() - shift for layer, shift in shifts.items() if shift is not None}


def _warn_of_lost_channels(layer: Layer, matrix: Array, qvalues: Array) -> None:
    """Under one scale for all, a channel of small weights rounds to nothing, and no range of activations shows that."""
    peaks = np.abs(matrix).max(1)
    alive = peaks > peaks.max() * _DEAD_CHANNEL
    lost = alive & (np.abs(qvalues.astype(np.float32)).max(1) <= 1)
    if lost.sum() > _LOST_SHARE * alive.sum():
        warn(
            f"{name_of(layer.node)!r} has one scale for all its weights, which leaves next to nothing of {lost.sum()} "
            f"of its {len(matrix)} channels. Check the result on real data, or --exclude that node."
        )


def _mean_error(layer: Layer, matrix: Array, weight: QuantizedWeight, statistics: Statistics) -> Array | None:
    """How far rounding the weights moves each output, on average: their error times the mean input."""
    stats = input_stats(layer, statistics)
    if stats is None:
        return None
    coverage = tap_coverage(layer, stats.shape[2:]) if layer.kernel else np.ones(1)
    mean = (stats.mean.reshape(layer.groups, 1, -1) * coverage[:, None]).reshape(layer.groups, -1).astype(np.float32)
    before, after = (
        np.einsum("grk,gk->gr", each.reshape(layer.groups, -1, mean.shape[1]), mean).reshape(-1)
        for each in (matrix, weight.qvalues.astype(np.float32) if weight.qvalues.dtype != np.int8 else weight.qvalues)
    )
    shift: Array = after.astype(np.float64) * weight.scales - before
    return shift
