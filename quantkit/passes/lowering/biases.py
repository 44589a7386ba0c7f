"""This pass gives each MatMul a bias to correct, in a form that the runtime leaves alone.

Where it knows the shapes, the runtime turns MatMul and Add into a Gemm whose float bias keeps it off integers.
So a matrix product becomes a Gemm here, and a larger one gets a bias of its own rank, which does not fuse.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantkit.backend.draft import Changes, Draft
from quantkit.backend.plan.kernels import fallback
from quantkit.backend.plan.placement import FUSED, fusable, landing, needs_quantized_output
from quantkit.backend.plan.plan import Placement
from quantkit.backend.plan.precision import Reason
from quantkit.calibration.layer_inputs import input_stats
from quantkit.graph.editor import Editor
from quantkit.graph.layers import Layer
from quantkit.graph.nodes import array_of, input_of, name_of, rank_of
from quantkit.passes.prepare.simplify import matmul_to_gemm


def settle_matmul_biases(draft: Draft) -> Changes:
    """Give each integer MatMul a bias that can be corrected, and that the runtime will not fuse into a float Gemm."""
    plan = draft.plan
    editor = Editor(draft.model)
    changes = Changes()
    has_static_inputs = all(map(_has_static_shape, draft.model.graph.inputs))
    for layer in plan.integer_layers():
        node = layer.node
        stats = draft.statistics.get(name_of(layer.source))
        if layer.has_bias_input or not layer.is_linear:
            continue
        changes.places += 1
        correctable = input_stats(layer, draft.statistics) and plan.scheme.corrects_biases
        if correctable and not layer.bias_site() and node not in plan.quantized_outputs:
            zeros = editor.constant(np.zeros(layer.weight.rows, np.float32), f"{node.name}_bias")
            editor.after(node.outputs[0], "Add", [zeros], "bias")
        rank = rank_of(layer.source)
        if not rank and stats:
            rank = len(stats.shape)
        site = layer.bias_site()
        if not site or not rank:
            continue
        add, slot = site
        if rank == 2:
            if matmul_to_gemm(editor, node):
                changes.placements |= _gemm_placements(layer, plan.placements.get(add, Placement()), draft)
        elif has_static_inputs or _has_static_shape(layer.source):
            bias = array_of(input_of(add, slot))
            full_rank_shape = (1,) * (rank - bias.ndim) + bias.shape
            editor.set_input(add, slot, bias.reshape(full_rank_shape), f"{node.name}_bias")
    return changes


def _has_static_shape(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def _gemm_placements(layer: Layer, add: Placement, draft: Draft) -> dict[ir.Node, Placement]:
    """Place a Gemm that has absorbed its Add. It writes the Add's output, which may or may not be quantizable."""
    node = layer.node
    plan = draft.plan
    placement = plan.placements[node]
    target = plan.scheme.target
    if not add.rounds_output and not needs_quantized_output(node, target):
        return {node: replace(placement, rounds_output=False)}
    stats = draft.statistics.get(name_of(landing(node, plan.assignment)))
    if stats is None or not stats.usable:
        reason = Reason.UNBOUNDED if stats else Reason.UNSEEN
        return {node: fallback(layer, placement.precision, target, reason)}
    activation = fusable(node, plan.assignment)
    placements = {node: replace(placement, rounds_output=True, fused=activation)}
    if activation:
        placements[activation] = FUSED
    return placements
