"""The pair limit relies on how the runtime packs weights, so the result is checked against exact kernels."""

from quantkit.backend.plan.scheme import Scheme
from quantkit.core.errors import QuantkitError
from quantkit.evaluate.runners import can_show_saturation, saturates
from quantkit.pipeline.state import State


def may_saturate(state: State) -> bool:
    """Return whether its weights rely on the pair limit, and this CPU would show if that failed."""
    models = [part.built.model for part in state.parts.values() if part.built]
    return any(map(_has_pairs, state.schemes)) and can_show_saturation(models, state.workload.runtime)


def _has_pairs(scheme: Scheme) -> bool:
    is_limited = scheme.target.weight_limit == "pairs" and scheme.weight_type == "int8" and not scheme.reduce_range
    return is_limited and scheme.kind not in ("weight-only", "stored")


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
    return state.with_settings(reduce_range=True)
