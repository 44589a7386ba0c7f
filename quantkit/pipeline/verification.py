"""The checks that a quantized model passes before it is written."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from quantkit.backend.context import ModelContext
from quantkit.backend.plan.checker import UNQUANTIZED, Rule, check_target
from quantkit.backend.plan.offload import offload
from quantkit.backend.plan.precision import Reason
from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn
from quantkit.core.modes import Mode
from quantkit.core.types import Feed, Runner
from quantkit.evaluate.comparison import Comparison
from quantkit.evaluate.evaluator import SEARCH_MEMORY, Evaluator
from quantkit.evaluate.kernels import integer_share, kernel_census
from quantkit.evaluate.runners import QUANTIZED_LABEL, is_simulated
from quantkit.evaluate.speed import speed_against_float, warn_if_slower
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import name_of
from quantkit.graph.trained import trained_weights
from quantkit.graph.weighted import float_weights, has_weights
from quantkit.pipeline.build import Built
from quantkit.pipeline.state import State
from quantkit.report.figures import counted
from quantkit.report.models import IntegerShare, Kernel, WeightBytes
from quantkit.report.verdict import Basis, Check, Verdict
from quantkit.runtime.session import LoadFailure

# Sound models keep far more than this, even on noise.
_RUINED_SMOKE_DB = 6.0
# The others say why a node computes in float, and not why its constants are stored so.
_CAUSES = set(Reason) - {Reason.NO_WEIGHTS, Reason.AFTER_LAST_LAYER, Reason.BETWEEN_FLOATS}


def check_against_target(state: State) -> IntegerShare | None:
    """Returns how many of the user's weighted nodes run on integers, where the target's runtime can be asked."""
    census = [
        entry for part in state.parts.values() if part.built for entry in _checked_kernels(part.context, part.built)
    ]
    return integer_share(census) if state.scheme.target.runs_on_cpu_provider else None


def count_weight_bytes(state: State) -> WeightBytes:
    parts = [(part.context.base, part.built) for part in state.parts.values() if part.built]
    total = sum(size for base, _ in parts for size in float_weights(base).values())
    left = {(value, id(built)): size for _, built in parts for value, size in float_weights(built.model).items()}
    still_float = min(sum(left.values()), total)
    if 2 * still_float > total > still_float:
        reader = max(left, key=left.__getitem__)[0].consumers()[0]
        placed = (built.placements.get(name_of(reader)) for _, built in parts)
        reason = next((each.reason for each in placed if each and each.reason), None)
        cause = (
            reason.text(state.scheme.target.name) if reason in _CAUSES and reason else "8 bits do not suit its values"
        )
        warn(
            f"{still_float / total:.0%} of the weights' bytes stay float. The largest are those of the "
            f"{reader.op_type} {reader.name!r}: {cause}."
        )
    return WeightBytes(4 * total, 4 * still_float)


def _checked_kernels(context: ModelContext, built: Built) -> list[Kernel]:
    target = context.scheme.target
    inherited = {each.where for each in check_target(context.base, target) if each.rule not in UNQUANTIZED}
    inherited |= {
        name_of(node) for node, layer in find_layers(context.base).items() if trained_weights(layer.weight.value)
    }
    for violation in check_target(built.model, target):
        if violation.rule is Rule.NOTHING_QUANTIZED:
            continue  # the verdict says so
        if violation.where not in inherited:
            raise QuantkitError(
                f"The result breaks a rule of {target.name} at {violation.where!r}: {violation.text}. "
                "Exclude that node, and please report this."
            )
        warn(f"A part that was already quantized breaks a rule of {target.name}: {violation.text}.")
    if not target.runs_on_cpu_provider:
        if not target.has_fused_operators and (left := offload(built.model, target, None).fallbacks):
            count = counted(len(left), "node")
            warn(f"{target.name} leaves {count} to the CPU, such as {left[0].name!r}: {left[0].reason}.")
        return []
    census = kernel_census(built.model, QUANTIZED_LABEL)
    planned = {name for name, each in built.placements.items() if each.precision.mode is Mode.INTEGER}
    if missed := [entry for entry in census if entry.name in planned and not entry.integer]:
        warn(
            f"The runtime runs {counted(len(missed), 'quantized node')} in float, such as {missed[0].name!r}: "
            f"{missed[0].reason}."
        )
    return census


def examine(state: State, force: bool) -> tuple[Verdict, Comparison | None]:
    """Load, run and compare the quantized model. The verdict's failures say why it must not be written."""
    workload, scheme, evaluator = state.workload, state.scheme, state.samples.evaluator
    simulated = is_simulated(scheme.target, workload.runtime)
    feed = _runnable_feed(evaluator)
    if simulated and scheme.target.runs_on_cpu_provider:
        warn(
            "This CPU has neither VNNI nor AMX, so the model is not for this machine: its weights would saturate "
            "here. It is checked with kernels that cannot saturate. For a model that runs anywhere, use --target cpu."
        )
    open_part = cache(state.open_built)
    for name in state.parts:
        open_part(name)  # even a part that no sample runs must load
    if feed is None:
        return _concluded(Verdict(Check(Basis.LOAD, simulated)), state, force), None
    runners = workload.runners(open_part)
    verdict, comparison = evaluate_each(runners, evaluator, simulated)
    speed = None if simulated else speed_against_float(evaluator.reference, runners[0])
    warn_if_slower(speed)
    evaluator.reference.release()
    if not evaluator.dataset.real:
        ruined = [] if state.config.ranges.are_from_real_data else _ruin_on_generated_inputs(verdict.check)
        remedy = "Pass real samples, which may fare better, as --data. --force writes it anyway" if ruined else None
        # Figures from generated inputs say nothing more about accuracy, so none is given.
        verdict = Verdict(Check(Basis.SMOKE, simulated, verdict.check.samples), ruined=ruined, remedy=remedy)
    return _concluded(replace(verdict, speed=speed), state, force), comparison


