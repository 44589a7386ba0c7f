"""The passes that follow calibration, in order."""

from collections import Counter
from dataclasses import replace

import onnx_ir as ir

from quantkit.calibration.statistics import Statistics
from quantkit.core.options import Step
from quantkit.graph.nodes import name_of
from quantkit.graph.trained import trained_qparams
from quantkit.quantize.algorithms.equalization import equalize
from quantkit.quantize.algorithms.smoothquant import smooth
from quantkit.quantize.algorithms.smoothquant_tokens import smooth_tokens
from quantkit.quantize.algorithms.standardisation import standardise_features, standardise_tables
from quantkit.quantize.draft import Draft, Pass, run_passes
from quantkit.quantize.plan.kernels import Obstacle
from quantkit.quantize.plan.precision import Reason
from quantkit.quantize.rewrites.biases import settle_matmul_biases
from quantkit.quantize.rewrites.enclose import enclose
from quantkit.quantize.rewrites.heads import lower_heads
from quantkit.quantize.rewrites.lowering import lower_channel_arithmetic
from quantkit.quantize.rewrites.npu_forms import (
    clamp_masks,
    fuse_gelus,
    matmuls_as_gemms,
    plain_layer_norms,
    split_tables,
)
from quantkit.quantize.rewrites.prelu import lower_prelus
from quantkit.quantize.rewrites.softmax import expand_inner_softmaxes

# Each with the name under which --skip switches it off.
_AFTER_STATISTICS: tuple[tuple[Pass, Step | None], ...] = (
    (standardise_tables, "smooth"),
    (lower_channel_arithmetic, None),
    (lower_prelus, None),
    (settle_matmul_biases, None),
    (standardise_features, "smooth"),
    (equalize, "equalize"),
    (smooth, "smooth"),
    (smooth_tokens, "smooth"),
)
# Each does nothing unless the target's row asks for it.
_FOR_A_TARGET: tuple[Pass, ...] = (lower_heads, expand_inner_softmaxes)
_FOR_AN_NPU: tuple[Pass, ...] = (fuse_gelus, plain_layer_norms, clamp_masks, split_tables, matmuls_as_gemms, enclose)


def obstacles(statistics: Statistics) -> Obstacle:
    def obstacle(value: ir.Value) -> Reason | None:
        stats = statistics.get(name_of(value))
        if trained_qparams(value):
            return None
        if stats is None:
            return Reason.UNSEEN
        return None if stats.usable else Reason.UNBOUNDED

    return obstacle


def rewrite(given: Draft) -> tuple[Draft, dict[str, int]]:
    """A copy that computes the same and quantizes better, and how many places each accuracy step changed."""
    plan = given.plan.clone()
    chosen = {step: name for step, name in _AFTER_STATISTICS if name not in plan.scheme.skip}
    last = _FOR_AN_NPU if plan.scheme.target.npu_ops else _FOR_A_TARGET
    draft, places = run_passes(replace(given, model=plan.model, planned=plan), (*chosen, *last))
    steps: Counter[str] = Counter()
    for step, name in chosen.items():
        steps.update({name: places[step]} if name else {})
    return draft, dict(steps)
