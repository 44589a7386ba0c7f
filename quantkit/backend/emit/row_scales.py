"""These nodes quantize each row of a tensor with a scale of its own, which no input can exceed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.parameters import Parameters
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import is_convolution, name_of, op, reduces_by_attribute
from quantkit.graph.roles import is_rectified
from quantkit.numerics.qparams import QParams, fit_qparams

# A GELU dips to -0.17, and its rows mostly peak near 1 or above.
_GELU_SKEW = 1 / 5
# On a few dozen rows of this width, a copy of the input costs more than two further nodes do.
_WIDE_ROW = 1024


@dataclass(frozen=True)
class QuantizedRows:
    """The input is `(qvalues - zero point) * scale * row_factors`.

    A row of zeros is divided by zero, which gives some integers. Its factor of zero makes the result right.
    """

    qvalues: ir.Value
    qparams: QParams
    row_factors: ir.Value


def write_quantized_rows(
    add: Callable[..., ir.Value],
    model: ir.Model,
    layer: Layer,
    source: ir.Value,
    parameters: Parameters,
    has_several_rows: bool = False,
) -> QuantizedRows:
    """Write the nodes that divide each row by its peak and quantize it. A convolution's row is a whole sample.

    `add` writes a node from its type, inputs and attributes. `source` is the layer's input in `model`.
    """
    skew = _skew_of(layer.source, parameters)
    axes = list(range(1, len(layer.kernel) + 2)) if is_convolution(layer.node) else [-1]

    def reduced(op_type: str, value: ir.Value) -> ir.Value:
        return add(op_type, value, axes=axes) if reduces_by_attribute(model) else add(op_type, value, np.array(axes))

    if skew == 0:
        peaks = reduced("ReduceMax", source)
    elif has_several_rows and layer.weight.columns >= _WIDE_ROW:
        # This gives the same peaks as the forms below, and only reads the input.
        troughs = add("Mul", reduced("ReduceMin", source), np.float32(-1 / skew))
        peaks = add("Max", reduced("ReduceMax", source), troughs)
    elif skew == 1:
        peaks = reduced("ReduceMax", add("Abs", source))
    else:
        # With a negative slope, this is an Abs that weighs the two sides differently.
        peaks = reduced("ReduceMax", add("LeakyRelu", source, alpha=-1 / skew))
    qparams = fit_qparams(-skew, 1.0, "uint8")
    scaled_rows = add("Div", source, peaks)
    qvalues = add("QuantizeLinear", scaled_rows, np.float32(qparams.scale), np.uint8(qparams.zero_point))
    return QuantizedRows(qvalues, qparams, peaks)


def _skew_of(source: ir.Value, parameters: Parameters) -> float:
    """Return how far below zero a row's range goes for each unit that it goes above."""
    if op(source.producer()) == "Relu":
        return 0.0
    return parameters.row_skews.get(name_of(source), _GELU_SKEW if is_rectified(source) else 1.0)
