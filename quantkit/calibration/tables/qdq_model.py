"""This module reads the ranges that a Q/DQ model's activation quantizers cover."""

import numpy as np
import onnx_ir as ir

from quantkit.calibration.tables.table import Table, symmetric
from quantkit.core.types import Range
from quantkit.graph.nodes import array_of, input_of, name_of, op, optional_input, scalar_of
from quantkit.graph.weighted import constant_behind


def read(model: ir.Model) -> Table:
    """Return the range of each activation that a QuantizeLinear reads with one constant scale."""
    ranges = {}
    for node in model.graph.all_nodes():
        if op(node) != "QuantizeLinear":
            continue
        weights, _ = constant_behind(input_of(node))
        covered = _covered_range(node) if weights is None else None
        if covered is not None:
            ranges[_float_name(node)] = covered
    return Table(ranges)


def _covered_range(quantize: ir.Node) -> Range | None:
    """Return the range of a QuantizeLinear, or None unless it has an integer type and scalar constant parameters."""
    scale = scalar_of(quantize.inputs[1])
    zero_value = optional_input(quantize, 2)
    zero_point = 0.0 if zero_value is None else scalar_of(zero_value)
    if scale is None or zero_point is None:
        return None
    dtype = np.dtype(np.uint8) if zero_value is None else array_of(zero_value).dtype
    if dtype.kind not in "iu":
        return None
    limits = np.iinfo(dtype)
    low = (limits.min - zero_point) * scale
    high = (limits.max - zero_point) * scale
    if dtype.kind == "i" and zero_point == 0:
        # A symmetric quantizer leaves its lowest integer unused, so its scale comes back unchanged from amax / 127.
        return symmetric(high)
    return low, high


def _float_name(quantize: ir.Node) -> str:
    """Return the tensor's name in the float model. A graph output keeps its name on the far side of the Q/DQ pair."""
    for reader in quantize.outputs[0].consumers():
        for value in reader.outputs:
            if value.is_graph_output():
                return name_of(value)
    return name_of(input_of(quantize))
