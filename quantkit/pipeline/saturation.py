"""The pair limit relies on how the runtime packs weights, so the result is checked against exact kernels."""

from dataclasses import replace

from quantkit.core.errors import QuantkitError
from quantkit.evaluate.runners import can_show_saturation, saturates
from quantkit.pipeline.state import Part, State


def may_saturate(state: State) -> bool:
    """Return whether its weights rely on the pair limit, and this CPU would show if that failed."""
    scheme = state.scheme
    has_pairs = scheme.target.weight_limit == "pairs" and scheme.weight_type == "int8" and not scheme.reduce_range
    models = [part.built.model for part in state.parts.values() if part.built]
    return has_pairs and scheme.kind != "weight-only" and can_show_saturation(models, state.workload.runtime)


def shows_saturation(state: State) -> bool:
    """Run the first sample on the usual kernels and on exact ones, and return whether the outputs differ."""
    models = {name: part.built.model for name, part in state.parts.items() if part.built}
    reference = state.samples.evaluator.reference
    # The exact kernels need a copy of the weights of their own, so the float model is unloaded to make room.
    if state.samples.evaluator.dataset.real:
        reference.release()
    try:
        _, feed = reference.first()
        outputs = state.runner().run(feed)
    except QuantkitError:
        # The final check says whether that is the fault of the model or of its inputs.
        return False
    return saturates(models, state.workload.runner, outputs, feed, state.workload.runtime)


def with_seven_bits(state: State) -> State:
    """Return the initial state with a scheme of 7-bit weights, whose sums fit in 16 bits in any order."""
    parts = {
        name: Part(replace(part.context, scheme=replace(part.context.scheme, reduce_range=True)))
        for name, part in state.parts.items()
    }
    return replace(state, parts=parts)
