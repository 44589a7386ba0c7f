"""One format for each stored weight, which has to suit every node that reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantkit.backend.plan.precision import Precision
from quantkit.backend.plan.scheme import Scheme
from quantkit.core.modes import Mode
from quantkit.graph.layers import Layer, Weight
from quantkit.graph.nodes import is_convolution, op
from quantkit.graph.operators import Family
from quantkit.graph.trained import trained_weights
from quantkit.numerics.formats import UINT8, Granularity, TensorFormat
from quantkit.numerics.qparams import Limit


@dataclass(frozen=True)
class WeightFormat:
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
    formats: dict[ir.Value, WeightFormat] = {}
    for layer, precision in layers.items():
        for weight in layer.weights:
            wanted = _format(layer, weight, precision, scheme)
            formats[weight.value] = _common(formats.get(weight.value, wanted), wanted)
    return formats


def _format(layer: Layer, weight: Weight, precision: Precision, scheme: Scheme) -> WeightFormat:
    mode, asked, limit = precision.mode, precision.weights, scheme.target.weight_limit
    assert asked is not None
    if precision.activations is None or precision.activations.type.bits > 8 or not asked.type.signed:
        limit = "full"
    elif limit == "pairs" and mode is Mode.INTEGER and layer.is_depthwise:
        limit = "full"  # depthwise kernels add in 32 bits
    elif limit == "pairs" and (not scheme.limits_pairs or (mode is Mode.DYNAMIC and is_convolution(layer.node))):
        limit = "7-bit"  # ConvInteger sums in another order
    if (trained := trained_weights(weight.value)) and limit != "full" and not scheme.reduce_range:
        # Trained integers cannot be narrowed. Unsigned ones do not saturate.
        unsigned = (
            "uint8" in scheme.target.weight_types and precision.activations and not precision.activations.type.signed
        )
        asked, limit = replace(asked, type=UINT8) if unsigned and trained.largest_qvalues.max() > 64 else asked, "full"
    # A Q/DQ scale runs along one axis; Cast and Mul, and the integer LSTM, take any.
    any_axes = scheme.target.folds_casts if mode is Mode.STORED else layer.family is Family.RECURRENT
    if asked.granularity is Granularity.CHANNEL and (weight.rows == 1 or (weight.row_axes != 1 and not any_axes)):
        asked = replace(asked, granularity=Granularity.TENSOR)
    if layer.family is Family.TRANSPOSED_CONVOLUTION and mode is Mode.INTEGER and weight.order[0] != 1:
        asked = replace(asked, granularity=Granularity.TENSOR)  # integer kernels take its scales along axis 1
    allowed = scheme.target.per_channel_ops
    if allowed is not None and (mode is not Mode.INTEGER or op(layer.node) not in allowed):
        asked = replace(asked, granularity=Granularity.TENSOR)
    if asked.type.is_float:
        return WeightFormat(weight, asked, "fp8")
    return WeightFormat(weight, asked, "7-bit" if scheme.reduce_range else limit)


def _common(a: WeightFormat, b: WeightFormat) -> WeightFormat:
    limit = max(a.limit, b.limit, key=("full", "pairs", "7-bit", "fp8").index)
    same_rows = (a.weight.order, a.weight.row_axes) == (b.weight.order, b.weight.row_axes)
    if same_rows and a.format.granularity is b.format.granularity:
        return replace(a, limit=limit)
    one_scale = replace(a.format, granularity=Granularity.TENSOR)
    return WeightFormat(a.weight, one_scale, limit if same_rows or limit in ("full", "fp8") else "7-bit")
