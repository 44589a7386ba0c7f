"""Giving each MatMul a bias to correct, in a form that the runtime leaves alone.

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
    plan, editor, changes = draft.plan, Editor(draft.model), Changes()
    fixed_inputs = all(value.shape is not None and value.shape.is_static() for value in draft.model.graph.inputs)
    for layer in plan.integer_layers():
        node, stats = layer.node, draft.statistics.get(name_of(layer.source))
        if layer.has_bias_input or not layer.is_linear:
            continue
        changes.places += 1
        correctable = input_stats(layer, draft.statistics) and plan.scheme.corrects_biases
        if correctable and not layer.bias_site() and node not in plan.quantized_outputs:
            zeros = editor.constant(np.zeros(layer.weight.rows, np.float32), f"{node.name}_bias")
            editor.after(node.outputs[0], "Add", [zeros], "bias")
        rank, site = rank_of(layer.source) or (stats and len(stats.shape)), layer.bias_site()
        if site and rank == 2:
            if matmul_to_gemm(editor, node):
                changes.placements |= _as_gemm(layer, plan.placements.get(site[0], Placement()), draft)
        elif site and rank and (fixed_inputs or (layer.source.shape is not None and layer.source.shape.is_static())):
            bias = array_of(input_of(*site))
            editor.set_input(*site, bias.reshape((1,) * (rank - bias.ndim) + bias.shape), f"{node.name}_bias")
    return changes


def _as_gemm(layer: Layer, add: Placement, draft: Draft) -> dict[ir.Node, Placement]:
    """The node now puts out what its Add did, which may or may not be able to have a grid."""
    node, plan = layer.node, draft.plan
    own, target = plan.placements[node], plan.scheme.target
    if not add.rounds_output and not needs_quantized_output(node, target):
        return {node: replace(own, rounds_output=False)}
    stats = draft.statistics.get(name_of(landing(node, plan.assignment)))
    if stats is None or not stats.usable:
        return {node: fallback(layer, own.precision, target, Reason.UNBOUNDED if stats else Reason.UNSEEN)}
    activation = fusable(node, plan.assignment)
    return {node: replace(own, rounds_output=True, fused=activation)} | ({activation: FUSED} if activation else {})
