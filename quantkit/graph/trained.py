"""Keeps the scales of quantization-aware training on a model's tensors once their Q/DQ pairs are gone."""

from dataclasses import dataclass

import onnx_ir as ir

from quantkit.core.types import Array

TRAINED = "quantkit.trained"


@dataclass(frozen=True)
class TrainedQParams:
    """The quantization parameters that an activation was trained with."""

    scale: float
    # These are the lowest and the highest quantized value, less the zero point.
    low: int
    high: int


@dataclass(frozen=True)
class TrainedWeights:
    """The scales that a weight was trained with: one for the tensor, or one for each channel.

    The largest quantized magnitudes let the scales be recovered after a BatchNorm is folded into the weight.
    """

    scales: Array
    largest_qvalues: Array


def trained_qparams(value: ir.Value) -> TrainedQParams | None:
    found = value.meta.get(TRAINED)
    return found if isinstance(found, TrainedQParams) else None


def trained_weights(value: ir.Value) -> TrainedWeights | None:
    found = value.meta.get(TRAINED)
    return found if isinstance(found, TrainedWeights) else None


def is_trained(model: ir.Model) -> bool:
    """Return whether any weight carries scales from quantization-aware training."""
    return any(map(trained_weights, model.graph.initializers.values()))
