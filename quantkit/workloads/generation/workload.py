"""The samples and the judge of a model that generates text."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np

from quantkit.commands.inputs import facts_of
from quantkit.core.errors import UsageError
from quantkit.core.events import warn
from quantkit.core.options import DataOptions, JudgeOptions, QuantizeOptions
from quantkit.core.types import InputSpec, Runner
from quantkit.data.dataset import Dataset, open_dataset
from quantkit.data.discovery import holds_text
from quantkit.data.facts import ModelFacts
from quantkit.data.tokenizer import Tokenizer
from quantkit.evaluate.evaluator import Evaluator, require_measurable
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.runners import open_runner
from quantkit.evaluate.tasks.generate import generation_task
from quantkit.report.models import Fitting
from quantkit.runtime.providers import Runtime
from quantkit.workloads.bundle import Bundle, Chain
from quantkit.workloads.generation.generator import TOKENS, Generator
from quantkit.workloads.generation.part_feeds import MOST_TEXTS, part_samples
from quantkit.workloads.generation.texts import as_texts, sampled_texts
from quantkit.workloads.samples import evaluation_set, split_samples

# How many texts a model samples to be fitted on, and how many more to be checked on.
_SAMPLED_TO_FIT, _SAMPLED_TO_CHECK = 40, 8
_IDS = InputSpec("input_ids", np.dtype(np.int64), (None, None))


def generates(options: JudgeOptions) -> bool:
    """Whether a lone decoder is run as a generator. Arrays and readers bring a cache of their own."""
    source = options.get("data", cast(Mapping[str, Any], options).get("eval_data"))
    brings_arrays = options.keys() & {"reader", "eval_reader", "calibration"} or not (
        source is None
        or (isinstance(source, str | PathLike) and (holds_text(Path(source)) or not Path(source).exists()))
    )
    return options.get("task", "auto") == "generate" or (options.get("task", "auto") == "auto" and not brings_arrays)


def assemble(bundle: Bundle, open_part: Callable[[str], Runner], chain: Chain | None = None) -> Runner:
    """The whole model, from a way to open each of its parts."""
    return (
        Generator(bundle, chain or bundle.chains[0], open_part)
        if bundle.chains
        else open_part(next(iter(bundle.parts)))
    )


def float_opener(bundle: Bundle, runtime: Runtime) -> Callable[[str], Runner]:
    return lambda name: open_runner(bundle.parts[name].model, runtime, bundle.parts[name].label)


def text_facts(bundle: Bundle, options: DataOptions) -> ModelFacts:
    """A decoder's samples are only its tokens."""
    facts = facts_of(bundle.entry, options)
    return facts if bundle.chains[0].encoder else replace(facts, specs=[_IDS])


def generative_samples(
    bundle: Bundle, runtime: Runtime, options: QuantizeOptions
) -> tuple[dict[str, Dataset], Fitting, Evaluator]:
    """What each part is fitted on, how many texts that is, and the judge."""
    facts, open_float = text_facts(bundle, options), cache(float_opener(bundle, runtime))
    generator = Generator(bundle, bundle.chains[0], open_float)
    data = None if "random" in options else open_dataset(options, facts)
    evaluation = evaluation_set(options, lambda given: open_dataset(given, facts))
    if data is None:
        sampled = sampled_texts(generator, facts, _SAMPLED_TO_FIT + _SAMPLED_TO_CHECK, options.get("seed", 0))
        fit_on, checked = sampled.split(_SAMPLED_TO_CHECK, 0)
        checked, fitted_on = as_texts(evaluation, generator) if evaluation else checked, False
    else:
        some, held_out, fitted_on = split_samples(data, evaluation, True, options)
        assert some is not None and held_out is not None
        fit_on, checked = as_texts(some.spread(MOST_TEXTS), generator), as_texts(held_out, generator)
    parts = part_samples(bundle, fit_on, open_float)
    if (
        data is None
        and (encoder := bundle.chains[0].encoder)
        and not any(spec.name == _IDS.name for spec in facts.specs)
    ):
        parts[encoder] = replace(parts[encoder], real=False)  # it has seen only noise
        warn(
            "With no --data, the decoder is checked on what the encoder makes of noise. "
            "Pass real samples for a figure that counts."
        )
    evaluator = generative_judge(bundle, checked, runtime, options)
    evaluator.fitted_on, evaluator.is_sampled = fitted_on, data is None and evaluation is None
    return parts, Fitting(fit_on.count, len(fit_on.skipped)), evaluator


def generative_judge(bundle: Bundle, texts: Dataset, runtime: Runtime, options: JudgeOptions) -> Evaluator:
    if options.get("task", "auto") not in ("auto", "generate") or options.keys() & {"labels", "postprocess"}:
        raise UsageError(
            f"{bundle.label}: generates text, so another --task, --labels and --postprocess do not apply. "
            f"Gate it with --max-kl."
        )
    path = Path(options["tokenizer"]) if "tokenizer" in options else facts_of(bundle.entry, {}).beside("tokenizer.json")
    # Without the tokenizer, each token counts as a word.
    text_of = (
        Tokenizer(path).decode
        if path and importlib.util.find_spec("tokenizers")
        else lambda ids: " ".join(map(str, ids))
    )
    evidence = "it is an encoder and a decoder" if bundle.chains[0].encoder else "it is a decoder of tokens"
    task = generation_task(lambda feed: feed[TOKENS][0], text_of, evidence)
    evaluator = Evaluator(Reference(partial(assemble, bundle, float_opener(bundle, runtime)), texts), options, task)
    require_measurable(evaluator)
    return evaluator
