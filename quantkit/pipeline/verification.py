"""The final verification runs the quantized model against float, and decides whether it may be written."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from quantkit.core.errors import QuantkitError
from quantkit.core.events import note, warn
from quantkit.core.types import Runner
from quantkit.evaluate.comparison import Comparison
from quantkit.evaluate.evaluator import SEARCH_MEMORY, Evaluator
from quantkit.evaluate.runners import is_simulated
from quantkit.evaluate.speed import can_be_timed, is_slower, speed_against_float, warn_if_slower
from quantkit.graph.weighted import has_weights
from quantkit.pipeline.advice import remedy_for_missed_gates
from quantkit.pipeline.state import State
from quantkit.report.parts import slower_text
from quantkit.report.verdict import Basis, Check, Gate, GateName, Speed, Verdict
from quantkit.report.wording import gate_failures
from quantkit.runtime.session import LoadFailure
from quantkit.workloads.part_rows import part_rows, warn_of_slower_parts
from quantkit.workloads.race import GATE_SECONDS, Lap, lap_against_float
from quantkit.workloads.workload import OpenPart

# A usable model keeps far more than this, even on synthetic inputs.
_RUINED_SMOKE_DB = 6.0
TIME_IT_ELSEWHERE = "Time it on its own device, with `quantkit bench`"


def examine(state: State, force: bool) -> tuple[Verdict, Comparison | None]:
    """Load, run and compare the quantized model. The verdict's failures say why it must not be written."""
    workload = state.workload
    target = state.scheme.target
    evaluator = state.samples.evaluator
    simulated = is_simulated(target, workload.runtime, state.scheme.in_float16)
    can_run = float_model_runs(evaluator)
    if state.scheme.in_float16 and target.runs_on_cpu_provider:
        note("Most CPUs compute float16 in float32, so expect a smaller model there, and no faster one.")
    elif simulated and target.runs_on_cpu_provider:
        warn(
            "This CPU has neither VNNI nor AMX, so the model is not for this machine: its weights would saturate "
            "here. It is checked with kernels that cannot saturate. For a model that runs anywhere, use --target cpu."
        )
    open_part = cache(state.open_built)
    # Even a part that no sample runs must load.
    for name in state.parts:
        open_part(name)
    if not can_run:
        loaded = Check(Basis.LOAD, simulated)
        rows = part_rows(workload, evaluator.dataset, open_part, _sizes(state), loaded, None)
        return _concluded(Verdict(loaded, parts=rows), state, None, force), None

    runners = workload.runners(open_part)
    verdict, comparison = evaluate_each(runners, evaluator, simulated)
    speed, lap = _measure_speed(state, open_part, runners[0], simulated)
    rows = part_rows(workload, evaluator.dataset, open_part, _sizes(state), verdict.check, lap)
    evaluator.reference.release()
    if not evaluator.dataset.real:
        ruined = [] if state.config.ranges.are_from_real_data else _ruin_on_synthetic_inputs(verdict.check)
        remedy = "Pass real samples, which may fare better, as --data. --force writes it anyway" if ruined else None
        # Figures from synthetic inputs say nothing more about accuracy, so none is given.
        verdict = Verdict(Check(Basis.SMOKE, simulated, verdict.check.samples), ruined=ruined, remedy=remedy)
    check = replace(verdict.check, rounds_float16=simulated and state.scheme.in_float16)
    return _concluded(replace(verdict, check=check, speed=speed, parts=rows), state, lap, force), comparison


def _measure_speed(
    state: State, open_part: OpenPart, runner: Runner, simulated: bool
) -> tuple[Speed | None, Lap | None]:
    """Return the speed to report, and the timing of each part. Either is None where it is not measured."""
    config = state.config
    evaluator = state.samples.evaluator
    if state.lap:
        return state.lap.speed, state.lap
    # A replayed choice times nothing, unless a gate asks for that.
    replays_choice = config.chooses_scheme and config.plan and config.min_speedup is None
    if simulated or replays_choice:
        return None, None
    if config.chooses_scheme:
        lap = lap_against_float(state.workload, evaluator.dataset, open_part, GATE_SECONDS)
        return lap.speed, lap
    if len(state.parts) == 1:
        return speed_against_float(evaluator.reference, runner), None
    lap = lap_against_float(state.workload, evaluator.dataset, open_part)
    speed = lap.speed if can_be_timed(lap.speed.median_ms) else None
    return speed, lap


def _sizes(state: State) -> dict[str, int]:
    """Return the bytes of each quantized part of a folder. A single file has no row, and so needs none."""
    return state.built_sizes() if len(state.parts) > 1 else {}


def evaluate_each(runners: Sequence[Runner], evaluator: Evaluator, simulated: bool) -> tuple[Verdict, Comparison]:
    """Evaluate each way to run the model. Return the result of the first that fails, or else that of the first."""
    if len(runners) > 1:
        # The float outputs are kept, so that the float model runs only once.
        evaluator.reference.memory = SEARCH_MEMORY
    results = []
    for runner in runners:
        comparison = evaluator.compare(runner)
        results.append((evaluator.verdict(runner, comparison, simulated), comparison))
    for verdict, comparison in results:
        if verdict.failures or verdict.ruined:
            return verdict, comparison
    return results[0]


