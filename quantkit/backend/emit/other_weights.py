"""Large constants that are no layer's weights are stored in 8 bits, and turned to float at load.

They are experts that are picked at run time, filters that are modulated, and the weights of rare operators.
"""

import math

import numpy as np
import onnx_ir as ir

from quantkit.backend.plan.plan import Plan
from quantkit.core.types import Array
from quantkit.graph.editor import Editor
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import array_of, dims, is_constant, name_of
from quantkit.graph.summed import is_only_summed

# A smaller constant would save at most 12 kB.
_FEWEST_VALUES = 4096
# A scale then takes an eighth of the bytes of its weights, at most.
_FEWEST_FOR_A_SCALE = 32
# Normal weights keep about 42 dB.
_LEAST_SQNR_DB = 35.0
# Normal weights lose about one value in a hundred to zero. Far more are lost where parts have different units.
_MOST_LOST_SHARE = 0.1


def store_other_weights(plan: Plan) -> int:
    """Replace each suitable constant by int8 values behind a Cast and a Mul, and return how many were replaced."""
    if not plan.scheme.target.folds_casts:
        return 0
    graph = plan.model.graph
    editor = Editor(plan.model)
    layer_weights: set[ir.Value] = set()
    for layer in find_layers(plan.model).values():
        layer_weights.update(weight.value for weight in layer.weights)
    constants = graph.initializers.values()
    candidates = [value for value in constants if value not in layer_weights and _may_be_stored(value, plan)]
    count = 0
    for value in candidates:
        quantized = _quantize_if_accurate(array_of(value))
        if quantized is None:
            continue
        qvalues, scales = quantized
        name = name_of(value)
        first_node = graph[0]
        qvalue_constant = editor.constant(qvalues, f"{name}_quantized")
        scale_constant = editor.constant(scales, f"{name}_scale")
        floats = editor.before(first_node, "Cast", [qvalue_constant], f"{name}_float", to=ir.DataType.FLOAT)
        restored = editor.before(first_node, "Mul", [floats, scale_constant], f"{name}_dequantized")
        value.replace_all_uses_with(restored)
        count += 1
    return count


def _may_be_stored(value: ir.Value, plan: Plan) -> bool:
    """Return whether this is a large float matrix that only enters sums, in which rounding errors average out."""
    if not is_constant(value) or value.dtype != ir.DataType.FLOAT or math.prod(dims(value)) < _FEWEST_VALUES:
        return False
    is_matrix = sum(size > 1 for size in dims(value)) > 1
    is_spoken_for = any(node in plan.quantized_inputs or plan.assignment.refusal(node) for node in value.consumers())
    return is_matrix and not is_spoken_for and is_only_summed(value)


def _quantize_if_accurate(array: Array) -> tuple[Array, Array] | None:
    """Return int8 values and their scales, unless the array does not look like weights or would lose too much."""
    # Trained weights lie about zero, unlike a table of anchors, windows or masks.
    if not np.isfinite(array).all() or abs(array.mean()) > array.std() / 2 or not array.any():
        return None
    scales = np.maximum(_channel_peaks(array) / 127, np.finfo(np.float32).tiny)
    qvalues = np.rint(array / scales).astype(np.int8)
    noise = np.square(qvalues * scales - array).sum()
    signal = np.square(array).sum()
    is_close = noise <= signal * 10 ** (-_LEAST_SQNR_DB / 10)
    lost_share = 1 - np.count_nonzero(qvalues) / np.count_nonzero(array)
    return (qvalues, scales) if is_close and lost_share <= _MOST_LOST_SHARE else None


def _channel_peaks(array: Array) -> Array:
    """Return each channel's largest magnitude. The channel axis is not known, so take the one that loses least."""
    rank = array.ndim
    reductions = [(rank - 1,), (rank - 2,), tuple(range(1, rank)), tuple(range(rank))]
    candidates: list[Array] = []
    for axes in reductions:
        values_per_scale = math.prod(array.shape[axis] for axis in axes)
        if values_per_scale >= _FEWEST_FOR_A_SCALE:
            candidates.append(np.abs(array).max(axes, keepdims=True))
    # Rounding noise is proportional to the square of the scale.
    return min(candidates, key=lambda peaks: np.square(peaks).mean())
