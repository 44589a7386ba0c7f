"""Grids and integer weights with the very scales that a model was trained with."""

import numpy as np

from quantkit.backend.plan.weight_formats import WeightFormat
from quantkit.core.types import Range
from quantkit.graph.trained import TrainedQParams, trained_weights
from quantkit.numerics.formats import TensorFormat
from quantkit.numerics.qparams import QParams, QuantizedWeight, qvalue_range


def kept_qparams(trained: TrainedQParams, form: TensorFormat, bounds: Range) -> QParams | None:
    """The same steps in the target's type, or None if that cannot hold them."""
    if form.type.is_float:
        return None
    lowest, highest = qvalue_range(form.type.name)
    # The runtime fuses a Relu only if zero is the lowest code.
    low = 0 if bounds[0] == 0 else trained.low
    zero_point = 0 if form.symmetric else lowest - low
    fits = lowest <= low + zero_point and trained.high + zero_point <= highest
    if not fits:
        return None
    top = min(trained.high, int(min(bounds[1] / trained.scale + 0.5, trained.high)))
    return QParams(
        trained.scale,
        zero_point,
        form.type.name,
        top + zero_point if top + zero_point < highest and not form.symmetric else None,
    )


def kept_weights(form: WeightFormat) -> QuantizedWeight | None:
    """None where the weights no longer lie on their grid, or the format has no room for it."""
    trained, matrix = trained_weights(form.weight.value), form.weight.matrix()
    if trained is None or form.blocks or form.limit != "full" or len(trained.scales) not in (1, len(matrix)):
        return None
    peaks = np.abs(matrix).max(1) if len(trained.scales) > 1 else np.abs(matrix).max()
    for scales in (trained.scales, np.where(peaks > 0, peaks / np.maximum(trained.largest_qvalues, 1), trained.scales)):
        scales = np.broadcast_to(scales, len(matrix)).astype(np.float32)
        qvalues = matrix / scales[:, None]
        is_quantized = (
            np.abs(qvalues - np.rint(qvalues)).max() < 1e-3 and -128.5 < qvalues.min() <= qvalues.max() < 127.5
        )
        if is_quantized and (form.per_channel or np.ptp(scales) == 0):
            return QuantizedWeight(np.rint(qvalues).astype(np.int8), scales)
    return None
