"""The passes that follow calibration, in order."""

from collections import Counter
from dataclasses import replace

from quantkit.algorithms.equalization.equalize import equalize
from quantkit.algorithms.smoothquant.calibrated import smooth
from quantkit.algorithms.smoothquant.tokens import smooth_tokens
from quantkit.algorithms.standardisation import standardise_features, standardise_tables
from quantkit.backend.draft import Draft, Pass, run_passes
from quantkit.options.catalog import Step
from quantkit.passes.lowering.biases import settle_matmul_biases
from quantkit.passes.lowering.enclose import enclose
from quantkit.passes.lowering.heads import lower_heads
from quantkit.passes.lowering.lowering import lower_channel_arithmetic
from quantkit.passes.lowering.npu_forms import (
    clamp_masks,
    fuse_gelus,
    matmuls_as_gemms,
    plain_layer_norms,
    split_tables,
)
from quantkit.passes.lowering.prelu import lower_prelus
from quantkit.passes.lowering.softmax import expand_inner_softmaxes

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
