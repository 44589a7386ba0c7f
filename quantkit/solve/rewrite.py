"""The float rewrites, in order. Each changes the graph, so the plan is made again after it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.calibration.methods import RangeMethod
from quantkit.calibration.statistics import Statistics
from quantkit.graph.editor import Editor, prune
from quantkit.graph.nodes import name_of, op
from quantkit.graph.simplify import matmul_to_gemm
from quantkit.plan.placement import make_plan
from quantkit.plan.plan import Plan
from quantkit.plan.scheme import Scheme
from quantkit.plan.selection import Selection
from quantkit.plan.weights import UNSEEN
from quantkit.solve.equalize import equalize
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


def rewrite(base: ir.Model, scheme: Scheme, selection: Selection, measured: Statistics, method: RangeMethod) -> Rewritten:
    """A copy of the model that computes the same, and quantizes better."""
    model, statistics, steps = base.clone(), dict(measured), {}

    def replan(lowering: bool = False) -> Plan:
        return make_plan(model, scheme, selection, obstacles(statistics), lowering)

    lower_channel_arithmetic(model, replan(lowering=True))
    if "bias-correction" not in scheme.skip:
        _give_matmuls_a_bias(model, replan(), statistics)
    for name, step in (("equalize", equalize), ("smooth", smooth)):
        if name not in scheme.skip:
            steps[name] = step(model, replan(), statistics, method)
    prune(model)
    return Rewritten(model, replan(), statistics, steps)


def _give_matmuls_a_bias(model: ir.Model, plan: Plan, statistics: Statistics) -> None:
    editor = Editor(model)
    for layer in plan.integer_layers():
        node, stats = layer.node, statistics.get(name_of(layer.source))
        has_means = stats is not None and stats.sums is not None
        if op(node) == "MatMul" and layer.is_linear and has_means and not layer.bias_site() and node not in plan.grid_outputs:
            zeros = editor.constant(np.zeros(layer.weight.rows, np.float32), f"{node.name}_bias")
            editor.after(node.outputs[0], "Add", [zeros], "bias")
            matmul_to_gemm(node)
