"""These checks find how much of the built model runs on integers, and whether it keeps its target's rules."""

import onnx_ir as ir

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.checker import UNQUANTIZED, Rule, check_target
from quantkit.backend.plan.offload import offload
from quantkit.backend.plan.precision import Reason
from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn
from quantkit.core.modes import Mode
from quantkit.evaluate.kernels import integer_share, kernel_census
from quantkit.evaluate.runners import QUANTIZED_LABEL
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import name_of
from quantkit.graph.trained import trained_weights
from quantkit.graph.weighted import float_weights
from quantkit.pipeline.build import Built
from quantkit.pipeline.state import State
from quantkit.report.figures import counted
from quantkit.report.models import IntegerShare, Kernel, WeightBytes

# These say why a node computes in float, and not why its constants are stored so.
_NOT_ABOUT_WEIGHTS = (Reason.NO_WEIGHTS, Reason.AFTER_LAST_LAYER, Reason.BETWEEN_FLOATS)
_FLOAT32_BYTES = 4


def check_against_target(state: State) -> IntegerShare | None:
    """Refuse a model that breaks its target's rules.

    Return how many of the user's weighted nodes run on integers, where the target's runtime can be asked.
    """
    target = state.scheme.target
    counts_kernels = target.runs_on_cpu_provider and state.scheme.kind != "float16"
    census = []
    for part in state.parts.values():
        if not part.built:
            continue
        _check_rules(part.context, part.built)
        if counts_kernels:
            census.extend(_kernels(part.built))
        elif not target.has_fused_operators:
            _warn_of_cpu_fallbacks(part.context, part.built)
    return integer_share(census) if counts_kernels else None


def count_weight_bytes(state: State) -> WeightBytes:
    """Count the bytes of the float weights before and after, and warn if most of them stay float."""
    total = 0
    sizes_left: list[tuple[ir.Value, int]] = []
    for part in state.parts.values():
        if part.built:
            total += sum(float_weights(part.context.base).values())
            for value, size in float_weights(part.built.model).items():
                if part.context.scheme.kind != "float16" or value.dtype == ir.DataType.FLOAT:
                    sizes_left.append((value, size))
    still_float = min(sum(size for _, size in sizes_left), total)
    # A GPU provider's convolutions are meant to be in float16.
    is_as_meant = state.scheme.target.has_only_blocks and state.scheme.in_float16
    # Where all the weights stay float, the verdict says so.
    if total / 2 < still_float < total and not is_as_meant:
        largest, _ = max(sizes_left, key=lambda entry: entry[1])
        reader = largest.consumers()[0]
        warn(
            f"{still_float / total:.0%} of the weights' bytes stay float. The largest are those of the "
            f"{reader.op_type} {reader.name!r}: {_why_weights_stay_float(reader, state)}."
        )
    return WeightBytes(_FLOAT32_BYTES * total, _FLOAT32_BYTES * still_float)


def _why_weights_stay_float(node: ir.Node, state: State) -> str:
    for part in state.parts.values():
        placement = part.built.placements.get(name_of(node)) if part.built else None
        if placement and placement.reason:
            if placement.reason in _NOT_ABOUT_WEIGHTS:
                break
            return placement.reason.text(state.scheme.target.name)
    return "8 bits do not suit its values"


def _check_rules(context: ModelContext, built: Built) -> None:
    """Raise for a rule that this run broke, and warn of one that the user's model broke already."""
    target = context.scheme.target
    inherited = set()
    for violation in check_target(context.base, target):
        if violation.rule not in UNQUANTIZED:
            inherited.add(violation.where)
    for node, layer in find_layers(context.base).items():
        if trained_weights(layer.weight.value):
            inherited.add(name_of(node))
    for violation in check_target(built.model, target):
        # The verdict reports the first. The second is the float model's, and is warned of as a node left to the CPU.
        if violation.rule in (Rule.NOTHING_QUANTIZED, Rule.COMPILES):
            continue
        if violation.where not in inherited:
            raise QuantkitError(
                f"The result breaks a rule of {target.name} at {violation.where!r}: {violation.text}. "
                "Exclude that node, and please report this."
            )
        warn(f"A part that was already quantized breaks a rule of {target.name}: {violation.text}.")


def _warn_of_cpu_fallbacks(context: ModelContext, built: Built) -> None:
    """Warn of the nodes that the target's accelerator would not take."""
    target = context.scheme.target
    fallbacks = offload(built.model, target, None).fallbacks
    if fallbacks:
        count = counted(len(fallbacks), "node")
        warn(f"{target.name} leaves {count} to the CPU, such as {fallbacks[0].name!r}: {fallbacks[0].reason}.")


def _kernels(built: Built) -> list[Kernel]:
    """Return the kernels that the runtime picks, and warn of float ones where the plan has integers."""
    census = kernel_census(built.model, QUANTIZED_LABEL)
    planned = {name for name, placement in built.placements.items() if placement.precision.mode is Mode.INTEGER}
    missed = [kernel for kernel in census if kernel.name in planned and not kernel.integer]
    if missed:
        warn(
            f"The runtime runs {counted(len(missed), 'quantized node')} in float, such as {missed[0].name!r}: "
            f"{missed[0].reason}."
        )
    return census
