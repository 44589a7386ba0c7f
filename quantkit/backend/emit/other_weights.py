"""Large constants that are no layer's weights, stored in 8 bits and turned to float at load.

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

_SMALLEST = 4096
# A scale then takes an eighth of the bytes of its weights, at most.
_FEWEST_FOR_A_SCALE = 32
# Normal weights keep about 42 dB.
_LEAST_DB = 35.0
# Normal weights lose about one value in a hundred to zero. Far more are lost where parts have different units.
_MOST_LOST_SHARE = 0.1


def store_other_weights(plan: Plan) -> int:
    """Returns how many it stored."""
    if not plan.scheme.target.folds_casts:
        return 0
    graph, editor = plan.model.graph, Editor(plan.model)
    of_layers = {weight.value for layer in find_layers(plan.model).values() for weight in layer.weights}
    count = 0
    for value in [each for each in graph.initializers.values() if each not in of_layers and _may_be_stored(each, plan)]:
        if rounded := _rounded(array_of(value)):
            name, first = name_of(value), graph[0]
            qvalues, scales = (
                editor.constant(*each) for each in zip(rounded, (f"{name}_quantized", f"{name}_scale"), strict=True)
            )
            floats = editor.before(first, "Cast", [qvalues], f"{name}_float", to=ir.DataType.FLOAT)
            value.replace_all_uses_with(editor.before(first, "Mul", [floats, scales], f"{name}_dequantized"))
            count += 1
    return count


def _may_be_stored(value: ir.Value, plan: Plan) -> bool:
    if not is_constant(value) or value.dtype != ir.DataType.FLOAT or math.prod(dims(value)) < _SMALLEST:
        return False
    is_matrix = sum(size > 1 for size in dims(value)) > 1
    is_open = not any(node in plan.quantized_inputs or plan.assignment.refusal(node) for node in value.consumers())
    return is_matrix and is_open and is_only_summed(value)


def _rounded(array: Array) -> tuple[Array, Array] | None:
    """Which axis holds the channels is not known, so the scales run along whichever loses least."""
    # Trained weights lie about zero, unlike a table of anchors, windows or masks.
    if not np.isfinite(array).all() or abs(array.mean()) > array.std() / 2 or not array.any():
        return None
    choices = [(array.ndim - 1,), (array.ndim - 2,), tuple(range(1, array.ndim)), tuple(range(array.ndim))]
    long_enough = (axes for axes in choices if math.prod(array.shape[axis] for axis in axes) >= _FEWEST_FOR_A_SCALE)
    peaks = min(
        (np.abs(array).max(axes, keepdims=True) for axes in long_enough), key=lambda each: np.square(each).mean()
    )
    scales = np.maximum(peaks / 127, np.finfo(np.float32).tiny)
    qvalues = np.rint(array / scales).astype(np.int8)
    is_close = np.square(qvalues * scales - array).sum() <= np.square(array).sum() * 10 ** (-_LEAST_DB / 10)
    lost_share = 1 - np.count_nonzero(qvalues) / np.count_nonzero(array)
    return (qvalues, scales) if is_close and lost_share <= _MOST_LOST_SHARE else None
