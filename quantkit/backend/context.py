"""A model context holds one normalised model, with all that is needed to plan its quantization."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import onnx_ir as ir

from quantkit.backend.plan.assignment import Assignment, Choice, assign_from_flags
from quantkit.backend.plan.kernels import Obstacle
from quantkit.backend.plan.placement import make_plan
from quantkit.backend.plan.plan import Plan
from quantkit.backend.plan.precision import Reason
from quantkit.backend.plan.scheme import WIDE_OPSET, Form, Scheme
from quantkit.backend.plan.selection import Selection
from quantkit.calibration.statistics import Statistics
from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn
from quantkit.graph.layers import find_layers
from quantkit.graph.load import Source
from quantkit.graph.nodes import IN_FLOAT32, name_of, op, opset_of
from quantkit.graph.opset import in_opset_at_most, raise_opset
from quantkit.graph.trained import is_trained, trained_qparams
from quantkit.graph.weighted import find_products
from quantkit.options.catalog import Shapes
from quantkit.passes.prepare.prepare import prepared, simplify
from quantkit.passes.prepare.spell_out import spell_out_attention
from quantkit.runtime.providers import Runtime


@dataclass(frozen=True)
class Alternative:
    """An alternative is one of the schemes that `quantize` chooses from, with the precisions that it asks for."""

    scheme: Scheme
    assignment: Assignment


@dataclass(frozen=True)
class ModelContext:
    """The context pairs a model with the scheme, the precision asked of each node, and the runtime."""

    source: Source
    # The float model that plans are made on.
    base: ir.Model
    scheme: Scheme
    assignment: Assignment
    runtime: Runtime
    is_fused: bool = False
    # Where a run chooses among schemes, these are all of them, and the model is calibrated for the first.
    alternatives: Mapping[Form, Alternative] = field(default_factory=dict)

    def plan(self, statistics: Statistics | None = None) -> Plan:
        """Decide how each node runs. Without statistics, assume that every tensor can be quantized."""
        if statistics is None:
            return self._unmeasured_plan
        return make_plan(self.base, self.scheme, self.assignment, obstacles(statistics))

    @cached_property
    def _unmeasured_plan(self) -> Plan:
        return make_plan(self.base, self.scheme, self.assignment)

    def with_alternatives(self, others: Sequence[Scheme], selection: Selection) -> "ModelContext":
        """Return a context that can switch from its own scheme to any of these."""
        alternatives = {self.scheme.kind: Alternative(self.scheme, self.assignment)}
        stays_float16 = self.scheme.target.keeps_float16 and _has_float16_layers(self.source.model)
        for other in others:
            scheme = replace(other, in_float16=other.in_float16 or stays_float16)
            alternatives[scheme.kind] = Alternative(scheme, assign_from_flags(self.base, scheme, selection))
        return replace(self, alternatives=alternatives)

    def switched_to(self, form: Form) -> "ModelContext":
        """Return the context under the alternative of this form, at a higher opset if that needs one."""
        alternative = self.alternatives[form]
        base = self.base
        if opset_of(base) < alternative.scheme.opset:
            base = base.clone()
            raise_opset(base, alternative.scheme.opset)
        return replace(self, base=base, scheme=alternative.scheme, assignment=alternative.assignment)

    def with_settings(self, **settings: Any) -> "ModelContext":
        """Return a context with these fields changed in its scheme, and in each alternative."""
        alternatives = {}
        for form, alternative in self.alternatives.items():
            alternatives[form] = replace(alternative, scheme=replace(alternative.scheme, **settings))
        return replace(self, scheme=replace(self.scheme, **settings), alternatives=alternatives)

    def reassigned(self, choices: Mapping[str, Choice]) -> "ModelContext":
        """Return a context in which these nodes have new precisions, at a higher opset if 16 bits need one."""
        base = self.base
        formats = [choice.precision.activations for choice in choices.values()]
        needs_16_bits = any(activations and activations.type.bits > 8 for activations in formats)
        if needs_16_bits and opset_of(base) < WIDE_OPSET:
            base = base.clone()
            raise_opset(base, WIDE_OPSET)
        return replace(self, base=base, assignment=self.assignment.changed(choices))


def _has_float16_layers(model: ir.Model) -> bool:
    """Return whether any layer reads float16 weights directly, and not through a Cast."""
    weights = [product.weight for product in find_products(model) if "Cast" not in product.wrappers]
    return any(weight is not None and weight.dtype == ir.DataType.FLOAT16 for weight in weights)


def open_context(
    source: Source, scheme: Scheme, selection: Selection, runtime: Runtime, shapes: Shapes | None = None
) -> ModelContext:
    """Normalise a model, check that it can be quantized for the target, and assign each node its precision."""
    is_float16 = _has_float16_layers(source.model)
    if scheme.target.keeps_float16 and is_float16:
        scheme = replace(scheme, in_float16=True)
    newest_opset = scheme.target.newest_opset
    given = in_opset_at_most(source.model, newest_opset) if newest_opset else source.model
    base = prepared(given, scheme.opset, shapes)
    if not is_float16:
        # A few float16 tensors in a float32 model do not show that its other nodes need float32.
        for node in base.graph.all_nodes():
            node.meta.pop(IN_FLOAT32, None)
    if opset_of(base) < scheme.opset:
        raise QuantkitError(
            f"{source.label}: needs opset {scheme.opset} to be quantized, and cannot be converted. "
            "Export it with that opset or newer."
        )
    if scheme.target.gpu_kernels and "Attention" not in scheme.target.gpu_kernels.operators:
        spell_out_attention(base)
    simplify(base)
    if scheme.kind == "float16" and is_trained(base):
        warn(f"{source.label}: was trained with Q/DQ, which a float16 model leaves out. int8 would keep its scales.")
    for node in base.graph.all_nodes():
        if node.op_type.startswith(scheme.target.forbidden_ops):
            raise QuantkitError(
                f"{source.label}: has a {node.op_type} node ({node.name!r}), which the {scheme.target.name} target "
                "cannot run. Export the model without it, or use --target cpu."
            )
    if _is_wholly_quantized(base, scheme):
        raise QuantkitError(f"{source.label}: is already quantized, and has no float layer left. Pass the float model.")
    return ModelContext(source, base, scheme, assign_from_flags(base, scheme, selection), runtime)


def _is_wholly_quantized(model: ir.Model, scheme: Scheme) -> bool:
    """Return whether the model is quantized, other than by training, and has no float layer left."""
    has_quantized_layers = any(product.is_quantized for product in find_products(model))
    has_quantizers = any("Quantize" in op(node) for node in model.graph.all_nodes())
    if not (has_quantized_layers or has_quantizers) or is_trained(model):
        return False
    if scheme.kind == "float16":
        return not find_layers(model)
    return not make_plan(model, scheme, Assignment(scheme.precision)).layers


def obstacles(statistics: Statistics) -> Obstacle:
    """Return a function that says why these statistics do not let a tensor be quantized, or None if they do."""

    def obstacle(value: ir.Value) -> Reason | None:
        stats = statistics.get(name_of(value))
        if trained_qparams(value):
            return None
        if stats is None:
            return Reason.UNSEEN
        return None if stats.usable else Reason.UNBOUNDED

    return obstacle
