"""Finds the constants that end up as weights of a sum, in which rounding errors average out.

Only the operators that are listed here are trusted. A divisor, an exponent, a threshold or an offset must stay exact.
"""

import onnx_ir as ir

from quantkit.graph.nodes import attribute, is_constant, op, operator_of, scalar_of
from quantkit.graph.operators import microsoft

_RECURRENT_WEIGHTS = (1, 2)
# The inputs that each operator multiplies by something else, before it sums the products.
_WEIGHT_SLOTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "DeformConv", microsoft("FusedConv")), (1,)),
    **dict.fromkeys(("MatMul", "Gemm", *map(microsoft, ("FusedMatMul", "FusedGemm", "GemmFastGelu"))), (0, 1)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), _RECURRENT_WEIGHTS),
    **dict.fromkeys(map(microsoft, ("Attention", "PackedAttention", "DecoderMaskedSelfAttention")), (1,)),
    microsoft("LongformerAttention"): (1, 4),
    microsoft("DecoderAttention"): (2, 3),
    microsoft("MoE"): (2, 4, 6),
}
_SUMS = ("ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL2")
# Each value of their first input comes out with the same relative error.
_CARRIERS = ("Div", "GatherElements", "GatherND", "Neg")
_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)


def is_only_summed(constant: ir.Value) -> bool:
    """Return whether every path from the constant ends in a sum, after nodes that only pick, move or scale it."""
    pending = [constant]
    seen = {constant}
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return False
        for node, slot in value.uses():
            if operator_of(node).reads_shape_only or _sums(node, slot):
                continue
            if not _carries(node, slot):
                return False
            pending += [output for output in node.outputs if output not in seen]
            seen.update(node.outputs)
    return True


def _sums(node: ir.Node, slot: int) -> bool:
    """Return whether the node adds up this input's values, or uses them as the weights of a sum."""
    if op(node) in _SUMS:
        return slot == 0
    slots = range(len(node.inputs)) if op(node) == "Einsum" else _WEIGHT_SLOTS.get(op(node), ())
    # Where another operand is the layer's weight, this one is its data, whose features may have any units.
    other_weights = (node.inputs[other] for other in slots if other != slot and other < len(node.inputs))
    is_data = not is_constant(node.inputs[slot]) and any(map(is_constant, other_weights))
    return slot in slots and not is_data


def _carries(node: ir.Node, slot: int) -> bool:
    """Return whether each value of this input comes out with about the same relative error."""
    match op(node):
        case "Mul" | "Concat":
            return True
        case "Cast":
            return attribute(node, "to") in _FLOATS
        case "Pow":
            return slot == 0 and scalar_of(node.inputs[1]) == 2
    return slot == 0 and (operator_of(node).moves_values or op(node) in _CARRIERS)
