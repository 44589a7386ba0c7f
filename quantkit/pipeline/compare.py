"""quantkit compare"""

import glob
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from quantkit.core.atomic import writable
from quantkit.core.errors import QuantkitError, UsageError
from quantkit.core.events import note, warn
from quantkit.core.options import CompareOptions
from quantkit.graph.load import ModelSource, Source, load
from quantkit.graph.nodes import name_of
from quantkit.judge.diagnosis import fault_of_the_data
from quantkit.judge.judge import needs_real_samples, open_judge
from quantkit.judge.reference import Reference
from quantkit.judge.runners import is_simulated, open_quantized, open_runner
from quantkit.measure.kernels import integer_share, kernel_census
from quantkit.pipeline.inputs import dataset_of, facts_of, require_data, runtime_of
from quantkit.pipeline.made import Made
from quantkit.pipeline.page import errors_by_layer, write_page
from quantkit.pipeline.provenance import recorded_options, recorded_target
from quantkit.plan.checker import Rule, check_target
from quantkit.plan.targets import Target
from quantkit.results.models import Advice, Compared, LayerError
from quantkit.results.verdict import Sides, Verdict

_SUGGESTED_LAYERS = 3


def compare(float_model: ModelSource, quantized_model: ModelSource, options: CompareOptions) -> Made:
    require_data(options)
    if "random" in options and needs_real_samples(options):
        raise UsageError("Gates and labels need real samples. Pass --data PATH in place of --random.")
    runtime, page = runtime_of(options), writable(options.get("html"))
    original, quantized = load(float_model), load(quantized_model)
    _require_same_interface(original, quantized)
    dataset = dataset_of(original, options)
    assert dataset is not None
    if not dataset.real:
        warn("Figures from random data say little about accuracy. Use --data.")
    reference = Reference(partial(open_runner, original.model, runtime, original.label), dataset)
    judge, target = open_judge(reference, facts_of(original, options), options), recorded_target(quantized.model)
    if is_simulated(target, runtime):
        note(f"{quantized.label} was made for {target.name}, so its Q/DQ is simulated in float.")
    runner = open_quantized(quantized.model, target, runtime, quantized.label)
    comparison = judge.compare(runner)
    verdict = _with_ruin(judge.verdict(runner, comparison, is_simulated(target, runtime)))
    census = kernel_census(quantized.model, quantized.label) if target.runs_on_cpu_provider else None
    layers = errors_by_layer(original, quantized.model, dataset, runtime) if options.get("layers") else None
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
        None if layers is None else [] if fault_of_the_data(verdict) else _advice(layers, quantized, target),
    )
    if page:
        write_page(page, result, original, quantized.model, judge, comparison, runtime)
    return Made(result, missed=f"{'; '.join(verdict.failures)}. {verdict.remedy}." if verdict.failures else None)


def _with_ruin(verdict: Verdict) -> Verdict:
    """Ruin fails a comparison only where a gate makes it a test."""
    for sign in verdict.ruined:
        warn(f"The quantized model is ruined: {sign}.")
    failures = [*verdict.failures, *(verdict.ruined if verdict.gates else ())]
    remedy = verdict.remedy or "--layers shows where the error arises, and what to try"
    return replace(verdict, failures=failures, remedy=remedy if failures else None)


def _require_same_interface(original: Source, quantized: Source) -> None:
    for side in ("inputs", "outputs"):
        expected, actual = (sorted(map(name_of, getattr(each.model.graph, side))) for each in (original, quantized))
        if expected != actual:
            raise QuantkitError(
                f"{quantized.label} has the {side} {actual}, but {original.label} has {expected}. "
                "Compare a model with its own quantized form."
            )


def _advice(layers: Sequence[LayerError], quantized: Source, target: Target) -> list[Advice]:
    """Flags for `quantize-static`, most promising first."""
    advice = []
    if any(each.rule in (Rule.PAIRS, Rule.SEVEN_BITS) for each in check_target(quantized.model, target)):
        advice.append(Advice([], "these weights saturate on x86 without VNNI, and quantize-static's own do not"))
    if recorded_options(quantized.model).get("effort") != "high":
        advice.append(Advice(["--effort", "high"], "fits each layer to the data, at no cost in speed"))
    if worst := sorted(
        (layer.own_db, layer.name) for layer in layers if layer.own_db is not None and layer.own_db < 60
    ):
        flags = [part for _, name in worst[:_SUGGESTED_LAYERS] for part in ("--exclude", glob.escape(name))]
        advice.append(Advice(flags, "keeps the layers with the most error of their own in float"))
    return [*advice, Advice(["--max-float", "20"], "with a gate, searches for the cheapest layers to keep in float")]
