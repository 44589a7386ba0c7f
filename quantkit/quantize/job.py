"""One model, normalised and ready to be planned."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import onnx_ir as ir

from quantkit.calibration.statistics import Statistics
from quantkit.core.errors import QuantkitError
from quantkit.core.options import Shapes
from quantkit.graph.load import Source
from quantkit.graph.nodes import op, opset_of
from quantkit.graph.opset import raise_opset
from quantkit.graph.passes.prepare import prepared, simplify
from quantkit.graph.trained import is_trained
from quantkit.graph.weighted import find_products
from quantkit.quantize.plan.assignment import Assignment, Choice, assign_from_flags
from quantkit.quantize.plan.placement import make_plan
from quantkit.quantize.plan.plan import Plan
from quantkit.quantize.plan.scheme import WIDE_OPSET, Scheme
from quantkit.quantize.plan.selection import Selection
from quantkit.quantize.rewrite import obstacles
from quantkit.runtime.providers import Runtime


@dataclass(frozen=True)
class Job:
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

    def reassigned(self, choices: Mapping[str, Choice]) -> "Job":
        base, formats = self.base, [choice.precision.activations for choice in choices.values()]
        if any(each and each.type.bits > 8 for each in formats) and opset_of(base) < WIDE_OPSET:
            raise_opset(base := base.clone(), WIDE_OPSET)
        return replace(self, base=base, assignment=self.assignment.changed(choices))


def _has_float16_layers(model: ir.Model) -> bool:
    weights = (each for each in find_products(model) if each.weight is not None and "Cast" not in each.wrappers)
    return any(each.weight is not None and each.weight.dtype == ir.DataType.FLOAT16 for each in weights)


def open_job(
    source: Source, scheme: Scheme, selection: Selection, runtime: Runtime, shapes: Shapes | None = None
) -> Job:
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
    return Job(source, base, scheme, assign_from_flags(base, scheme, selection), runtime)
