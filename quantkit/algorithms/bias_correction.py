"""Bias correction (Nagel et al., 2019) moves each bias to cancel the mean error of its rounded weights."""

from dataclasses import replace

import numpy as np

from quantkit.algorithms.windows import tap_coverage
from quantkit.backend.draft import Draft
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.weight_formats import WeightFormat
from quantkit.calibration.layer_inputs import input_stats
from quantkit.calibration.statistics import Statistics
from quantkit.core.modes import Mode
from quantkit.core.types import Array
from quantkit.graph.layers import Layer
from quantkit.numerics.qparams import QuantizedWeight
from quantkit.pipeline.build import Builder
from quantkit.pipeline.protocol import NOT_CALIBRATED, BuildAlgorithm
from quantkit.pipeline.solve import Biases
from quantkit.pipeline.state import State


class BiasCorrection(BuildAlgorithm):
    """Bias correction acts on the layers whose mean input is known from calibration."""

    name = "bias-correction"

    def why_not(self, state: State) -> str | None:
        # Reconstruction measures the mean error itself, and so corrects the biases of dynamic layers too.
        if state.has_calibrated_layers or state.config.effort == "high":
            return None
        return NOT_CALIBRATED

    def switched_off(self, scheme: Scheme) -> Scheme:
        return replace(scheme, corrects_biases=False)

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return replace(builder, correct_biases=_corrected_biases)


def takes_new_bias(layer: Layer, plan: Plan) -> bool:
    """Return whether the layer's bias may be replaced. A MatMul needs a float Add behind it to hold one."""
    if not layer.is_linear or not plan.scheme.corrects_biases:
        return False
    if layer.has_bias_input:
        return True
    site = layer.bias_site()
    return site is not None and site[0] not in plan.quantized_inputs


def _corrected_biases(
    draft: Draft, layers: list[Layer], form: WeightFormat, matrix: Array, quantized: QuantizedWeight
) -> Biases:
    """Return a new bias for each of the layers that share this weight, where one can be found."""
    plan = draft.plan
    biases = {}
    for layer in layers:
        # A layer that reads a shared weight transposed has other output channels than the matrix has rows.
        if layer.weight.order != form.weight.order or not takes_new_bias(layer, plan):
            continue
        if plan.mode(layer.node) not in (Mode.INTEGER, Mode.STORED):
            continue
        error = _mean_error(layer, matrix, quantized, draft.statistics)
        if error is not None:
            biases[layer.node] = layer.bias() - error
    return biases


def _mean_error(layer: Layer, matrix: Array, quantized: QuantizedWeight, statistics: Statistics) -> Array | None:
    """Return how far rounding the weights moves each output on average, which is their error times the mean input."""
    stats = input_stats(layer, statistics)
    if stats is None:
        return None
    # A tap that often lies on padding sees that much less of the mean.
    coverage = tap_coverage(layer, stats.shape[2:]) if layer.kernel else np.ones(1)
    mean_by_tap = stats.mean.reshape(layer.groups, 1, -1) * coverage[:, None]
    mean_input = mean_by_tap.reshape(layer.groups, -1).astype(np.float32)

    def mean_output(weights: Array) -> Array:
        grouped = weights.reshape(layer.groups, -1, mean_input.shape[1])
        output: Array = np.einsum("grk,gk->gr", grouped, mean_input)
        return output.reshape(-1)

    # einsum reads int8 as it is, which saves a float copy of the matrix.
    qvalues = quantized.qvalues if quantized.qvalues.dtype == np.int8 else quantized.qvalues.astype(np.float32)
    error: Array = mean_output(qvalues).astype(np.float64) * quantized.scales - mean_output(matrix)
    return error
