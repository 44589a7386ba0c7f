"""For an NPU, this pass puts Q/DQ around every float node, so that the graph stays on the device in one piece."""

import numpy as np
import onnx_ir as ir

from quantkit.backend.draft import Changes, Draft
from quantkit.backend.plan.placement import ENCLOSED
from quantkit.backend.plan.plan import Placement
from quantkit.backend.plan.precision import SIXTEEN_BITS, Precision, Reason
from quantkit.calibration.statistics import LARGEST_SIGNAL
from quantkit.core.modes import Mode
from quantkit.graph.nodes import (
    array_of,
    float_slots,
    input_of,
    is_constant,
    is_finite,
    is_float,
    name_of,
    only_moves_values,
    op,
)
from quantkit.graph.roles import is_multiplier
from quantkit.graph.shapes import infer_shapes


def enclose(draft: Draft) -> Changes:
    """Quantize the nodes that are still float. A CPU keeps them so because 8 bits serve them badly, so they get 16."""
    plan = draft.plan
    changes = Changes()
    infer_shapes(draft.model)
    written_formats = {value: plan.activations(node) for value, node in plan.writers.items()}

    def can_quantize(value: ir.Value) -> bool:
        if is_constant(value):
            return is_finite(value) and float(np.abs(array_of(value)).max(initial=0)) < LARGEST_SIGNAL
        if value.dtype != ir.DataType.FLOAT:
            return False
        stats = draft.statistics.get(name_of(value))
        return value in written_formats or is_multiplier(value) or bool(stats and stats.usable)

    for node, placement in plan.placements.items():
        is_undecided = placement in (ENCLOSED, Placement()) and op(node) in plan.scheme.target.npu_ops
        slots = tuple(slot for slot in float_slots(node) if op(input_of(node, slot).producer()) != "DequantizeLinear")
        if not is_undecided or not slots or op(node) in ("Cast", "QuantizeLinear", "DequantizeLinear"):
            continue
        results = [value for value in node.outputs if is_float(value)]
        moves_values = only_moves_values(node)
        needing_ranges = [input_of(node, slot) for slot in slots]
        if not moves_values:
            needing_ranges += results
        if not all(map(can_quantize, needing_ranges)):
            changes.placements[node] = Placement(reason=Reason.UNBOUNDED)
            continue
        if moves_values:
            tensor_format = written_formats.get(input_of(node), SIXTEEN_BITS)
        elif op(node) == "MatMul":
            tensor_format = plan.assignment.of(node).precision.activations or SIXTEEN_BITS
        else:
            tensor_format = SIXTEEN_BITS
        precision = Precision(Mode.INTEGER, tensor_format)
        changes.placements[node] = Placement(precision, Reason.ENCLOSED, slots, rounds_output=bool(results))
        written_formats |= dict.fromkeys(results, tensor_format)
    changes.places = len(changes.placements)
    return changes
