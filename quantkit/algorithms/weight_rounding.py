"""These algorithms decide how weights become integers, where rounding to the nearest one is not the best way."""

import math
from dataclasses import dataclass, replace

import numpy as np

from quantkit.algorithms.gptq import gptq_weights
from quantkit.algorithms.trained_scales import kept_weights
from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.weight_formats import WeightFormat
from quantkit.core.events import warn
from quantkit.core.types import Array
from quantkit.graph.layers import Layer
from quantkit.graph.trained import trained_weights
from quantkit.numerics.qparams import QuantizedWeight
from quantkit.numerics.rounding import round_across_kernel, round_nearest, search_scales
from quantkit.pipeline.build import Builder
from quantkit.pipeline.protocol import Algorithm, BuildAlgorithm
from quantkit.pipeline.solve import Problem
from quantkit.pipeline.state import State


class PairLimit(Algorithm):
    """The pair limit keeps all 8 bits on kernels that add two products in 16 bits. Without it, weights get 7 bits."""

    name = "pair-limit"

    def why_not(self, state: State) -> str | None:
        scheme = state.scheme
        if scheme.target.weight_limit != "pairs" or scheme.reduce_range or scheme.weight_type != "int8":
            return "these weights are not limited in pairs"
        return None

    def switched_off(self, scheme: Scheme) -> Scheme:
        return replace(scheme, limits_pairs=False)


@dataclass(frozen=True)
class CarefulRounding(BuildAlgorithm):
    """Careful rounding needs no data. It lets errors cancel across a kernel, and tries other scales on short rows."""

    name = "rounding"
    # In a row this short, a slightly different scale often rounds much better.
    short_row: int = 64
    # These multiples of such a row's scale are tried. None is below 1, so no weight is clipped.
    scale_factors: tuple[float, ...] = tuple(np.linspace(1, 1.15, 12))
    # Errors are carried from tap to tap, which takes too long in a larger kernel.
    most_taps: int = 127

    def why_not(self, state: State) -> str | None:
        if state.scheme.kind == "weight-only":
            return "block-wise weights are rounded with care only on real samples"
        return None

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return replace(builder, round_rows=self._round_rows)

    def _round_rows(self, rows: Array, scales: Array, form: WeightFormat, layer: Layer) -> QuantizedWeight:
        kernel = layer.kernel if 1 < math.prod(layer.kernel) <= self.most_taps else ()
        if form.per_channel and layer.is_linear and rows.shape[1] <= self.short_row:
            best = search_scales(rows, scales, form.limit, kernel, np.array(self.scale_factors))
            scales = best.astype(scales.dtype)
        if kernel:
            return QuantizedWeight(round_across_kernel(rows, scales, form.limit, kernel), scales)
        return QuantizedWeight(round_nearest(rows, scales, form.limit), scales)


class GptqRounding(BuildAlgorithm):
    """GPTQ rounds the weights of dynamic and block-wise layers so that their errors cancel on real inputs."""

    name = "rounding"

    def why_not(self, state: State) -> str | None:
        return None if state.fits_layers_on_rows else "no dynamic or block-wise layer has real samples of its input"

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return builder.with_solver(_solve_with_gptq)


class TrainedWeights(BuildAlgorithm):
    """Weights from quantization-aware training keep the integers and the scales that they were trained with."""

    name = "trained-weights"

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return builder.with_solver(_keep_trained_weights)


def _solve_with_gptq(problem: Problem) -> None:
    draft = problem.draft
    problem.parameters.weights.update(gptq_weights(draft.plan, draft.rows, problem.weights_to_refit))


def _keep_trained_weights(problem: Problem) -> None:
    for value, form in problem.draft.plan.formats.items():
        if not trained_weights(value):
            continue
        kept = kept_weights(form)
        if kept:
            problem.parameters.weights[value] = kept
        else:
            warn("Some trained weights cannot keep their scales in this format, and are rounded again.")
