"""`quantkit compare` measures a quantized model, from any tool, against its float original."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from quantkit.backend.plan.checker import Rule, check_target
from quantkit.backend.plan.targets import Target
from quantkit.commands.idle_options import warn_of_idle_task_options
from quantkit.commands.inputs import given_samples, runtime_of
from quantkit.commands.page import errors_by_layer, page_bytes
from quantkit.commands.result import CommandResult
from quantkit.commands.speed_gate import held_to_speed
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.data.config import DataConfig
from quantkit.data.dataset import Dataset
from quantkit.data.recording import is_recording
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.diagnosis import fault_of_the_data
from quantkit.evaluate.evaluator import Evaluator
from quantkit.evaluate.float16 import computes_in_float16
from quantkit.evaluate.kernels import integer_share, kernel_census
from quantkit.evaluate.runners import is_simulated, open_quantized
from quantkit.evaluate.speed import can_be_timed
from quantkit.export.overwriting import writable
from quantkit.export.provenance import recorded_options, recorded_target
from quantkit.files.atomic import write_bytes
from quantkit.graph.load import ModelSource, Source
from quantkit.graph.nodes import name_of
from quantkit.options.catalog import CompareOptions
from quantkit.pipeline.verification import evaluate_each
from quantkit.report.models import Advice, Compared
from quantkit.report.verdict import Sides, Verdict
from quantkit.workloads.bundle import Bundle, open_bundle, role_of
from quantkit.workloads.chains import repeated_by_merged_decoder
from quantkit.workloads.choose import brings_whole_feeds, choose_workload
from quantkit.workloads.part_rows import part_rows, warn_of_slower_parts
from quantkit.workloads.race import GATE_SECONDS, lap_against_float
from quantkit.workloads.samples import samples_to_check
from quantkit.workloads.workload import OpenPart, Workload


def compare(float_model: ModelSource, quantized_model: ModelSource, options: CompareOptions) -> CommandResult:
    """Run both models on the same samples, apply the gates, and count the quantized model's integer kernels."""
    runtime = runtime_of(options)
    page = writable(options.get("html"))
    config = EvaluationConfig.of(options)
    nested = is_recording(DataConfig.of(options).path)
    original = open_bundle(float_model, nested)
    quantized = open_bundle(quantized_model, nested)
    counterparts = _counterparts(original, quantized)
    shared = replace(original, parts={name: original.parts[name] for name in counterparts})
    data, whole_feeds = brings_whole_feeds(shared, DataConfig.of(options))
    workload = choose_workload(shared, runtime, data, config.task, whole_feeds)
    evaluator = _evaluator(workload, config)
    first = next(iter(counterparts.values()))
    target = recorded_target(first.model)
    in_float16 = any(computes_in_float16(part.model) for part in counterparts.values())
    simulated = is_simulated(target, runtime, in_float16)
    if simulated and not in_float16:
        note(f"{quantized.label} was made for {target.name}, so its Q/DQ is simulated in float.")
    open_part = cache(lambda name: open_quantized(counterparts[name].model, target, runtime, counterparts[name].label))
    for name in counterparts:
        open_part(name)  # Even a part that no sample runs must load.
    runners = workload.runners(open_part)
    verdict, comparison = evaluate_each(runners, evaluator, simulated)
    verdict = replace(verdict, check=replace(verdict.check, rounds_float16=simulated and in_float16))
    verdict = _with_ruin(verdict, options.get("layers", False))
    verdict = _with_speed(verdict, options.get("min_speedup"), workload, evaluator.dataset, counterparts, open_part)
    # The sessions are freed before the steps below open their own.
    del runners, open_part
    evaluator.reference.release()
    models = {name: part.model for name, part in counterparts.items()}
    census = None
    if target.runs_on_cpu_provider:
        census = []
        for part in counterparts.values():
            census += kernel_census(part.model, part.label)
    layers = errors_by_layer(workload, models, evaluator.dataset) if options.get("layers") else None
    if layers == []:
        warn("No layer could be matched: the two models share no tensor names, or the samples are too few.")
    advice = None
    if layers is not None:
        has_integer_kernels = census is None or any(kernel.integer for kernel in census)
        # No flag helps where the data is at fault.
        advice = [] if fault_of_the_data(verdict) else _advice(first, target, has_integer_kernels)
    result = Compared(
        model=original.label,
        quantized_model=quantized.label,
        bytes=Sides(original.size, quantized.size),
        integer_kernels=None if census is None else integer_share(census),
        float_kernels=[kernel for kernel in census or () if not kernel.integer],
        skipped_images=len(evaluator.dataset.skipped),
        verdict=verdict,
        layers=layers,
        advice=advice,
    )
    if page:
        write_bytes(page, page_bytes(result, workload, models, evaluator, comparison))
    missed = f"{'; '.join(verdict.failures)}. {verdict.remedy}." if verdict.failures else None
    return CommandResult(result, missed=missed)