def _ruin_on_synthetic_inputs(check: Check) -> list[str]:
    """Return a phrase for each output that is so far from float that no real data could excuse it."""
    signs = []
    for output in check.outputs:
        subject = f"on generated inputs, the output {output.name!r}"
        if output.new_non_finite:
            signs.append(f"{subject} has non-finite values that the float model's has not")
        elif output.sqnr_db is not None and output.sqnr_db < _RUINED_SMOKE_DB:
            signs.append(f"{subject} is mostly noise ({output.sqnr_db:.1f} dB)")
    return signs


def float_model_runs(evaluator: Evaluator) -> bool:
    """Run the float model on the first sample. Failing on a real one is an error, and on a synthetic one a warning."""
    try:
        evaluator.reference.try_first()
    except QuantkitError as error:
        if evaluator.dataset.real or isinstance(error, LoadFailure):
            raise
        warn(
            "The result loads, but was not run: the float model does not take generated inputs. "
            f"Pass --eval-data or --input-shape. ({error})"
        )
        return False
    return True


def _concluded(verdict: Verdict, state: State, lap: Lap | None, force: bool) -> Verdict:
    """Return the verdict with ruin counted as a failure, unless forced, and with advice on any failure."""
    verdict = _held_to_speed_and_size(verdict, state, force)
    verdict = _held_to_speed_of_parts(verdict, state, lap, force)
    ruin = [*verdict.ruined, *_nothing_quantized(state)]
    failures = list(verdict.failures)
    if not force:
        failures.extend(ruin)
    elif ruin:
        warn(f"The result is ruined, and written only because of --force: {'; '.join(ruin)}.")
    if not failures:
        remedy = None
    elif verdict.remedy:
        remedy = verdict.remedy
    elif verdict.failures:
        remedy = remedy_for_missed_gates(verdict, state)
    else:
        remedy = "--force writes it anyway"
    return replace(verdict, ruined=ruin, failures=failures, remedy=remedy)


def speedup_gate(min_speedup: float, speed: Speed | None) -> Gate:
    """Hold a speed to --min-speedup. A model that could not be timed misses the gate."""
    if speed:
        return Gate.held(GateName.MIN_SPEEDUP, min_speedup, speed.speedup)
    gate = Gate.held(GateName.MIN_SPEEDUP, min_speedup, None)
    return replace(gate, cause="the model cannot be timed on this machine")


def _held_to_speed_and_size(verdict: Verdict, state: State, force: bool) -> Verdict:
    """Add the gates on speed and size to a verdict. With neither, `quantize` fails a model slower than float."""
    config = state.config
    speed = verdict.speed
    gates = []
    remedy = None
    if config.min_speedup is not None:
        gate = speedup_gate(config.min_speedup, speed)
        gates.append(gate)
        if not gate.passed:
            remedy = "Try a lower --min-speedup" if speed else TIME_IT_ELSEWHERE
    if config.max_bytes is not None:
        size = sum(state.built_sizes().values())
        gates.append(Gate.held(GateName.MAX_SIZE, config.max_bytes, size))
        if size > config.max_bytes:
            remedy = "Try a larger --max-size"
    failures = gate_failures(gates)
    if speed and is_slower(speed.median_ms) and config.must_outrun_float and not force:
        failures.append(f"the model has {speed.speedup:.2f} times float's speed")
        remedy = "If size matters more than speed, say so with --max-size"
        if any(part.context.is_fused for part in state.parts.values()):
            remedy = f"Try --skip fuse. {remedy}"
    else:
        warn_if_slower(speed, may_be_faster=not config.chooses_scheme)
    all_failures = [*verdict.failures, *failures]
    return replace(verdict, gates=[*verdict.gates, *gates], failures=all_failures, remedy=verdict.remedy or remedy)


def _held_to_speed_of_parts(verdict: Verdict, state: State, lap: Lap | None, force: bool) -> Verdict:
    """Fail a folder from `quantize` in which a model is slower than float. Elsewhere, warn of that model."""
    if lap and lap.slower_parts and state.config.parts_must_outrun_float and not force:
        failures = [slower_text(name, lap.part_speedups[name]) for name in lap.slower_parts]
        remedy = verdict.remedy or "If size matters more than speed, say so with --max-size. --force writes it anyway"
        return replace(verdict, failures=[*verdict.failures, *failures], remedy=remedy)
    if state.config.chooses_scheme:
        warn_of_slower_parts(lap, "`quantkit bench --profile` shows where the time goes.")
    else:
        warn_of_slower_parts(lap, "`quantkit quantize` chooses a scheme for each model.")
    return verdict


def _nothing_quantized(state: State) -> list[str]:
    """Return a sign of ruin if the model has weights and none of them was quantized."""
    built = [part.built for part in state.parts.values() if part.built]
    if any(part.has_quantized_weights for part in built):
        return []
    if any(has_weights(part.context.base) for part in state.parts.values()):
        return ["nothing was quantized: no layer's weights became smaller (--dry-run shows why)"]
    if not any(part.has_quantized_nodes for part in built):
        warn("The model has no weights, and none of its nodes was put on integers. --dry-run shows why.")
    return []
