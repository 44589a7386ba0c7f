"""Lowering rewrites operators into forms that have integer kernels. The passes are in `passes/lowering`."""

from quantkit.backend.plan.scheme import Scheme
from quantkit.passes.lowering.biases import settle_matmul_biases
from quantkit.passes.lowering.enclose import enclose
from quantkit.passes.lowering.heads import lower_heads
from quantkit.passes.lowering.lowering import lower_channel_arithmetic
from quantkit.passes.lowering.multipliers import lower_multipliers
from quantkit.passes.lowering.npu_forms import (
    clamp_masks,
    fuse_gelus,
    matmuls_as_gemms,
    plain_layer_norms,
    split_tables,
)
from quantkit.passes.lowering.prelu import lower_prelus
from quantkit.passes.lowering.softmax import expand_inner_softmaxes
from quantkit.pipeline.build import Builder
from quantkit.pipeline.protocol import BuildAlgorithm


class LayerLowering(BuildAlgorithm):
    """These passes make layers and biases, so they come before the algorithms that rescale channels."""

    name = "lower"

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        return builder.with_passes(lower_channel_arithmetic, lower_prelus, settle_matmul_biases)


class TargetLowering(BuildAlgorithm):
    """These passes come last. Each does nothing unless the target asks for it."""

    name = "lower"

    def apply(self, builder: Builder, scheme: Scheme) -> Builder:
        if scheme.target.npu_ops:
            return builder.with_passes(
                fuse_gelus, plain_layer_norms, clamp_masks, split_tables, matmuls_as_gemms, enclose
            )
        return builder.with_passes(lower_multipliers, lower_heads, expand_inner_softmaxes)
