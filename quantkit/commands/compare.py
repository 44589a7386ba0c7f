"""quantkit compare"""

from dataclasses import replace
from functools import cache
from pathlib import PurePosixPath

from quantkit.backend.plan.checker import Rule, check_target
from quantkit.backend.plan.targets import Target
from quantkit.commands.idle_options import warn_of_idle_task_options
from quantkit.commands.inputs import given_samples, runtime_of
from quantkit.commands.page import errors_by_layer, page_bytes
from quantkit.commands.result import CommandResult
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.data.config import DataConfig
from quantkit.data.recording import is_recording
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.diagnosis import fault_of_the_data
from quantkit.evaluate.evaluator import Evaluator
from quantkit.evaluate.kernels import integer_share, kernel_census
from quantkit.evaluate.runners import is_simulated, open_quantized
from quantkit.export.overwriting import writable
from quantkit.export.provenance import recorded_options, recorded_target
from quantkit.files.atomic import write_bytes
from quantkit.graph.load import ModelSource, Source
from quantkit.graph.nodes import name_of
from quantkit.options.catalog import CompareOptions
from quantkit.pipeline.verification import evaluate_each
from quantkit.report.models import Advice, Compared
from quantkit.report.verdict import Sides, Verdict
from quantkit.workloads.bundle import Bundle, open_bundle, plain_stem
from quantkit.workloads.chains import repeated_by_merged_decoder
from quantkit.workloads.choose import brings_whole_feeds, choose_workload
from quantkit.workloads.samples import samples_to_check
from quantkit.workloads.workload import Workload


def compare(float_model: ModelSource, quantized_model: ModelSource, options: CompareOptions) -> CommandResult:
    runtime = runtime_of(options)
    page = writable(options.get("html"))
    config = EvaluationConfig.of(options)
    nested = is_recording(DataConfig.of(options).path)
    original, quantized = open_bundle(float_model, nested), open_bundle(quantized_model, nested)
    twins = _twins(original, quantized)
    shared = replace(original, parts={name: original.parts[name] for name in twins})
    data, whole_feeds = brings_whole_feeds(shared, DataConfig.of(options))
    workload = choose_workload(shared, runtime, data, config.task, whole_feeds)
    evaluator = _evaluator(workload, config)
    first = next(iter(twins.values()))
    target = recorded_target(first.model)
    simulated = is_simulated(target, runtime)
    if simulated:
        note(f"{quantized.label} was made for {target.name}, so its Q/DQ is simulated in float.")
    open_part = cache(lambda name: open_quantized(twins[name].model, target, runtime, twins[name].label))
    for name in twins:
        open_part(name)  # even a part that no sample runs must load
    runners = workload.runners(open_part)
    verdict, comparison = evaluate_each(runners, evaluator, simulated)
    verdict = _with_ruin(verdict)
    del runners, open_part
    evaluator.reference.release()
    models = {name: each.model for name, each in twins.items()}
    census = None
    if target.runs_on_cpu_provider:
        census = [entry for each in twins.values() for entry in kernel_census(each.model, each.label)]
    layers = errors_by_layer(workload, models, evaluator.dataset) if options.get("layers") else None
    if layers == []:
        warn("No layer could be matched: the two models share no tensor names, or the samples are too few.")
    result = Compared(
        original.label,
        quantized.label,
        Sides(original.size, quantized.size),
        None if census is None else integer_share(census),
        [entry for entry in census or () if not entry.integer],
        len(evaluator.dataset.skipped),
        verdict,
        layers,
        None if layers is None else [] if fault_of_the_data(verdict) else _advice(first, target),
    )
    if page:
        write_bytes(page, page_bytes(result, workload, models, evaluator, comparison))
    return CommandResult(
        result, missed=f"{'; '.join(verdict.failures)}. {verdict.remedy}." if verdict.failures else None
    )


def _twins(original: Bundle, quantized: Bundle) -> dict[str, Source]:
    """The quantized counterpart of each float part."""
    if len(original.parts) == len(quantized.parts) == 1:
        twins = dict(zip(original.parts, quantized.parts.values(), strict=True))
    else:
        by_name = {_role(name): part for name, part in quantized.parts.items()}
        twins = {name: by_name[_role(name)] for name in original.parts if _role(name) in by_name}
        missing = [name for name in original.parts if name not in twins]
        # Transformers.js loads only the merged decoder, so a folder that is written for it has no other.
        if missing and (not twins or missing != repeated_by_merged_decoder(original)):
            raise QuantkitError(
                f"{quantized.label} lacks {', '.join(missing)}, which {original.label} has. "
                "Compare a folder with its whole quantized form, or name one file of each."
            )
        if missing:
            note(f"{quantized.label} has only the merged decoder, so {' and '.join(missing)} are not compared.")
    for name, twin in twins.items():
        _require_same_interface(original.parts[name], twin)
    return twins


def _role(name: str) -> tuple[PurePosixPath, str]:
    """A loader may have moved a part into onnx/, and named it for its precision."""
    return PurePosixPath(name.removeprefix("onnx/")).parent, plain_stem(name)


def _evaluator(workload: Workload, config: EvaluationConfig) -> Evaluator:
    open_float = cache(workload.open_float)
    if not workload.samples_itself:
        workload.data.require_samples()
        if config.needs_real_samples and not workload.data.is_real:
            raise UsageError("Gates and labels need real samples. Pass --data PATH in place of --random.")
    given = given_samples(workload, has_labels=bool(config.labels))
    if given:
        samples = samples_to_check(workload, given, config, open_float)
    else:
        _, samples = workload.synthetic_samples(open_float, {}, to_fit=False)
    if not samples.real:
        warn("Figures from random data say little about accuracy. Use --data.")
    evaluator = workload.evaluator(samples, config)
    warn_of_idle_task_options(evaluator)
    return evaluator


def _with_ruin(verdict: Verdict) -> Verdict:
    """Ruin fails a comparison only where a gate makes it a test."""
    for sign in verdict.ruined:
        warn(f"The quantized model is ruined: {sign}.")
    failures = [*verdict.failures, *(verdict.ruined if verdict.gates else ())]
    refit = "Quantize it again with --data of text like this, or with more bits"
    remedy = verdict.remedy or (
        refit if verdict.check.task == "generate" else "--layers shows where the error arises, and what to try"
    )
    return replace(verdict, failures=failures, remedy=remedy if failures else None)


def _require_same_interface(original: Source, quantized: Source) -> None:
    for side in ("inputs", "outputs"):
        expected, actual = (sorted(map(name_of, getattr(each.model.graph, side))) for each in (original, quantized))
        if expected != actual:
            raise QuantkitError(
                f"{quantized.label} has the {side} {actual}, but {original.label} has {expected}. "
                "Compare a model with its own quantized form."
            )


def _advice(quantized: Source, target: Target) -> list[Advice]:
    """Flags for `quantize-static`, most promising first."""
    advice = []
    if any(each.rule in (Rule.PAIRS, Rule.SEVEN_BITS) for each in check_target(quantized.model, target)):
        advice.append(Advice([], "these weights saturate on x86 without VNNI, and quantize-static's own do not"))
    if recorded_options(quantized.model).get("effort") != "high":
        advice.append(Advice(["--effort", "high"], "fits each layer to the data, at no cost in speed"))
    return [
        *advice,
        Advice(["--search"], "with a gate, measures what each rounding costs the output, and repairs the worst"),
    ]
