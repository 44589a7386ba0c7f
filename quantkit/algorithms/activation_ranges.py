"""Each quantized activation gets a scale and a zero point, from training or from its calibrated range."""

import math
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.algorithms.trained_scales import kept_qparams
from quantkit.backend.draft import Draft
from quantkit.backend.plan.scheme import Scheme
from quantkit.calibration.methods import choose_range
from quantkit.core.events import warn
from quantkit.graph.nodes import array_of, is_constant, name_of, op
from quantkit.graph.roles import is_multiplier
from quantkit.graph.trained import trained_qparams
from quantkit.numerics.formats import UINT16, TensorFormat
from quantkit.numerics.qparams import QParams, fit_qparams
from quantkit.pipeline.build import Builder
from quantkit.pipeline.protocol import NOT_CALIBRATED, Algorithm, BuildAlgorithm
from quantkit.pipeline.solve import SMALLEST_FLOAT16_SCALE, Problem
from quantkit.pipeline.state import State

# Pixels scaled to -1..1 all lie halfway between two integers, and would round at random. This rounds them towards zero.
_TIE_BREAK = 1 + 2.0**-12
# The NPU's 16-bit kernels have these outputs whatever the model says (ORT: quant_config.py of the QNN provider).
_NPU_OUTPUT_QPARAMS = {"Sigmoid": QParams(2.0**-16, 0, "uint16"), "Tanh": QParams(2.0**-15, 32768, "uint16")}


class RangeSearch(Algorithm):
    """The range search clips outliers where that lowers the error. Without it, a range is the observed min and max."""

    name = "range-search"

    def why_not(self, state: State) -> str | None:
        if not state.has_calibrated_layers:
            return NOT_CALIBRATED
        if state.config.ranges.method.name not in ("auto", "minmax"):
            return "--method chooses the ranges"
        return None

    def switched_off(self, scheme: Scheme) -> Scheme:
        return replace(scheme, searches_ranges=False)


class ActivationRanges(BuildAlgorithm):
    """This algorithm finds the static quantization parameters of every activation that the plan quantizes."""

    name = "activation-ranges"

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return builder.with_solver(_solve_activations)


def _solve_activations(problem: Problem) -> None:
    for tensor, form in problem.draft.plan.qparams():
        problem.parameters.qparams[tensor, form] = _qparams(tensor, form, problem.draft)


def _qparams(tensor: ir.Value, form: TensorFormat, draft: Draft) -> QParams:
    """Return the parameters that training or the target dictates, or else those that cover the tensor's range."""
    scheme = draft.plan.scheme
    # A fused Relu or Clip is carried out by the range itself, which therefore has to lie within its bounds.
    floor, ceiling = draft.plan.bounds.get(tensor, (-math.inf, math.inf))
    trained = trained_qparams(tensor)
    if trained:
        kept = kept_qparams(trained, form, (floor, ceiling))
        if kept:
            # An NPU would run the Clip of the integers on the CPU.
            return replace(kept, ceiling=None) if scheme.target.npu_ops else kept
        warn(f"{scheme.target.name} cannot hold the trained activations' scales, so it keeps only their ranges.")
    if scheme.target.npu_ops and form.type is UINT16 and op(tensor.producer()) in _NPU_OUTPUT_QPARAMS:
        return _NPU_OUTPUT_QPARAMS[op(tensor.producer())]

    low, high = _range(tensor, form, draft)
    low = max(low, floor)
    high = min(high, ceiling)
    if low == high == 0:
        # A scale cannot be zero, so a tensor that was always zero gets a unit range on a side that it may reach.
        if ceiling > 0:
            low = 0.0
            high = min(1.0, ceiling)
        else:
            low = max(-1.0, floor)
            high = 0.0
    qparams = fit_qparams(low, high, form.type.name, form.symmetric)
    if scheme.in_float16:
        return replace(qparams, scale=float(np.float16(max(qparams.scale, SMALLEST_FLOAT16_SCALE))))
    return qparams


def _range(tensor: ir.Value, form: TensorFormat, draft: Draft) -> tuple[float, float]:
    """Return the lowest and the highest value that the tensor's quantizer should hold."""
    if is_constant(tensor):
        values = array_of(tensor)
        return float(values.min(initial=0)), float(values.max(initial=0))
    trained = trained_qparams(tensor)
    if trained:
        return trained.low * trained.scale, trained.high * trained.scale
    if is_multiplier(tensor):
        return 0.0, 1.0
    low, high = choose_range(draft.statistics[name_of(tensor)], draft.method, form.type.steps, form.symmetric)
    if tensor.is_graph_input() and draft.method.name == "auto":
        return low * _TIE_BREAK, high * _TIE_BREAK
    return low, high
