"""The float rewrites, in order. Each changes the graph, so the plan is made again after it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.calibration.methods import RangeMethod
from quantkit.calibration.statistics import Statistics
from quantkit.graph.editor import Editor, prune
from quantkit.graph.nodes import array_of, input_of, name_of, op, rank_of
from quantkit.graph.simplify import matmul_to_gemm
from quantkit.plan.placement import make_plan
from quantkit.plan.plan import Plan
from quantkit.plan.scheme import Scheme
from quantkit.plan.selection import Selection
from quantkit.plan.weights import UNSEEN
from quantkit.solve.channels import input_stats
from quantkit.solve.equalize import equalize
from quantkit.solve.heads import lower_heads
from quantkit.solve.lowering import lower_channel_arithmetic
from quantkit.solve.smooth import smooth


@dataclass(frozen=True)
class Rewritten:
    model: ir.Model
    plan: Plan
    statistics: Statistics
    # How many places each step changed.
    steps: dict[str, int]


def obstacles(statistics: Statistics) -> Callable[[ir.Value], str | None]:
    def obstacle(value: ir.Value) -> str | None:
        stats = statistics.get(name_of(value))
        if stats is None:
            return UNSEEN
        return None if stats.usable else "its input or output held non-finite or enormous values"

    return obstacle


def rewrite(
    base: ir.Model, scheme: Scheme, selection: Selection, measured: Statistics, method: RangeMethod
) -> Rewritten:
    """A copy of the model that computes the same, and quantizes better."""
    model, statistics, steps = base.clone(), dict(measured), {}

    def replan(lowering: bool = False) -> Plan:
        return make_plan(model, scheme, selection, obstacles(statistics), lowering)

    lower_channel_arithmetic(model, replan(lowering=True))
    _settle_matmul_biases(model, replan(), statistics)
    for name, step in (("equalize", equalize), ("smooth", smooth)):
        if name not in scheme.skip:
            steps[name] = step(model, replan(), statistics, method)
    if scheme.target.spares_output_grids:
        lower_heads(model, replan(), statistics)
    prune(model)
    return Rewritten(model, replan(), statistics, steps)


def _settle_matmul_biases(model: ir.Model, plan: Plan, statistics: Statistics) -> None:
    """Give each MatMul a bias to correct, in a form that the runtime leaves alone.

    Where it knows the shapes, the runtime turns MatMul and Add into a Gemm whose float bias keeps it off integers.
    So a matrix product becomes a Gemm here, and a larger one gets a bias of its own rank, which does not fuse.
    """
    editor = Editor(model)
    fixed_inputs = all(value.shape is not None and value.shape.is_static() for value in model.graph.inputs)
    for layer in plan.integer_layers():
        node, stats = layer.node, statistics.get(name_of(layer.source))
        if op(node) != "MatMul" or not layer.is_linear:
            continue
        correctable = input_stats(layer, statistics) and "bias-correction" not in plan.scheme.skip
        if correctable and not layer.bias_site() and node not in plan.grid_outputs:
            editor.after(
                node.outputs[0],
                "Add",
                [editor.constant(np.zeros(layer.weight.rows, np.float32), f"{node.name}_bias")],
                "bias",
            )
        rank, site = rank_of(layer.source) or (stats and len(stats.shape)), layer.bias_site()
        if site and rank == 2:
            matmul_to_gemm(editor, node)
        elif site and rank and (fixed_inputs or (layer.source.shape is not None and layer.source.shape.is_static())):
            bias = array_of(input_of(*site))
            editor.set_input(*site, bias.reshape((1,) * (rank - bias.ndim) + bias.shape), f"{node.name}_bias")
