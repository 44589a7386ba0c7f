"""Each stored weight gets one format, which has to suit every node that reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantkit.backend.plan.precision import Precision
from quantkit.backend.plan.scheme import Scheme
from quantkit.backend.plan.targets import Target
from quantkit.core.modes import Mode
from quantkit.graph.layers import Layer, Weight
from quantkit.graph.nodes import attribute, is_convolution, op
from quantkit.graph.operators import Family
from quantkit.graph.trained import trained_weights
from quantkit.numerics.formats import UINT8, Granularity, TensorFormat
from quantkit.numerics.qparams import Limit

# Where the readers of one weight ask for different limits, the later in this list wins.
_LIMITS_BY_STRICTNESS = ("full", "pairs", "7-bit", "fp8")
# Integers up to this size cannot saturate a kernel that sums pairs of products in 16 bits.
_LARGEST_7_BIT_WEIGHT = 64


@dataclass(frozen=True)
class WeightFormat:
    """A weight is stored in this format, and its integers keep to `limit` so that no kernel saturates."""

    weight: Weight
    format: TensorFormat
    limit: Limit

    @property
    def per_channel(self) -> bool:
        return self.format.granularity is Granularity.CHANNEL

    @property
    def blocks(self) -> bool:
        return self.format.granularity is Granularity.BLOCK


def choose_formats(layers: Mapping[Layer, Precision], scheme: Scheme) -> dict[ir.Value, WeightFormat]:
    """Choose the format of every weight of these layers. A tied weight gets one that suits all of its readers."""
    formats: dict[ir.Value, WeightFormat] = {}
    for layer, precision in layers.items():
        for weight in layer.weights:
            wanted = _wanted_format(layer, weight, precision, scheme)
            formats[weight.value] = _common_format(formats.get(weight.value, wanted), wanted)
    return formats


def _wanted_format(layer: Layer, weight: Weight, precision: Precision, scheme: Scheme) -> WeightFormat:
    """Return the format that is nearest to the one asked for, among those that this layer's kernel can read."""
    asked = precision.weights
    assert asked is not None
    limit = _saturation_limit(layer, precision, asked, scheme)
    trained = trained_weights(weight.value)
    if trained and limit != "full" and not scheme.reduce_range:
        # Trained integers cannot be narrowed. Unsigned ones do not saturate.
        limit = "full"
        has_unsigned_input = precision.activations is not None and not precision.activations.type.signed
        can_be_unsigned = has_unsigned_input and "uint8" in scheme.target.weight_types
        if can_be_unsigned and trained.largest_qvalues.max() > _LARGEST_7_BIT_WEIGHT:
            asked = replace(asked, type=UINT8)
    if _needs_one_scale(layer, weight, precision.mode, asked, scheme.target):
        asked = replace(asked, granularity=Granularity.TENSOR)
    if asked.granularity is Granularity.BLOCK and not scheme.has_zero_points:
        asked = replace(asked, symmetric=True, signed_scales=True)
    if asked.type.is_float:
        return WeightFormat(weight, asked, "fp8")
    return WeightFormat(weight, asked, "7-bit" if scheme.reduce_range else limit)


def _saturation_limit(layer: Layer, precision: Precision, asked: TensorFormat, scheme: Scheme) -> Limit:
    """Return the limit that the layer's weights must keep to. Only int8 weights with 8-bit inputs can saturate."""
    mode = precision.mode
    limit = scheme.target.weight_limit
    if precision.activations is None or precision.activations.type.bits > 8 or not asked.type.signed:
        return "full"
    if limit == "pairs" and mode is Mode.INTEGER and layer.is_depthwise:
        # Depthwise kernels add in 32 bits.
        return "full"
    if limit == "pairs" and (not scheme.limits_pairs or (mode is Mode.DYNAMIC and is_convolution(layer.node))):
        # ConvInteger sums in another order, so it has other pairs.
        return "7-bit"
    return limit


def _needs_one_scale(layer: Layer, weight: Weight, mode: Mode, asked: TensorFormat, target: Target) -> bool:
    """Return whether the weight must be quantized per tensor, whatever was asked."""
    # A Q/DQ scale runs along one axis. Cast and Mul, and the integer LSTM, take any number.
    takes_several_axes = target.folds_casts if mode is Mode.STORED else layer.family is Family.RECURRENT
    has_unusable_axes = weight.row_axes != 1 and not takes_several_axes
    if asked.granularity is Granularity.CHANNEL and (weight.rows == 1 or has_unusable_axes):
        return True
    # Integer kernels take a transposed convolution's scales along axis 1.
    if layer.family is Family.TRANSPOSED_CONVOLUTION and mode is Mode.INTEGER and weight.order[0] != 1:
        return True
    if target.per_channel_ops is None:
        return False
    return mode is not Mode.INTEGER or not takes_channel_scales(layer.node, target)


def takes_channel_scales(node: ir.Node, target: Target) -> bool:
    """Return whether a target that limits per-channel scales to some operators allows them in this node's weights."""
    # QNN's compiler refuses them here, and so late that the whole model fails to load.
    if op(node) == "ConvTranspose" and attribute(node, "group", 1) > 1:
        return False
    return op(node) in (target.per_channel_ops or ())


def _common_format(first: WeightFormat, second: WeightFormat) -> WeightFormat:
    """Return a format that suits two readers of one weight."""
    limit = max(first.limit, second.limit, key=_LIMITS_BY_STRICTNESS.index)
    same_rows = first.weight.order == second.weight.order and first.weight.row_axes == second.weight.row_axes
    if same_rows and first.format.granularity is second.format.granularity:
        return replace(first, limit=limit)
    if not same_rows and limit == "pairs":
        # The two kernels pair different weights, and only 7 bits are safe for both.
        limit = "7-bit"
    per_tensor = replace(first.format, granularity=Granularity.TENSOR)
    return WeightFormat(first.weight, per_tensor, limit)
