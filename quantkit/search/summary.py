"""These functions say what a search tried, and why it chose what it did."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from quantkit.backend.plan.selection import pattern_for
from quantkit.core.modes import Mode
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import name_of
from quantkit.options.declaration import flag_of
from quantkit.pipeline.config import PipelineConfig
from quantkit.pipeline.state import Part, State
from quantkit.report.choices import Outcome, SchemeChoice, TradeOff, accuracy_text, model_name
from quantkit.report.figures import counted
from quantkit.report.models import Budget
from quantkit.report.verdict import Basis
from quantkit.search.margins import default_gates
from quantkit.search.ranking import Trial, is_allowed, is_too_large, is_too_slow, passes


def scheme_names(state: State) -> dict[str, str]:
    """Name the scheme of each built part after how its layers really compute."""
    return {name: _scheme_name(part) for name, part in state.parts.items()}


def _scheme_name(part: Part) -> str:
    assert part.built is not None
    placements = [part.built.placements.get(name_of(node)) for node in find_layers(part.context.base)]
    modes = {placement.precision.mode for placement in placements if placement}
    scheme = part.context.scheme
    if scheme.kind == "float16":
        return "float16"
    if Mode.BLOCKS in modes:
        if scheme.weight_type != "int4":
            return "8-bit blocks"
        if not scheme.has_zero_points:
            return "4-bit blocks, no zero points"
        return f"4-bit blocks, {scheme.eight_bit_share:.0%} in 8 bits" if scheme.eight_bit_share else "4-bit blocks"
    if Mode.INTEGER in modes:
        return "calibrated and run-time scales" if Mode.DYNAMIC in modes else "calibrated scales"
    if Mode.DYNAMIC in modes:
        return "run-time scales"
    return "calibrated scales" if part.built.has_quantized_nodes else "weights only"


def progress_text(trial: Trial) -> str:
    """Say in a sentence how a trial fared."""
    row = _row(trial, Outcome.PASSED_OVER, meets_gates=trial.is_accurate)
    figures = [f"{row.speedup:.2f}x float's speed"] if row.speedup else []
    if trial.check.kind is not Basis.RANDOM:
        figures.append(accuracy_text(row))
    if not figures:
        return f"Tried {model_name(row)}."
    return f"Tried {model_name(row)}: {'; '.join(figures)}."


def with_search_report(state: State, best: Trial, seen: Sequence[Trial]) -> State:
    """Return the chosen state with the search's facts in its report."""
    config = state.config
    if config.max_float is not None:
        patterns = list(dict.fromkeys(map(pattern_for, best.change.nodes)))
        state = state.reporting(budget=Budget(config.max_float, 100 * best.change.float_macs, patterns))
    if config.search or config.chooses_scheme:
        # Each scheme is followed by the models that were made from it, from the least changed on.
        ordered = sorted(seen, key=lambda trial: (seen.index(trial.origin), len(trial.change.nodes)))
        state = state.reporting(search=[_trade_off(trial, best, config) for trial in ordered])
    if config.chooses_scheme:
        defaults = default_gates(state.samples.evaluator, state.workload.feeds_back)
        default_gate = None if config.evaluation.gates else _first_gate_flag(asdict(defaults))
        verdict = _explain_choice(best, seen, state, default_gate)
        choice = SchemeChoice("timing" if best.lap else "rule", best.schemes, default_gate, verdict)
        state = state.reporting(choice=choice)
    return state


def with_unmeasured_choice(state: State) -> State:
    """Return a built state with the reason that nothing was measured to choose it."""
    if not state.config.chooses_scheme:
        return state
    schemes = scheme_names(state)
    if state.config.plan:
        return state.reporting(choice=SchemeChoice("plan", schemes, None, "The plan made the choice."))
    verdict = "The choice went by rule, since the float model could not be run without samples."
    return state.reporting(choice=SchemeChoice("rule", schemes, None, verdict))


def _first_gate_flag(gates: Mapping[str, float | None]) -> str | None:
    """Return the first gate that is set, as a flag."""
    return next((f"{flag_of(key)} {limit:g}" for key, limit in gates.items() if limit is not None), None)


def _trade_off(trial: Trial, best: Trial, config: PipelineConfig) -> TradeOff:
    is_accurate = trial.is_accurate or (trial is best and trial.margins.held_out >= 0)
    return _row(trial, _outcome(trial, best, config), meets_gates=is_accurate and is_allowed(trial, config))


def _row(trial: Trial, outcome: Outcome, meets_gates: bool) -> TradeOff:
    check = trial.check
    is_measured = check.kind is not Basis.RANDOM
    agreement = check.agreement if is_measured else None
    names = list(dict.fromkeys(trial.schemes.values()))
    return TradeOff(
        scheme=" + ".join(names),
        changed_nodes=len(trial.change.nodes),
        fitted=trial.change.is_reconstructed,
        bytes=trial.bytes,
        speedup=trial.speedup or None,
        sqnr_db=check.sqnr_db if is_measured else None,
        agreement_percent=agreement.percent if agreement else None,
        kl=agreement.kl if agreement and check.task == "generate" else None,
        meets_gates=meets_gates,
        chosen=outcome in (Outcome.CHOSEN, Outcome.CLOSEST),
        outcome=outcome,
        samples=check.samples if is_measured else 0,
    )


def _outcome(trial: Trial, best: Trial, config: PipelineConfig) -> Outcome:
    """Say whether a trial was chosen, or else what kept it from being chosen."""
    if trial is best:
        is_accurate_enough = trial.margins.held_out >= 0 or not config.evaluation.gates
        return Outcome.CHOSEN if is_accurate_enough and is_allowed(trial, config) else Outcome.CLOSEST
    if is_too_large(trial, config):
        return Outcome.TOO_LARGE
    if is_too_slow(trial, config):
        return Outcome.TOO_SLOW
    if trial.is_accurate:
        return Outcome.PASSED_OVER
    return Outcome.TOO_NARROW if trial.margins.held_out >= 0 else Outcome.INACCURATE


def _explain_choice(best: Trial, seen: Sequence[Trial], state: State, default_gate: str | None) -> str:
    """Say in one sentence which model was chosen, and why."""
    config = state.config
    outcome = _outcome(best, best, config)
    name = model_name(_row(best, outcome, meets_gates=True))
    gates = f"the default gate, {default_gate}" if default_gate else "the gates"
    if outcome is Outcome.CLOSEST:
        return f"No model that was tried meets every gate, and {name} came closest."
    if not passes(best, config):
        if default_gate:
            return f"Chose {name}, which comes closest, since no model that is as fast as float meets {gates}."
        return f"Chose {name}, which meets the gates, but too narrowly to be sure of on other samples."
    if state.forms == ["float16"]:
        return "Chose float16, as asked."
    is_judged = bool(default_gate or config.evaluation.gates)
    if best.lap is None:
        reason = f"it is the first scheme to meet {gates}" if is_judged else "that is usually fastest"
        return f"Chose {name} by rule, since {state.scheme.target.name} cannot be timed on this machine: {reason}."
    if not is_judged:
        return f"Chose {name}, the fastest of {counted(len(seen), 'model')}; with no samples, accuracy is not measured."
    faster = [trial for trial in seen if passes(trial, config) and trial.speedup > best.speedup]
    standing = "as fast as any model" if faster else "the fastest model"
    return f"Chose {name}, {standing} that meets {gates}."
