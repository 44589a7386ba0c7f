"""The samples of a generative model: the user's, completed with what float answers, or text that it samples itself."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.events import track
from quantkit.core.spool import Spool
from quantkit.core.types import Array, Feed, Sample
from quantkit.data.config import SampleKind
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.facts import ModelFacts
from quantkit.data.generated import generated_feed
from quantkit.data.tokenizer import leading_marks
from quantkit.workloads.generation.generator import PROMPT, SAMPLED, STATES, TOKENS, Generator

# The logits of one sample are held several times over, so its length is bounded.
_LONGEST_TEXT = 256
# Sampling takes a step for each token, so many short texts come far quicker than a few long ones.
_SAMPLED_LENGTH = 64
_SAMPLED_ANSWER = 48
# The cache of the texts that are sampled at once, which each step copies.
_MOST_CACHE_BYTES = 256 << 20
# Tokenizers number their bytes and marks first, and their common words next.
_COMMON_TOKENS = (300, 4000)


def as_texts(given: Dataset, generator: Generator, length: int | None) -> Dataset:
    """Each sample with the tokens to follow. Those of an encoder-decoder are float's own answer, found here."""
    samples, spool = [], Spool()
    for sample, feed in feeds(track(given.samples, "Reading", len(given.samples))):
        if generator.chain.encoder:
            context = generator.begin(feed)
            if len(context.encoded["encoder_hidden_states"]) != 1:
                raise QuantkitError(
                    f"{sample.names[0]}: holds a whole batch. Give a generative model one text or clip a sample."
                )
            prompt = generator.prompt(context)
            text = {TOKENS: np.hstack([prompt, generator.continued(context, prompt)]), PROMPT: np.array(prompt.size)}
            text[STATES] = context.encoded["encoder_hidden_states"]
            samples.append(replace(sample, load=partial(_with_text, sample, spool.put(text))))
        elif (tokens := feed["input_ids"][:1, : min(length or _LONGEST_TEXT, generator.longest)]).size > 1:
            if tokens.max() >= (generator.decoder.vocabulary or math.inf):
                raise QuantkitError(
                    f"{sample.names[0]}: has the token {tokens.max()}, which the model has not. "
                    f"Use the model's own tokenizer."
                )
            samples.append(replace(sample, load={TOKENS: tokens, PROMPT: np.array(1)}.copy))
    if not samples:
        raise QuantkitError("No sample can be read and has two tokens or more. Pass longer texts.")
    return replace(given, samples=samples)


def _with_text(sample: Sample, load_text: Callable[[], Feed]) -> Feed | None:
    feed = sample.load()
    return feed and feed | load_text()


def sampled_texts(generator: Generator, model: ModelFacts, count: int, length: int | None, seed: int) -> Dataset:
    rng, vocabulary = (
        np.random.default_rng(seed),
        generator.decoder.vocabulary or generator.settings.get("vocab_size", 2),
    )
    low, high = _COMMON_TOKENS if vocabulary > _COMMON_TOKENS[1] else (0, vocabulary)

    def first_words(shape: tuple[int, int]) -> Array:
        return rng.integers(low, high, shape)

    found: list[Feed] = []
    if generator.chain.encoder:
        for index in track(range(count), "Sampling text", count):
            # An encoder of tokens gets the text that was sampled last, and any other gets noise.
            ids = found[-1][TOKENS][:, 1:] if found else first_words((1, _SAMPLED_ANSWER))
            feed = stand_in(model, ids, rng, seed + index)
            context = generator.begin(feed)
            prompt = np.hstack([generator.prompt(context), first_words((1, 1))])
            tokens = np.hstack([prompt, generator.continued(context, prompt, _SAMPLED_ANSWER, rng)])
            feed[STATES] = context.encoded["encoder_hidden_states"]
            found.append(feed | {TOKENS: tokens, PROMPT: np.array(prompt.size), SAMPLED: np.array(True)})
    else:
        path = model.beside("tokenizer.json")
        affordable = _MOST_CACHE_BYTES // generator.decoder.cache_bytes(length or _SAMPLED_LENGTH)
        rounds = -(-count // max(affordable, 1)) if generator.decoder.takes_batches else count
        batch = -(-count // rounds)
        marks = leading_marks(path) if path else []
        for _ in range(rounds):
            prompt = np.hstack([np.tile(np.array(marks, np.int64), (batch, 1)), first_words((batch, 1))])
            wanted = max(length - prompt.shape[1], 1) if length else _SAMPLED_LENGTH
            tokens = np.hstack(
                [prompt, generator.continued(generator.begin({}, batch), prompt, wanted, rng, "Sampling text")]
            )
            found += [{TOKENS: row[None], PROMPT: np.array(1)} for row in tokens]
    spool = Spool()
    return Dataset(
        [Sample(index, (f"sampled text {index}",), spool.put(feed)) for index, feed in enumerate(found[:count])],
        kind=SampleKind.SAMPLED,
    )


def stand_in(model: ModelFacts, ids: Array, rng: np.random.Generator, seed: int) -> Feed:
    if any(spec.name == "input_ids" for spec in model.specs):
        return {
            spec.name: (ids if spec.name == "input_ids" else np.ones_like(ids)).astype(spec.dtype)
            for spec in model.specs
        }
    config = model.processor()[1]
    if "nb_max_frames" in config:
        bands, frames = config["feature_size"], config["nb_max_frames"]
        # Some seconds of bursts, and then silence, on the scale of a log-mel spectrogram.
        loud = np.kron(rng.normal(0.1, 0.4, (bands // 8 + 1, frames // 40)), np.ones((8, 10)))[:bands]
        features = np.pad(np.maximum(loud, -0.6), ((0, 0), (0, frames - loud.shape[1])), constant_values=-0.6)
        return {
            spec.name: (features[None] if spec.dtype.kind == "f" else np.ones((1, frames))).astype(spec.dtype)
            for spec in model.specs
        }
    return generated_feed(model.specs, seed)