def _with_speed(
    verdict: Verdict,
    min_speedup: float | None,
    workload: Workload,
    samples: Dataset,
    quantized: Mapping[str, Source],
    open_part: OpenPart,
) -> Verdict:
    """Time a folder, or a model that has a gate on speed, unless it is simulated. Give each model of a folder a row."""
    lap = None
    if not verdict.check.simulated:
        if min_speedup is not None:
            lap = lap_against_float(workload, samples, open_part, GATE_SECONDS)
        elif len(quantized) > 1:
            lap = lap_against_float(workload, samples, open_part)
    warn_of_slower_parts(lap, "`quantkit quantize` chooses a scheme for each model.")
    sizes = {name: part.size for name, part in quantized.items()}
    rows = part_rows(workload, samples, open_part, sizes, verdict.check, lap)
    speed = lap.speed if lap and can_be_timed(lap.speed.median_ms) else None
    return held_to_speed(replace(verdict, speed=speed, parts=rows), min_speedup, lap)


def _counterparts(original: Bundle, quantized: Bundle) -> dict[str, Source]:
    """Return the quantized counterpart of each float part, having checked that their interfaces match."""
    if len(original.parts) == len(quantized.parts) == 1:
        counterparts = dict(zip(original.parts, quantized.parts.values(), strict=True))
    else:
        by_name = {role_of(name): part for name, part in quantized.parts.items()}
        counterparts = {name: by_name[role_of(name)] for name in original.parts if role_of(name) in by_name}
        missing = [name for name in original.parts if name not in counterparts]
        # Transformers.js loads only the merged decoder, so a folder that is written for it has no other.
        if missing and (not counterparts or missing != repeated_by_merged_decoder(original)):
            raise QuantkitError(
                f"{quantized.label} lacks {', '.join(missing)}, which {original.label} has. "
                "Compare a folder with its whole quantized form, or name one file of each."
            )
        if missing:
            note(f"{quantized.label} has only the merged decoder, so {' and '.join(missing)} are not compared.")
    for name, counterpart in counterparts.items():
        _require_same_interface(original.parts[name], counterpart)
    return counterparts


def _evaluator(workload: Workload, config: EvaluationConfig) -> Evaluator:
    """Build an evaluator on the user's samples, or on synthetic ones where none were given."""
    open_float = cache(workload.open_float)
    workload.require_samples()
    if config.needs_real_samples and not workload.has_real_samples:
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


def _with_ruin(verdict: Verdict, shows_layers: bool) -> Verdict:
    """Warn of each sign that the model is ruined. These fail the comparison only where a gate makes it a test."""
    for sign in verdict.ruined:
        warn(f"The quantized model is ruined: {sign}.")
    failures = list(verdict.failures)
    if verdict.gates:
        failures += verdict.ruined
    if not failures:
        remedy = None
    elif verdict.remedy:
        remedy = verdict.remedy
    elif verdict.check.task == "generate":
        remedy = "Quantize it again with --data of text like this, or with more bits"
    elif shows_layers:
        remedy = "Quantize it again with the flags that are advised"
    else:
        remedy = "--layers shows where the error arises, and what to try"
    return replace(verdict, failures=failures, remedy=remedy)


def _require_same_interface(original: Source, quantized: Source) -> None:
    for side in ("inputs", "outputs"):
        expected = sorted(map(name_of, getattr(original.model.graph, side)))
        actual = sorted(map(name_of, getattr(quantized.model.graph, side)))
        if expected != actual:
            raise QuantkitError(
                f"{quantized.label} has the {side} {actual}, but {original.label} has {expected}. "
                "Compare a model with its own quantized form."
            )


def _advice(quantized: Source, target: Target, has_integer_kernels: bool) -> list[Advice]:
    """Suggest flags that may give a better model, the most promising first, for the command that made this one."""
    recorded = recorded_options(quantized.model)
    if recorded.get("format") == "float16":
        why = "keeps a layer in float32; name those whose own error is largest"
        return [Advice(["--exclude", "NODE"], why, "quantize-dynamic")]
    # Only quantize-static records a method. A model from another tool records nothing.
    command = "quantize-dynamic" if recorded and "method" not in recorded else "quantize-static"
    advice = []
    if any(violation.rule in (Rule.PAIRS, Rule.SEVEN_BITS) for violation in check_target(quantized.model, target)):
        advice.append(Advice([], "these weights saturate on x86 without VNNI, and quantkit's own do not", command))
    if recorded.get("method") not in (None, "auto") and "range-search" not in (recorded.get("skip") or ()):
        advice.append(Advice(["--method", "auto"], "usually finds better ranges than the method that was used"))
    has_layers_to_fit = has_integer_kernels or recorded.get("format") == "weight-only"
    if has_layers_to_fit and recorded.get("effort") != "high":
        why = "with real samples as --data, fits each layer to them, at no cost in speed"
        advice.append(Advice(["--effort", "high"], why, command))
    why = "with a gate, measures what each rounding costs the output, and repairs the worst"
    return [*advice, Advice(["--search"], why, command)]
