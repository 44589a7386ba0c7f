"""The search looks for the fastest model that meets the gates. It serves `quantize`, --search and --max-float.

It tries each scheme on the whole model, then the best scheme for each part, and last more precision for single layers.
`quantize-static` and `quantize-dynamic` have one scheme, and so take only the last step.
"""

from dataclasses import replace
from functools import partial

from quantkit.backend.plan.scheme import Form
from quantkit.core.events import note, warn
from quantkit.core.modes import Mode
from quantkit.pipeline.run import run_after_calibration
from quantkit.pipeline.state import State
from quantkit.pipeline.verification import float_model_runs
from quantkit.search.layers import add_precision, spare_slow_layers
from quantkit.search.parts import mix_parts, replace_slower_parts
from quantkit.search.ranking import Change, Trial, is_too_large, passes
from quantkit.search.summary import with_search_report, with_unmeasured_choice
from quantkit.search.trials import Trials

# A model whose layers compute in float has about float's speed. Even fused, it does not gain this much.
_OUT_OF_FLOATS_REACH = 1.5
# Going from 8 bits to 4 multiplies a decoder's KL divergence by four at least, which is this margin.
_ROOM_FOR_FOUR_BITS_DB = 6.0
# A 4-bit model keeps the first of these shares of its weights in 8 bits that lets it meet the gates.
_EIGHT_BIT_SHARES = (0.0, 0.07, 0.17, 0.4)
# More precision costs speed, so a model is given it only if it leads the best one by this factor.
_WORTHWHILE_LEAD = 1.1


def search(calibrated: State) -> State:
    """Return the fastest model that meets the gates, or else the one that comes closest."""
    config = calibrated.config
    if config.plan or not float_model_runs(calibrated.samples.evaluator):
        return with_unmeasured_choice(run_after_calibration(calibrated))
    trials = Trials(calibrated)
    if config.search and not config.chooses_scheme and not trials.is_timed:
        note(f"{calibrated.scheme.target.name} does not run here, so the search goes by an estimate of time.")
    if trials.is_timed:
        _try_all_then_refine(trials)
    else:
        _try_in_order(trials)
    trials.time_the_contenders()
    best = trials.best()
    best.messages.deliver()
    passes_narrowly = best.margins.expected < 0 <= best.margins.held_out
    if passes_narrowly and not trials.has_default_gates:
        warn("The gates are met, but too narrowly to be sure of on other samples. Pass more samples.")
    state = with_search_report(trials.state_of(best), best, trials.seen)
    return replace(state, lap=best.lap)


def _try_all_then_refine(trials: Trials) -> None:
    """Measure every scheme that may win. Then give more precision to those that are fast but not accurate enough."""
    by_scheme = []
    for form in trials.calibrated.forms:
        if _may_win(form, trials):
            by_scheme.append(spare_slow_layers(trials, _try_scheme(trials, form)))
    starts = [*by_scheme, *mix_parts(trials, by_scheme)]
    for start in sorted(starts, key=lambda trial: -trial.speedup):
        best = trials.best()
        if not passes(best, trials.config) or start.speedup > _WORTHWHILE_LEAD * best.speedup:
            _refine(trials, start)
    replace_slower_parts(trials, by_scheme)


def _try_in_order(trials: Trials) -> None:
    """Take the schemes from the one that is usually fastest, and stop at the first that can meet the gates."""
    for form in trials.calibrated.forms:
        if not _may_win(form, trials):
            continue
        _refine(trials, _try_scheme(trials, form))
        if passes(trials.best(), trials.config):
            return


def _refine(trials: Trials, start: Trial) -> None:
    """Give some layers of a model more precision, if accuracy is what it lacks."""
    if start.is_accurate or is_too_large(start, trials.config):
        return
    state = trials.state_of(start)
    if state.scheme.kind == "float16":
        return
    # Whoever asks for 4 bits and sets no gate has chosen size over accuracy.
    wants_four_bits = trials.has_default_gates and any(scheme.weight_type == "int4" for scheme in state.schemes)
    if not wants_four_bits and state.samples.evaluator.dataset.real:
        add_precision(trials, start)


def _may_win(form: Form, trials: Trials) -> bool:
    """Return whether a scheme could give a better model than those that were measured so far."""
    if not trials.seen:
        return True
    calibrated = trials.calibrated
    state = calibrated.switched_to(form)
    if _repeats_earlier_scheme(form, calibrated):
        return False
    best = trials.best()
    if form == "weight-only":
        if all(is_too_large(trial, trials.config) for trial in trials.seen):
            return True
        # Only decoding, which reads every weight for one token, is faster from 4 bits.
        has_room = not trials.has_default_gates and best.margins.expected > _ROOM_FOR_FOUR_BITS_DB
        return has_room and any(plan.decodes for plan in state.plans)
    if form == "stored" and best.lap and passes(best, trials.config):
        return min(best.lap.part_speedups.values(), default=0) < _OUT_OF_FLOATS_REACH
    return True


def _repeats_earlier_scheme(form: Form, calibrated: State) -> bool:
    """Return whether an earlier scheme makes every layer compute as this one does."""
    earlier_forms = calibrated.forms[: calibrated.forms.index(form)]
    modes = _modes(calibrated.switched_to(form))
    return any(modes == _modes(calibrated.switched_to(earlier)) for earlier in earlier_forms)


def _modes(state: State) -> list[Mode]:
    """Return how each layer would compute, which shows whether two schemes come to the same model."""
    modes: list[Mode] = []
    for part in state.parts.values():
        plan = part.context.plan()
        modes += map(plan.mode, plan.layers)
    return modes


def _try_scheme(trials: Trials, form: Form) -> Trial:
    """Measure one scheme on every part. A 4-bit model gets only the zero points and 8-bit layers that it needs."""
    state = trials.calibrated.switched_to(form)
    config = trials.config
    follows_gates = config.chooses_scheme and (not trials.has_default_gates or config.max_bytes is not None)
    if state.scheme.weight_type != "int4" or not follows_gates:
        return trials.attempt(partial(run_after_calibration, state), Change(), is_start=True)
    fastest_first = [state.with_settings(eight_bit_share=share) for share in _EIGHT_BIT_SHARES]
    if state.scheme.target.takes_signed_block_scales:
        fastest_first.insert(0, state.with_settings(eight_bit_share=0.0, has_zero_points=False))
    for variant in fastest_first:
        build = partial(run_after_calibration, variant)
        trial = trials.attempt(build, Change(), is_start=True)
        if trial.is_accurate or is_too_large(trial, config):
            break
    return trial
