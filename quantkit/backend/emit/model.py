"""This module applies a plan and its parameters to a whole model."""

import onnx_ir as ir

from quantkit.backend.emit.blocks import write_blocks
from quantkit.backend.emit.dynamic import write_dynamic
from quantkit.backend.emit.openvino_forms import write_for_openvino
from quantkit.backend.emit.qdq import write_qdq
from quantkit.backend.emit.qoperator import write_qoperator
from quantkit.backend.emit.stored import write_stored
from quantkit.backend.emit.tensorrt import dequantize_constants_first, write_dequantized_blocks
from quantkit.backend.emit.wiring import Wiring
from quantkit.backend.plan.parameters import Parameters
from quantkit.backend.plan.plan import Plan
from quantkit.core.modes import Mode
from quantkit.graph.editor import prune
from quantkit.graph.nodes import KEPT_FLOAT, is_float, op, operator_of

_WEIGHT_WRITERS = {Mode.STORED: write_stored, Mode.DYNAMIC: write_dynamic, Mode.BLOCKS: write_blocks}


def emit(plan: Plan, parameters: Parameters) -> ir.Model:
    """Turn the float model that the plan is about into the quantized one, in place."""
    model = plan.model
    wiring = Wiring(plan, parameters)
    write_integer = write_qoperator if plan.scheme.kind == "qoperator" else write_qdq
    fused_activations = set(plan.fused.values())
    for node in list(model.graph.all_nodes()):
        if node in fused_activations:
            continue
        quantized_slots = plan.quantized_inputs.get(node, ())
        if plan.scheme.target.npu_ops and not quantized_slots and any(map(is_float, node.inputs)):
            # The mark tells the checker that this node is outside Q/DQ on purpose.
            node.doc_string = KEPT_FLOAT
        for slot, value in enumerate(node.inputs):
            if value in wiring.written and slot not in quantized_slots:
                assert value is not None
                node.replace_input_with(slot, _for_float_reader(wiring, value, node))
        if node in parameters.biases:
            plan.layers[node].write_bias(wiring.editor, parameters.biases[node])
        if quantized_slots:
            write_integer(wiring, node, plan.quantized_outputs.get(node, ()))
        elif plan.mode(node) is Mode.BLOCKS and plan.scheme.target.built_by_tensorrt:
            write_dequantized_blocks(wiring, plan.layers[node])
        elif node in plan.layers:
            write_layer = _WEIGHT_WRITERS[plan.mode(node)]
            write_layer(wiring, plan.layers[node])
    if plan.scheme.target.built_by_tensorrt:
        dequantize_constants_first(wiring.editor)
    prune(model)
    if plan.scheme.target.needs_openvino_forms:
        write_for_openvino(model)
    return model


def _for_float_reader(wiring: Wiring, value: ir.Value, node: ir.Node) -> ir.Value:
    """Return what a float node should read in place of a tensor that exists only as integers."""
    if operator_of(node).reads_shape_only and wiring.plan.scheme.target.shapes_from_quantized:
        return wiring.written[value]
    restored = wiring.restored(value, node)
    if op(node) not in ("Conv", "ConvTranspose", "Gemm") or wiring.plan.mode(node) not in (Mode.FLOAT, Mode.STORED):
        return restored
    # Between DQ and Q, ONNX Runtime would quantize these weights itself, badly. A copy keeps it away.
    op_type, input_count = wiring.plan.scheme.target.copy_op
    copy = wiring.shared_node(node, op_type, [restored] * input_count, f"{value.name}_in_float")
    copy.doc_string = node.doc_string if node.doc_string == KEPT_FLOAT else None
    return copy.outputs[0]
