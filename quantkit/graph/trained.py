"""The scales that a model was trained with, kept on its tensors once their Q/DQ pairs are gone."""

from dataclasses import dataclass

import onnx_ir as ir

from quantkit.core.types import Array

TRAINED = "quantkit.trained"


@dataclass(frozen=True)
class TrainedQParams:
    scale: float
    # The lowest and the highest code, less the zero point.
    low: int
    high: int


@dataclass(frozen=True)
class TrainedWeights:
    """One entry, or one for each channel. The largest integers find the scales again after a BatchNorm is folded in."""

    scales: Array
    largest_qvalues: Array


def trained_qparams(value: ir.Value) -> TrainedQParams | None:
    found = value.meta.get(TRAINED)
    return found if isinstance(found, TrainedQParams) else None


def trained_weights(value: ir.Value) -> TrainedWeights | None:
    found = value.meta.get(TRAINED)
    return found if isinstance(found, TrainedWeights) else None


def is_trained(model: ir.Model) -> bool:
    return any(map(trained_weights, model.graph.initializers.values()))
