"""High effort: fitting layer by layer, kept only if it beats the default on samples that it has not seen."""

from dataclasses import replace

from quantkit.algorithms.reconstruction.layers import refittable_layers
from quantkit.core.errors import UsageError
from quantkit.core.events import note, warn
from quantkit.evaluate.evaluator import closeness_db
from quantkit.evaluate.fidelity import decibels
from quantkit.options.declaration import warn_of_no_effect
from quantkit.pipeline.state import State
from quantkit.report.models import Contest
from quantkit.report.verdict import Check

# An eighth of the samples, up to this many, tell whether fitting helped.
_MOST_HELD_OUT = 16
# A search fits on fewer samples than high effort does, and a replayed plan on the same ones.
SEARCH_SAMPLES = 48
# Agreements that lie closer than this, in points, differ by chance on so few samples.
_TELLING_POINTS = 3.0


def refit_if_better(state: State) -> State:
    default = state.built().reporting(effort="high")
    data = state.samples.real
    if data is None or len(data.samples) < 2:
        warn("--effort high needs at least two samples, one of them to check on; the default result is kept.")
        return default
    if not any(refittable_layers(part.replanned().draft.plan) for part in state.parts.values()):
        warn_of_no_effect(["effort high"], "no layer runs on integers, outside a subgraph, with weights of its own")
        return default
    fit_on, held_out = data.split(min(max(1, len(data.samples) // 8), _MOST_HELD_OUT), state.workload.data.seed)
    fitted = default.refitted(fit_on, "high")
    referee = state.samples.evaluator.on(held_out)
    before, after = (referee.compare(each.runner()).check() for each in (default, fitted))
    is_better = _is_better(after, before)
    if not is_better:
        note("Fitting did no better than the default on held-out samples, so the default is kept.")
    contest = Contest(
        len(held_out.samples), closeness_db(before), closeness_db(after), "high" if is_better else "default"
    )
    return replace(fitted if is_better else default, rounding="high").reporting(high_effort=contest)


def refit_as_planned(state: State) -> State:
    rounding, data = state.rounding, state.samples.real
    if rounding == "default":
        if state.config.effort == "high":
            warn_of_no_effect(["effort high"], 'the plan says how weights are rounded; set its "rounding" to "high"')
        return state
    if data is None:
        raise UsageError(f"{state.config.plan}: its weights are fitted on real samples. Pass the --data that made it.")
    if rounding == "high":
        return refit_if_better(state)
    fitted = state.refitted(data if rounding == "all" else data.subsample(SEARCH_SAMPLES), rounding)
    return fitted.reporting(effort=state.config.effort)


def _is_better(check: Check, other: Check) -> bool:
    """By the task's own figure where that can tell them apart, and otherwise by SQNR."""
    if (own := check.agreement) and (theirs := other.agreement):
        if own.kl is not None and theirs.kl is not None and abs(decibels(own.kl, theirs.kl)) > 1:
            return own.kl < theirs.kl
        if own.kl is None and own.percent and theirs.percent and abs(own.percent - theirs.percent) > _TELLING_POINTS:
            return own.percent > theirs.percent
    closeness, rival = closeness_db(check), closeness_db(other)
    return closeness is None or rival is None or closeness >= rival
