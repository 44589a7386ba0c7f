"""For an NPU: grids around every node that is still float, so that the graph stays on the device in one piece."""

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
    """What a CPU would keep in float is what 8 bits serve badly, so it gets 16."""
    plan, changes = draft.plan, Changes()
    infer_shapes(draft.model)
    written = {value: plan.activations(node) for value, node in plan.writers.items()}

    def fits(value: ir.Value) -> bool:
        if is_constant(value):
            return is_finite(value) and float(np.abs(array_of(value)).max(initial=0)) < LARGEST_SIGNAL
        stats = draft.statistics.get(name_of(value))
        return value.dtype == ir.DataType.FLOAT and (
            value in written or is_multiplier(value) or bool(stats and stats.usable)
        )

    for node, own in plan.placements.items():
        is_open = own in (ENCLOSED, Placement()) and op(node) in plan.scheme.target.npu_ops
        slots = tuple(slot for slot in float_slots(node) if op(input_of(node, slot).producer()) != "DequantizeLinear")
        if not is_open or not slots or op(node) in ("Cast", "QuantizeLinear", "DequantizeLinear"):
            continue
        results, moves = [value for value in node.outputs if is_float(value)], only_moves_values(node)
        if not all(fits(value) for value in (*(input_of(node, slot) for slot in slots), *(() if moves else results))):
            changes.placements[node] = Placement(reason=Reason.UNBOUNDED)
            continue
        asked = plan.assignment.of(node).precision.activations or SIXTEEN_BITS
        form = written.get(input_of(node), SIXTEEN_BITS) if moves else asked if op(node) == "MatMul" else SIXTEEN_BITS
        changes.placements[node] = Placement(Precision(Mode.INTEGER, form), Reason.ENCLOSED, slots, bool(results))
        written |= dict.fromkeys(results, form)
    changes.places = len(changes.placements)
    return changes
