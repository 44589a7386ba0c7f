"""The checks that a quantized model passes before it is written."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache

from quantkit.core.errors import QuantkitError
from quantkit.core.events import warn
from quantkit.core.modes import Mode
from quantkit.core.options import StaticOptions
from quantkit.core.types import Feed, Runner
from quantkit.core.wording import counted
from quantkit.evaluate.comparison import Comparison
from quantkit.evaluate.evaluator import Evaluator
from quantkit.evaluate.kernels import integer_share, kernel_census
from quantkit.evaluate.runners import QUANTIZED_LABEL, check_saturation, is_simulated, open_quantized
from quantkit.evaluate.speed import speed_against_float, warn_if_slower
from quantkit.graph.layers import find_layers
from quantkit.graph.nodes import name_of
from quantkit.graph.trained import trained_weights
from quantkit.quantize.build import Built
from quantkit.quantize.job import Job
from quantkit.quantize.plan.checker import UNQUANTIZED, Rule, check_target
from quantkit.quantize.plan.scheme import Scheme
from quantkit.report.models import IntegerShare, Kernel
from quantkit.report.verdict import Basis, Check, Verdict
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import LoadFailure
from quantkit.workloads.bundle import Bundle
from quantkit.workloads.generation.workload import assemble

_RUINED_SMOKE_DB = 6.0


def check_against_target(parts: Sequence[tuple[Job, Built]]) -> IntegerShare | None:
    """Returns how many of the user's weighted nodes run on integers, where the target's runtime can be asked."""
    census = [entry for job, built in parts for entry in _checked_kernels(job, built)]
    return integer_share(census) if parts[0][0].scheme.target.runs_on_cpu_provider else None


def _checked_kernels(job: Job, built: Built) -> list[Kernel]:
    target = job.scheme.target
    inherited = {each.where for each in check_target(job.base, target) if each.rule not in UNQUANTIZED}
    inherited |= {name_of(node) for node, layer in find_layers(job.base).items() if trained_weights(layer.weight.value)}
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
        return []
    census = kernel_census(built.model, QUANTIZED_LABEL)
    planned = {name for name, each in built.placements.items() if each.precision.mode is Mode.INTEGER}
    if missed := [entry for entry in census if entry.name in planned and not entry.integer]:
        warn(
            f"The runtime runs {counted(len(missed), 'quantized node')} in float, such as {missed[0].name!r}: "
            f"{missed[0].reason}."
        )
    return census


def examine(
    bundle: Bundle,
    built: Mapping[str, Built],
    scheme: Scheme,
    runtime: Runtime,
    evaluator: Evaluator,
    options: StaticOptions,
) -> tuple[Verdict, Comparison | None]:
    """Load, run and compare the quantized model. The verdict's failures say why it must not be written."""
    simulated, feed, parts = is_simulated(scheme.target, runtime), _runnable_feed(evaluator), list(built.values())
    if simulated and scheme.target.runs_on_cpu_provider:
        warn(
            "This CPU has neither VNNI nor AMX, so the model is not for this machine: its weights would saturate "
            "here. It is checked with kernels that cannot saturate. For a model that runs anywhere, use --target cpu."
        )
    open_part = cache(lambda name: open_quantized(built[name].model, scheme.target, runtime))
    if feed is None:
        assemble(bundle, open_part)
        return concluded(Verdict(Check(Basis.LOAD, simulated)), parts, scheme, options), None
    verdict, comparison = judge_every_chain(bundle, open_part, evaluator, simulated)
    speed = None if simulated else speed_against_float(evaluator.reference, assemble(bundle, open_part))
    warn_if_slower(speed)
    evaluator.reference.release()
    if (
        scheme.target.weight_limit == "pairs"
        and scheme.weight_type == "int8"
        and scheme.kind != "weight-only"
        and not bundle.chains
    ):
        check_saturation(parts[0].model, assemble(bundle, open_part), feed, runtime)
    if not evaluator.dataset.real:
        _warn_of_noise(verdict.check)
        # Figures from generated inputs say nothing about accuracy, so none is given.
        verdict = Verdict(Check(Basis.SMOKE, simulated, verdict.check.samples))
    return concluded(replace(verdict, speed=speed), parts, scheme, options), comparison


def _warn_of_noise(check: Check) -> None:
    if check.sqnr_db is not None and check.sqnr_db < _RUINED_SMOKE_DB:
        warn(
            f"The result may be ruined: on generated inputs, an output is mostly noise ({check.sqnr_db:.1f} dB). "
            "Real inputs can fare better. Check it with --eval-data before you use it."
        )


def judge_every_chain(
    bundle: Bundle, open_part: Callable[[str], Runner], evaluator: Evaluator, simulated: bool
) -> tuple[Verdict, Comparison]:
    """A folder may hold a merged decoder and a split one. The first is reported, unless another fails."""
    results = []
    for chain in bundle.chains or [None]:
        runner = assemble(bundle, open_part, chain)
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


def concluded(verdict: Verdict, parts: Sequence[Built], scheme: Scheme, options: StaticOptions) -> Verdict:
    """With ruin counted as a failure, and with the advice that fits."""
    ruin = list(verdict.ruined)
    if not any(part.has_quantized_weights for part in parts):
        ruin.append("nothing was quantized: no layer's weights became smaller (--dry-run shows why)")
    if ruin and options.get("force"):
        warn(f"The result is ruined, and written only because of --force: {'; '.join(ruin)}.")
    failures = [*verdict.failures, *([] if options.get("force") else ruin)]
    remedy = verdict.remedy or (_remedy(verdict, scheme, options) if verdict.failures else "--force writes it anyway")
    return replace(verdict, ruined=ruin, failures=failures, remedy=remedy if failures else None)


def _remedy(verdict: Verdict, scheme: Scheme, options: StaticOptions) -> str:
    if options.get("search"):
        return "That is the closest that the search came. Try a looser gate, or more samples"
    if scheme.weight_type == "int4":
        return "Try --data to guide the rounding, a smaller --block-size, --search, or --weight-type int8"
    if verdict.check.task == "generate":
        return "Try --data with more text like that of real use, or --search"
    if not scheme.is_static:
        return "Try quantize-static, or --exclude"
    if "max_float" in options:
        return "Try a larger --max-float" if options["max_float"] < 100 else "Try a looser gate, or more samples"
    fits = options.get("effort") == "high" or not options.keys() & {"data", "reader"}
    return f"Try {'' if fits else '--effort high, or '}--search"