def _ruin_on_generated_inputs(check: Check) -> list[str]:
    signs = []
    for output in check.outputs:
        subject = f"on generated inputs, the output {output.name!r}"
        if output.new_non_finite:
            signs.append(f"{subject} has non-finite values that the float model's has not")
        elif output.sqnr_db is not None and output.sqnr_db < _RUINED_SMOKE_DB:
            signs.append(f"{subject} is mostly noise ({output.sqnr_db:.1f} dB)")
    return signs


def evaluate_each(runners: Sequence[Runner], evaluator: Evaluator, simulated: bool) -> tuple[Verdict, Comparison]:
    """The first way to run the model is reported, unless another fails."""
    results = []
    if len(runners) > 1:
        evaluator.reference.memory = SEARCH_MEMORY  # so that float runs once
    for runner in runners:
        comparison = evaluator.compare(runner)
        results.append((evaluator.verdict(runner, comparison, simulated), comparison))
    return max(results, key=lambda each: bool(each[0].failures or each[0].ruined))


def _runnable_feed(evaluator: Evaluator) -> Feed | None:
    try:
        sample, feed = evaluator.reference.first()
        evaluator.reference.outputs(sample, feed)
    except QuantkitError as error:
        if evaluator.dataset.real or isinstance(error, LoadFailure):
            raise
        warn(
            "The result loads, but was not run: the float model does not take generated inputs. "
            f"Pass --eval-data or --input-shape. ({error})"
        )
        return None
    return feed


def _concluded(verdict: Verdict, state: State, force: bool) -> Verdict:
    """With ruin counted as a failure, and with the advice that fits."""
    ruin = [*verdict.ruined, *_nothing_quantized(state)]
    if ruin and force:
        warn(f"The result is ruined, and written only because of --force: {'; '.join(ruin)}.")
    failures = [*verdict.failures, *([] if force else ruin)]
    remedy = verdict.remedy or (_remedy(verdict, state) if verdict.failures else "--force writes it anyway")
    return replace(verdict, ruined=ruin, failures=failures, remedy=remedy if failures else None)


def _nothing_quantized(state: State) -> list[str]:
    parts = [part for part in state.parts.values() if part.built]
    if any(part.built and part.built.has_quantized_weights for part in parts):
        return []
    if any(has_weights(part.context.base) for part in parts):
        return ["nothing was quantized: no layer's weights became smaller (--dry-run shows why)"]
    if not any(part.built and part.built.has_quantized_nodes for part in parts):
        warn("The model has no weights, and none of its nodes was put on integers. --dry-run shows why.")
    return []


def _remedy(verdict: Verdict, state: State) -> str:
    config = state.config
    if any(gate.cause for gate in verdict.gates):
        return "Use a gate that these outputs allow, or judge them with --task or --metric"
    if config.max_float is not None:
        return "Try a larger --max-float" if config.max_float < 100 else "Try a looser gate, or more samples"
    if config.search:
        return "That is the closest that the search came. Try a looser gate, or more samples"
    if state.scheme.weight_type == "int4":
        return "Try --data to guide the rounding, a smaller --block-size, --search, or --weight-type int8"
    if not (state.workload.data.is_real or config.ranges.stored):
        return "Try --data with samples like those of real use, or --search"
    could_fit = config.effort != "high" and state.workload.data.is_real
    return f"Try {'--effort high, or ' * could_fit}--search"
