"""A decoder, or an encoder and a decoder, have this workload."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from quantkit.core.errors import UsageError
from quantkit.core.events import note, warn
from quantkit.core.types import Feed, InputSpec, Runner
from quantkit.data.chat import has_chat_template
from quantkit.data.config import DataConfig, SampleKind
from quantkit.data.dataset import Dataset, feeds, open_dataset
from quantkit.data.facts import ModelFacts
from quantkit.data.preprocessing import Preprocessing
from quantkit.data.tokenizer import Tokenizer
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.evaluator import Evaluator, require_measurable
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.tasks.generate import generation_task
from quantkit.graph.load import Source
from quantkit.options.catalog import Shapes
from quantkit.options.declaration import warn_of_no_effect
from quantkit.passes.fusion.trials import Trial
from quantkit.report.page.content import Continuation
from quantkit.report.verdict import Sides
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Session
from quantkit.workloads.bundle import Bundle, facts_of
from quantkit.workloads.chains import Chain
from quantkit.workloads.generation.continuations import continuations
from quantkit.workloads.generation.corpus import TO_COMPARE, TO_FIT
from quantkit.workloads.generation.decoder import Context
from quantkit.workloads.generation.generator import PROMPT, TOKENS, Generator
from quantkit.workloads.generation.part_feeds import follow_texts
from quantkit.workloads.generation.prompts import Prompter
from quantkit.workloads.generation.shared_encoder import KeepingEncoder, RecallingEncoder
from quantkit.workloads.generation.stress import stress_prompts
from quantkit.workloads.generation.texts import as_texts, sampled_texts, synthetic_input
from quantkit.workloads.generation.trials import decoder_trials
from quantkit.workloads.workload import OpenPart, Phase, Workload

# Without data, a model samples this many texts to be fitted on, and this many more to be checked on. Each token
# costs a step of the float model, so they are few.
_SAMPLED_TO_FIT = 40
_SAMPLED_TO_CHECK = 8
# It samples this many where nothing is fitted, as for `compare`.
_SAMPLED_TO_COMPARE = 16
# Where variety is asked for, this share of the texts to fit on begin as a chat, as code or in another language.
# Prose keeps the rest, since it loses what the others gain.
_OPENED_SHARE_TO_FIT = 1 / 4
# A comparison looks at those kinds as much as at prose.
_OPENED_SHARE_TO_COMPARE = 1 / 2
# Completing a text runs the float model, and calibration keeps a bounded number of rows in any case.
_MOST_COMPLETED = 128
# A larger encoder's inner tensors would take too much memory while the decoders are open too.
_LARGEST_WATCHED_ENCODER = 512 << 20
_IDS = InputSpec("input_ids", np.dtype(np.int64), (None, None))
# `bench` times a short prompt and a short answer, which together fit the smallest contexts.
_PROMPT_TOKENS = 96
_DECODED_TOKENS = 16
# This many steps of an answer are enough to compare the speed of two decoders.
_FEW_STEPS = 8


class Generation(Workload):
    """This workload generates text through a key-value cache. Each sample is one text."""

    is_always_fitted = True
    is_judged_by_sqnr = False
    derives_inputs = True
    detokenizes = True
    has_static_shapes = False
    is_one_run = False
    bench_runs = (10, 1)

    def __init__(self, bundle: Bundle, runtime: Runtime, data: DataConfig, chains: Sequence[Chain]) -> None:
        super().__init__(bundle, runtime, data)
        self._chains = chains
        self._encoder = chains[0].encoder

    @property
    def entry(self) -> Source:
        return self.bundle.parts[self._chains[0].parts[0]]

    @property
    def has_real_samples(self) -> bool:
        # Where the user gives none, the model samples texts that are as good.
        return True

    @property
    def _facts(self) -> ModelFacts:
        """Describe the inputs that a sample fills: the encoder's, or else only a lone decoder's tokens."""
        facts = facts_of(self.entry, self.data.input_shape)
        return facts if self._encoder else replace(facts, specs=[_IDS])

    @property
    def _length(self) -> int | None:
        """Return the length that --input-shape gives a lone decoder's texts, if any."""
        shape = None if self._encoder else self.data.input_shape.get(_IDS.name)
        return shape[-1] if shape else None

    @property
    def _tokenizer_file(self) -> Path | None:
        """Return the model's tokenizer. One that merely lies beside it counts only if the `text` extra is installed."""
        if self.data.tokenizer:
            return Path(self.data.tokenizer)
        return self._facts.beside("tokenizer.json") if find_spec("tokenizers") else None

    @property
    def _is_chat_model(self) -> bool:
        return not self._encoder and self._tokenizer_file is not None and has_chat_template(self._tokenizer_file)

    @cached_property
    def _prompter(self) -> Prompter | None:
        """Return what writes prompts for a lone decoder, or None if it has no tokenizer."""
        if self._encoder or self._tokenizer_file is None:
            return None
        return Prompter(self._tokenizer_file, self._generator(self.open_float).decoder.vocabulary)

    def _generator(self, open_part: OpenPart) -> Generator:
        """Return a generator for the usual chain, which is the first."""
        return Generator(self.bundle, self._chains[0], open_part)

    def runner(self, open_part: OpenPart) -> Runner:
        return self._generator(open_part)

    def runners(self, open_part: OpenPart) -> list[Runner]:
        if self._encoder is None or len(self._chains) == 1:
            return [Generator(self.bundle, chain, open_part) for chain in self._chains]

        def open_with(encoder: Runner, name: str) -> Runner:
            return encoder if name == self._encoder else open_part(name)

        first = KeepingEncoder(self._encoder, open_part)
        runners: list[Runner] = [self._generator(partial(open_with, first))]
        for chain in self._chains[1:]:
            runners.append(Generator(self.bundle, chain, partial(open_with, RecallingEncoder(first))))
        return runners

    def signal_outputs(self, part: str) -> list[str]:
        # The other outputs are the cache, which counts only through later logits.
        return super().signal_outputs(part)[:1]

    def open_samples(self, data: DataConfig, preprocessing: Preprocessing | None = None) -> Dataset | None:
        # A folder that cannot generate fails here, before any work.
        self._generator(self.open_float)
        if not self._encoder:
            others = [f"input_shape {name}" for name in data.input_shape if name != _IDS.name]
            warn_of_no_effect(others, f"a decoder's other inputs follow from {_IDS.name}")
        samples = open_dataset(data, self._facts, preprocessing) if data.is_real else None
        texts = samples.texts if samples else None
        if texts and not texts.conversations and self._is_chat_model:
            note(f"{texts.path}: holds plain texts. If the model is served for chat, pass a table of `messages`.")
        return samples

    def affordable_to_fit(self, samples: Dataset) -> Dataset:
        return samples.subsample(_MOST_COMPLETED)

    def completed(self, samples: Dataset, open_part: OpenPart, in_full: bool = False) -> Dataset:
        return as_texts(samples, self._generator(open_part), self._length, in_full)

    def completed_again(self, samples: Dataset, done: Dataset, open_part: OpenPart) -> Dataset:
        answered = {sample.index: sample for sample in done.samples}
        if self._encoder is None or any(sample.index not in answered for sample in samples.samples):
            return self.completed(samples, open_part)
        names = set(samples.names)
        cut_answers = {name: length for name, length in done.cut_texts.items() if name in names}
        reused = [answered[sample.index] for sample in samples.samples]
        return replace(samples, samples=reused, cut_texts=cut_answers | samples.cut_texts)

    def completing_part(self) -> str | None:
        if self._encoder and self.bundle.parts[self._encoder].size <= _LARGEST_WATCHED_ENCODER:
            return self._encoder
        return None

    def sampling_part(self) -> str | None:
        if len(self.bundle.parts) > 1:
            return None
        decoder = self._generator(self.open_float).decoder
        # A merged decoder samples in one branch, and reads a whole text in the other.
        if decoder.has_branches or decoder.takes_one_token or not (decoder.has_cache and decoder.takes_batches):
            return None
        return self._chains[0].first_step

    def synthetic_samples(
        self, open_part: OpenPart, shapes: Shapes, to_fit: bool, varied: bool = False
    ) -> tuple[Dataset | None, Dataset]:
        """Let the model sample texts itself. --random N sets their number, since random tokens would say nothing."""
        count = self.data.random or (_SAMPLED_TO_FIT if to_fit else _SAMPLED_TO_COMPARE)
        if self.data.limit:
            count = min(count, self.data.limit)
        seed = self.data.seed
        if to_fit:
            count += _SAMPLED_TO_CHECK
        else:
            # A comparison gets another seed, so that it does not meet the texts that the model was fitted on.
            seed += 1
        openings = self._openings(count, to_fit) if varied or not to_fit else []
        texts = sampled_texts(self._generator(open_part), self._facts, count, self._length, seed, openings)
        if self._encoder_gets_noise(texts):
            warn(
                "With no --data, the decoder is checked on what the encoder makes of noise. "
                "Pass real samples for a figure that counts."
            )
        return texts.split(_SAMPLED_TO_CHECK, 0) if to_fit else (None, texts)

    def _openings(self, count: int, to_fit: bool) -> list[list[int]]:
        """Return the built-in beginnings with which some of `count` sampled texts start."""
        if self._prompter is None:
            if not self._encoder and self._facts.beside("tokenizer.json"):
                note("The model samples only prose. For chat, code and other languages, install the `text` extra.")
            return []
        corpus = TO_FIT if to_fit else TO_COMPARE
        share = _OPENED_SHARE_TO_FIT if to_fit else _OPENED_SHARE_TO_COMPARE
        return self._prompter.openings(corpus)[: round(share * count)]

    def _encoder_gets_noise(self, texts: Dataset) -> bool:
        """Return whether these texts were sampled with noise in place of the encoder's audio or images."""
        reads_tokens = any(spec.name == _IDS.name for spec in self._facts.specs)
        return texts.kind is SampleKind.SAMPLED and not reads_tokens

    def shortened(self, feed: Feed) -> Feed:
        # A lone decoder is timed on only a few single steps in any case.
        if self._encoder is None:
            return feed
        return feed | {TOKENS: feed[TOKENS][:, : int(feed[PROMPT]) + _FEW_STEPS]}

    def stress_feeds(self, part: str) -> Iterator[Feed]:
        for chain in self._chains:
            if part == chain.first_step:
                yield from stress_prompts(Generator(self.bundle, chain, self.open_float))

    def trials(self, part: str) -> Iterator[Trial]:
        if part == self._encoder:
            return super().trials(part)
        chain = next(chain for chain in self._chains if part in chain.parts)
        return decoder_trials(Generator(self.bundle, chain, self.open_float), part, self.bundle.parts[part].model)

    def part_feeds(self, samples: Dataset, open_part: OpenPart) -> dict[str, Dataset]:
        fed = follow_texts(self.bundle, self._chains, samples, open_part)
        if self._encoder and self._encoder_gets_noise(samples):
            fed[self._encoder] = replace(fed[self._encoder], real=False)
        return fed

    def evaluator(self, samples: Dataset, config: EvaluationConfig) -> Evaluator:
        if config.task not in ("auto", "generate", "none") or config.labels or config.postprocess:
            raise UsageError(
                f"{self.bundle.label}: generates text, so another --task, --labels and --postprocess do not apply. "
                "Gate it with --max-kl."
            )
        evidence = "it is an encoder and a decoder" if self._encoder else "it is a decoder of tokens"
        task = generation_task(lambda feed: feed[TOKENS][0], self._detokenizer(), evidence)
        if config.task == "none":
            warn_of_no_effect(["task none"], "these parts run only together, as a model that generates text")
        reference = Reference(lambda: self.runner(self.open_float), samples, runtime=self.runtime)
        evaluator = Evaluator(reference, config, task)
        require_measurable(evaluator)
        return evaluator

    def continuations(self, open_quantized: OpenPart, samples: Dataset) -> list[Continuation]:
        if self._encoder:
            # Its own answers are compared for every sample.
            return []
        generators = Sides(self._generator(self.open_float), self._generator(open_quantized))
        return continuations(generators, samples, self._prompter, self._detokenizer())

    def _detokenizer(self) -> Callable[[Sequence[int]], str]:
        """Return a function that turns token ids into text."""
        if self._tokenizer_file:
            return Tokenizer(self._tokenizer_file).decode
        # Without the tokenizer, each token counts as a word.
        return lambda ids: " ".join(map(str, ids))

    def phases(self, open_part: Callable[[str], Session], samples: Dataset | None, batch: int | None) -> list[Phase]:
        """Return two phases: reading a prompt, which includes any encoder, and decoding a few tokens after it."""
        generator = self._generator(open_part)
        length = min(self._length or _PROMPT_TOKENS, generator.longest - _DECODED_TOKENS)
        if samples:
            _, sample = next(feeds(samples.samples))
        else:
            ids = np.arange(length)[None] % (generator.decoder.vocabulary or 2)
            sample = synthetic_input(self._facts, ids, np.random.default_rng(self.data.seed), self.data.seed)
        single_prompt = generator.prompt(generator.begin(sample)) if self._encoder else sample[_IDS.name][:, :length]
        rows = batch or 1
        feed = {name: np.repeat(array, rows, 0) for name, array in sample.items()}
        prompt = np.repeat(single_prompt, rows, 0)

        def read_prompt() -> Context:
            context = generator.begin(feed, rows)
            generator.step(context, prompt)
            return context

        after_prompt = read_prompt()

        def decode() -> None:
            context = after_prompt.fork()
            for _ in range(_DECODED_TOKENS):
                generator.step(context, prompt[:, -1:])

        # An encoder's prompt is its input, in the positions that it turns that into.
        tokens = after_prompt.encoded["encoder_hidden_states"].shape[1] if self._encoder else prompt.shape[1]
        return [
            Phase("prompt", [read_prompt], rows * tokens, rows),
            Phase("decoding", [decode], rows * _DECODED_TOKENS, rows),
        ]
