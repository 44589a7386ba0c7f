"""`quantize-static` says here why it scales a model's tokens at run time, or which option kept it from doing so."""

from collections.abc import Sequence

from quantkit.backend.plan.assignment import suits_run_time_scales
from quantkit.backend.plan.precision import Reason
from quantkit.core.events import note
from quantkit.graph.trained import is_trained
from quantkit.options.declaration import flag_of
from quantkit.pipeline.state import State

# Skipping either of these steps asks for calibrated ranges.
_CALIBRATED_IF_SKIPPED = ("token-scales", "range-search")


def note_choice_of_scales(state: State, calibrating_keys: Sequence[str]) -> None:
    """Explain the choice between calibrated and run-time scales, for a model that run-time scales suit.

    `calibrating_keys` are the given options that ask for calibrated ranges, as they do even with a default value.
    """
    # A plan names each layer's scales itself.
    if not state.scheme.is_static or not state.scheme.target.scales_tokens or state.config.plan:
        return
    contexts = [part.context for part in state.parts.values()]
    reasons = {choice.reason for context in contexts for choice in context.assignment.choices.values()}
    if Reason.TOKENS in reasons:
        note(
            "Matrix products are scaled at run time, because this model is mostly products of tokens, which differ "
            "too much for one calibrated range. --method auto calibrates them anyway."
        )
        return
    flags = [flag_of(key) for key in calibrating_keys]
    flags += [f"--skip {step}" for step in _CALIBRATED_IF_SKIPPED if step in state.config.skip]
    models = [context.base for context in contexts]
    if flags and not any(map(is_trained, models)) and suits_run_time_scales(models):
        note(
            f"Matrix products get calibrated ranges because of {' and '.join(flags)}. Otherwise this model's tokens "
            "would be scaled at run time, which is usually more accurate."
        )
