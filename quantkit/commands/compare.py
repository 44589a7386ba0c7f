"""quantkit compare"""

from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath

from quantkit.commands.examine import judge_every_chain
from quantkit.commands.inputs import dataset_of, facts_of, require_data, runtime_of
from quantkit.commands.page import errors_by_layer, write_page
from quantkit.commands.result import CommandResult
from quantkit.core.atomic import writable
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.core.options import CompareOptions
from quantkit.data.dataset import open_dataset
from quantkit.evaluate.diagnosis import fault_of_the_data
from quantkit.evaluate.evaluator import Evaluator, needs_real_samples, open_evaluator
from quantkit.evaluate.kernels import integer_share, kernel_census
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.runners import is_simulated, open_quantized
from quantkit.graph.load import ModelSource, Source
from quantkit.graph.nodes import name_of
from quantkit.quantize.plan.checker import Rule, check_target
from quantkit.quantize.plan.targets import Target
from quantkit.quantize.provenance import recorded_options, recorded_target
from quantkit.report.models import Advice, Compared
from quantkit.report.verdict import Sides, Verdict
from quantkit.runtime.providers import Runtime
from quantkit.workloads.bundle import Bundle, open_bundle
from quantkit.workloads.generation.generator import Generator
from quantkit.workloads.generation.texts import as_texts, sampled_texts
from quantkit.workloads.generation.workload import assemble, float_opener, generates, generative_judge, text_facts

_SAMPLED_TEXTS = 16


def compare(float_model: ModelSource, quantized_model: ModelSource, options: CompareOptions) -> CommandResult:
    runtime, page = runtime_of(options), writable(options.get("html"))
    original, quantized = (open_bundle(each, generates(options)) for each in (float_model, quantized_model))
    twins = _twins(original, quantized)
    original = replace(original, chains=tuple(chain for chain in original.chains if twins.keys() >= set(chain.parts)))
    evaluator, target = _judge(original, runtime, options), recorded_target(quantized.entry.model)
    dataset, simulated = evaluator.dataset, is_simulated(target, runtime)
    if simulated:
        note(f"{quantized.label} was made for {target.name}, so its Q/DQ is simulated in float.")
    verdict, comparison = judge_every_chain(
        original,
        lambda name: open_quantized(twins[name].model, target, runtime, twins[name].label),
        evaluator,
        simulated,
    )
    verdict = _with_ruin(verdict)
    evaluator.reference.release()
    census = (
        [entry for each in twins.values() for entry in kernel_census(each.model, each.label)]
        if target.runs_on_cpu_provider
        else None
    )
    layers = errors_by_layer(original.entry, quantized.entry.model, dataset, runtime) if options.get("layers") else None
    if layers == []:
        warn("No layer could be matched: the two models share no tensor names, or the samples are too few.")
    result = Compared(
        original.label,
        quantized.label,
        Sides(original.size, quantized.size),
        None if census is None else integer_share(census),
        [entry for entry in census or () if not entry.integer],
        len(dataset.skipped),
        verdict,
        layers,
        None if layers is None else [] if fault_of_the_data(verdict) else _advice(quantized.entry, target),
    )
    if page:
        write_page(
            page, result, original, {name: each.model for name, each in twins.items()}, evaluator, comparison, runtime
        )
    return CommandResult(
        result, missed=f"{'; '.join(verdict.failures)}. {verdict.remedy}." if verdict.failures else None
    )


def _twins(original: Bundle, quantized: Bundle) -> dict[str, Source]:
    """The quantized counterpart of each float part that has one."""
    if len(original.parts) == len(quantized.parts) == 1:
        twins = {next(iter(original.parts)): quantized.entry}
    else:
        by_name = {PurePosixPath(name).name: part for name, part in quantized.parts.items()}
        twins = {
            name: by_name[PurePosixPath(name).name] for name in original.parts if PurePosixPath(name).name in by_name
        }
        if not any(twins.keys() >= set(chain.parts) for chain in original.chains):
            raise QuantkitError(
                f"{quantized.label} has the parts {', '.join(quantized.parts)}, but {original.label} has "
                f"{', '.join(original.parts)}. Compare a model with its own quantized form."
            )
    for name, twin in twins.items():
        _require_same_interface(original.parts[name], twin)
    return twins


def _judge(bundle: Bundle, runtime: Runtime, options: CompareOptions) -> Evaluator:
    if bundle.chains:
        if options.get("layers"):
            raise UsageError("--layers is not available for a model that generates text. Drop it.")
        facts, generator = (
            text_facts(bundle, options),
            Generator(bundle, bundle.chains[0], float_opener(bundle, runtime)),
        )
        given = None if "random" in options else open_dataset(options, facts)
        texts = (
            as_texts(given, generator)
            if given
            else sampled_texts(generator, facts, _SAMPLED_TEXTS, options.get("seed", 0) + 1)
        )
        return replace(generative_judge(bundle, texts, runtime, options), is_sampled=given is None)
    require_data(options)
    if "random" in options and needs_real_samples(options):
        raise UsageError("Gates and labels need real samples. Pass --data PATH in place of --random.")
    dataset = dataset_of(bundle.entry, options)
    assert dataset is not None
    if not dataset.real:
        warn("Figures from random data say little about accuracy. Use --data.")
    reference = Reference(partial(assemble, bundle, float_opener(bundle, runtime)), dataset)
    return open_evaluator(reference, facts_of(bundle.entry, options), options)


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
        Advice(["--search"], "with a gate, measures what each rounding costs the output, and cures the worst"),
    ]
