"""A model from quantization-aware training keeps the very scales that it was trained with, where the target allows."""

import numpy as np

from quantkit.backend.plan.weight_formats import WeightFormat
from quantkit.core.types import Range
from quantkit.graph.trained import TrainedQParams, trained_weights
from quantkit.numerics.formats import TensorFormat
from quantkit.numerics.qparams import QParams, QuantizedWeight, qvalue_range

# Weights that lie this close to whole steps differ from them only by float32's rounding.
_INTEGER_TOLERANCE = 1e-3


def kept_qparams(trained: TrainedQParams, form: TensorFormat, bounds: Range) -> QParams | None:
    """Express an activation's trained scale and range in the target's type, or return None if that cannot hold them.

    `bounds` are those of a fused Relu or Clip, which the quantizer has to carry out.
    """
    if form.type.is_float:
        return None
    type_min, type_max = qvalue_range(form.type.name)
    floor, ceiling = bounds
    # The runtime fuses a Relu only if zero is the lowest code.
    low = 0 if floor == 0 else trained.low
    zero_point = 0 if form.symmetric else type_min - low
    if low + zero_point < type_min or trained.high + zero_point > type_max:
        return None
    high = int(min(ceiling / trained.scale + 0.5, trained.high))
    highest_code = high + zero_point
    if highest_code < type_max and not form.symmetric:
        return QParams(trained.scale, zero_point, form.type.name, highest_code)
    return QParams(trained.scale, zero_point, form.type.name)


def kept_weights(form: WeightFormat) -> QuantizedWeight | None:
    """Recover the trained integers. Return None if no scales give integers, or the format has no room for them."""
    trained = trained_weights(form.weight.value)
    matrix = form.weight.matrix()
    if trained is None or form.blocks or form.limit != "full" or len(trained.scales) not in (1, len(matrix)):
        return None
    # Folding a BatchNorm in multiplies each row by a factor. The row's peak and its largest integer give the new scale.
    peaks = np.abs(matrix).max(1) if len(trained.scales) > 1 else np.abs(matrix).max()
    scales_after_folding = np.where(peaks > 0, peaks / np.maximum(trained.largest_qvalues, 1), trained.scales)
    for candidate in (trained.scales, scales_after_folding):
        scales = np.broadcast_to(candidate, len(matrix)).astype(np.float32)
        qvalues = matrix / scales[:, None]
        are_integers = np.abs(qvalues - np.rint(qvalues)).max() < _INTEGER_TOLERANCE
        fit_int8 = -128.5 < qvalues.min() <= qvalues.max() < 127.5
        if are_integers and fit_int8 and (form.per_channel or np.ptp(scales) == 0):
            return QuantizedWeight(np.rint(qvalues).astype(np.int8), scales)
    return None
