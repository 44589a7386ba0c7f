"""The ranges that a Q/DQ model's activation grids cover."""

import numpy as np
import onnx_ir as ir

from quantkit.calibration.tables.table import Table, symmetric
from quantkit.graph.nodes import array_of, input_of, name_of, op, optional_input, scalar_of
from quantkit.graph.weighted import constant_behind


def read(model: ir.Model) -> Table:
    ranges = {}
    for node in model.graph.all_nodes():
        if op(node) != "QuantizeLinear" or constant_behind(input_of(node))[0] is not None:
            continue
        scale, zero_value = scalar_of(node.inputs[1]), optional_input(node, 2)
        zero_point = 0.0 if zero_value is None else scalar_of(zero_value)
        dtype = np.dtype(np.uint8) if zero_value is None or zero_point is None else array_of(zero_value).dtype
        if scale is None or zero_point is None or dtype.kind not in "iu":
            continue
        limits = np.iinfo(dtype)
        covered = (limits.min - zero_point) * scale, (limits.max - zero_point) * scale
        # A symmetric grid leaves its lowest code unused, so its scale comes back unchanged from amax / 127.
        ranges[_float_name(node)] = symmetric(covered[1]) if dtype.kind == "i" and zero_point == 0 else covered
    return Table(ranges)


def _float_name(quantize: ir.Node) -> str:
    """A graph output keeps its name on the far side of the pair."""
    outputs = (
        value for reader in quantize.outputs[0].consumers() for value in reader.outputs if value.is_graph_output()
    )
    return name_of(next(outputs, input_of(quantize)))
