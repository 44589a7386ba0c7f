"""One model, normalised and ready to be planned."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from quantkit.backend.plan.assignment import Assignment, Choice, assign_from_flags
from quantkit.backend.plan.kernels import Obstacle
from quantkit.backend.plan.placement import make_plan
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.precision import Reason
from quantkit.backend.plan.scheme import WIDE_OPSET, Scheme
from quantkit.backend.plan.selection import Selection
from quantkit.calibration.statistics import Statistics
from quantkit.core.errors import QuantkitError
from quantkit.graph.load import Source
from quantkit.graph.nodes import name_of, op, opset_of
from quantkit.graph.opset import raise_opset
from quantkit.graph.trained import is_trained, trained_qparams
from quantkit.graph.weighted import find_products
from quantkit.options.catalog import Shapes
from quantkit.passes.prepare.prepare import prepared, simplify
from quantkit.runtime.providers import Runtime


@dataclass(frozen=True)
class ModelContext:
    source: Source
    # The float model that plans are made on.
    base: ir.Model
    scheme: Scheme
    assignment: Assignment
    runtime: Runtime
    is_fused: bool = False

    def plan(self, statistics: Statistics | None = None) -> Plan:
        """Without statistics, every tensor is taken to fit a grid."""
        if statistics is None:
            return self._unmeasured_plan
        return make_plan(self.base, self.scheme, self.assignment, obstacles(statistics))

    @cached_property
    def _unmeasured_plan(self) -> Plan:
        return make_plan(self.base, self.scheme, self.assignment)

    def reassigned(self, choices: Mapping[str, Choice]) -> "ModelContext":
        base, formats = self.base, [choice.precision.activations for choice in choices.values()]
        if any(each and each.type.bits > 8 for each in formats) and opset_of(base) < WIDE_OPSET:
            raise_opset(base := base.clone(), WIDE_OPSET)
        return replace(self, base=base, assignment=self.assignment.changed(choices))


def _has_float16_layers(model: ir.Model) -> bool:
    weights = (each for each in find_products(model) if each.weight is not None and "Cast" not in each.wrappers)
    return any(each.weight is not None and each.weight.dtype == ir.DataType.FLOAT16 for each in weights)


def open_context(
    source: Source, scheme: Scheme, selection: Selection, runtime: Runtime, shapes: Shapes | None = None
) -> ModelContext:
    if scheme.target.keeps_float16 and _has_float16_layers(source.model):
        scheme = replace(scheme, in_float16=True)
    base = prepared(source.model, scheme.opset, shapes)
    if opset_of(base) < scheme.opset:
        raise QuantkitError(
            f"{source.label}: needs opset {scheme.opset} to be quantized, and cannot be converted. "
            "Export it with that opset or newer."
        )
    simplify(base)
    nodes = list(base.graph.all_nodes())
    if blocked := next((node for node in nodes if node.op_type.startswith(scheme.target.forbidden_ops)), None):
        raise QuantkitError(
            f"{source.label}: has a {blocked.op_type} node ({blocked.name!r}), which the {scheme.target.name} target "
            "cannot run. Export the model without it, or use --target cpu."
        )
    already = any(each.is_quantized for each in find_products(base)) or any("Quantize" in op(node) for node in nodes)
    if already and not is_trained(base) and not make_plan(base, scheme, Assignment(scheme.precision)).layers:
        raise QuantkitError(f"{source.label}: is already quantized, and has no float layer left. Pass the float model.")
    return ModelContext(source, base, scheme, assign_from_flags(base, scheme, selection), runtime)


def obstacles(statistics: Statistics) -> Obstacle:
    def obstacle(value: ir.Value) -> Reason | None:
        stats = statistics.get(name_of(value))
        if trained_qparams(value):
            return None
        if stats is None:
            return Reason.UNSEEN
        return None if stats.usable else Reason.UNBOUNDED

    return obstacle
