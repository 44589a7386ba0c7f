"""Make the samples of a generative model, from the user's data or from text that the model samples itself."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.events import track
from quantkit.core.types import Array, Feed, Sample
from quantkit.data.config import SampleKind
from quantkit.data.dataset import Dataset, feeds
from quantkit.data.facts import ModelFacts
from quantkit.data.generated import generated_feed
from quantkit.data.tokenizer import leading_marks
from quantkit.files.spool import Spool
from quantkit.workloads.generation.answers import answered
from quantkit.workloads.generation.generator import (
    LIMIT,
    MOST_CACHE_BYTES,
    PROMPT,
    SAMPLED,
    STATES,
    STEPWISE,
    TOKENS,
    USUAL_ANSWER,
    Generator,
)
from quantkit.workloads.generation.prompts import shortened

# The logits of one sample are held several times over, so its length is bounded.
_PIECE_LENGTH = 256
# This many tokens are enough to show whether a cache takes several tokens at once.
_TRIED_TOKENS = 8
# Whisper has 448 positions, and translators 512. An answer that has not ended by then is going round in a loop.
_LONGEST_ANSWER = 512
# Sampling takes a step for each token, so many short texts come far quicker than a few long ones.
_SAMPLED_LENGTH = 64
_SAMPLED_ANSWER = 48
# A given opening takes at most this share of a sampled text, so that the model's own tokens follow it.
_OPENING_SHARE = 0.8
# Tokenizers number their bytes and marks first, and their common words next.
_COMMON_TOKENS = (300, 4000)
# A synthetic spectrogram has these levels. They are estimates for speech on Whisper's log-mel scale, where a clip
# spans two units at most.
_SILENCE = -0.6
_BURST_MEAN = 0.1
_BURST_DEVIATION = 0.4


def as_texts(given: Dataset, generator: Generator, length: int | None, in_full: bool) -> Dataset:
    """Give each sample the tokens that a generator follows.

    Those of an encoder-decoder are the float model's greedy answer. Long texts are cut short, unless `in_full`.
    """
    if generator.chain.encoder:
        texts = _with_answers(given, generator, _LONGEST_ANSWER if in_full else USUAL_ANSWER)
    elif in_full:
        texts = _in_pieces(given, generator, length)
    else:
        texts = _beginnings(given, generator, min(length or _PIECE_LENGTH, generator.longest))
    if not texts.samples:
        raise QuantkitError("No sample can be read and has two tokens or more. Pass longer texts.")
    return texts


def _read_with_progress(given: Dataset) -> Iterator[tuple[Sample, Feed]]:
    return feeds(track(given.samples, "Reading", len(given.samples)))


def _with_answers(given: Dataset, generator: Generator, limit: int) -> Dataset:
    """Add to each sample the encoder's states, and the float model's greedy answer of at most `limit` tokens."""
    samples = []
    spool = Spool()
    cut_answers = {}
    for question, answer in answered(_read_with_progress(given), generator, limit):
        sample = question.sample
        prompt = question.prompt
        if answer.size == limit and not generator.has_ended(answer):
            cut_answers[sample.names[0]] = limit
        text = {
            TOKENS: np.hstack([prompt, answer]),
            PROMPT: np.array(prompt.size),
            LIMIT: np.array(limit),
            STATES: question.states,
        }
        samples.append(replace(sample, load=partial(_with_text, sample, spool.put(text))))
    return replace(given, samples=samples, cut_texts=cut_answers | given.cut_texts)


def _beginnings(given: Dataset, generator: Generator, length: int) -> Dataset:
    """Keep the first tokens of each sample's first text."""
    samples = []
    cut_texts = {}
    other_rows = 0
    for sample, feed in _read_with_progress(given):
        ids = feed["input_ids"]
        tokens = ids[:1, :length]
        if tokens.size < 2:
            continue
        _require_known_tokens(sample, tokens, generator)
        other_rows += len(ids) - 1
        if ids.shape[1] > length:
            cut_texts[sample.names[0]] = length
        samples.append(replace(sample, load={TOKENS: tokens, PROMPT: np.array(1)}.copy))
    return replace(given, samples=samples, cut_texts=given.cut_texts | cut_texts, left_out=given.left_out + other_rows)


def _in_pieces(given: Dataset, generator: Generator, length: int | None) -> Dataset:
    """Make a sample of each piece of each text, so that every token after a text's first is predicted once."""
    context_length = max(min(length or _context_length(given, generator), generator.longest), 2)
    samples: list[Sample] = []
    for sample, feed in _read_with_progress(given):
        name = sample.names[0]
        for tokens in _uncut(given, name, feed):
            _require_known_tokens(sample, tokens, generator)
            for place, piece in _pieces(tokens, context_length, generator):
                own_name = name if place == 1 else f"{name}, from token {place + 1}"
                samples.append(Sample(len(samples), (own_name,), piece.copy, is_continuation=place > 1))
    return replace(given, samples=samples, cut_texts={})


def _context_length(given: Dataset, generator: Generator) -> int:
    """Return the model's longest text, or the tokenizer's limit if no config gives the model's."""
    if given.tokenizer and not generator.has_known_length:
        return given.tokenizer.longest
    return generator.longest


def _uncut(given: Dataset, name: str, feed: Feed) -> Array:
    """Return a sample's texts as rows of tokens, whatever limit its tokenizer has."""
    if given.texts and given.tokenizer and name in given.cut_texts:
        return given.tokenizer.unlimited.encode(given.texts.texts[name])["ids"][None]
    return feed["input_ids"]


def _pieces(tokens: Array, context_length: int, generator: Generator) -> Iterator[tuple[int, Feed]]:
    """Yield each piece of a text, with the place of the first token that it predicts.

    A piece goes on from the cache of the one before. A text that outgrows the context starts afresh there.
    """
    for offset in range(0, len(tokens) - 1, context_length - 1):
        window = tokens[None, offset : offset + context_length]
        starts = [1, *range(_PIECE_LENGTH, window.size, _PIECE_LENGTH)]
        for start, end in pairwise([*starts, window.size]):
            piece = {TOKENS: window[:, :end], PROMPT: np.array(start)}
            if start > 1 and not _goes_on_in_pieces(generator, window):
                piece[STEPWISE] = np.array(True)
            yield offset + start, piece


def _goes_on_in_pieces(generator: Generator, tokens: Array) -> bool:
    """Return whether the decoder takes several tokens at once behind a cache. It is tried once, on this text."""
    known = generator.decoders[generator.chain.later_steps].takes_pieces
    if known is not None:
        return known
    context = generator.begin({})
    generator.step(context, tokens[:, :_TRIED_TOKENS])
    return generator.takes_pieces(context, tokens[:, _TRIED_TOKENS : 2 * _TRIED_TOKENS])


def _require_known_tokens(sample: Sample, tokens: Array, generator: Generator) -> None:
    if tokens.max(initial=0) >= (generator.decoder.vocabulary or math.inf):
        raise QuantkitError(
            f"{sample.names[0]}: has the token {tokens.max()}, which is outside the model's vocabulary. "
            "Use the model's own tokenizer."
        )


def _with_text(sample: Sample, load_text: Callable[[], Feed]) -> Feed | None:
    """Load a sample together with its stored text. An unreadable sample gives None."""
    feed = sample.load()
    return feed and feed | load_text()


def sampled_texts(
    generator: Generator,
    model: ModelFacts,
    count: int,
    length: int | None,
    seed: int,
    openings: Sequence[Sequence[int]],
) -> Dataset:
    """Let the float model write `count` texts, and store them on disk.

    A lone decoder's first texts begin with the `openings`, and every other text with a random word.
    """
    rng = np.random.default_rng(seed)
    if generator.chain.encoder:
        texts = _sample_encoder_decoder(generator, model, count, rng, seed)
    else:
        texts = _sample_decoder(generator, model, count, length, rng, openings)
    spool = Spool()
    samples = [Sample(index, (f"sampled text {index}",), spool.put(feed)) for index, feed in enumerate(texts)]
    return Dataset(samples, kind=SampleKind.SAMPLED)


def _random_words(generator: Generator, shape: tuple[int, int], rng: np.random.Generator) -> Array:
    """Draw tokens from among the common words, or from the whole vocabulary if that is small."""
    vocabulary = generator.decoder.vocabulary or generator.settings.get("vocab_size", 2)
    low, high = _COMMON_TOKENS
    if vocabulary > high:
        return rng.integers(low, high, shape)
    return rng.integers(0, vocabulary, shape)


def _sample_encoder_decoder(
    generator: Generator, model: ModelFacts, count: int, rng: np.random.Generator, seed: int
) -> list[Feed]:
    """Sample an encoder-decoder's answers to `count` synthetic inputs, one at a time."""
    texts: list[Feed] = []
    for index in track(range(count), "Sampling text", count):
        # An encoder of tokens gets the text that was sampled last, and any other gets noise.
        ids = texts[-1][TOKENS][:, 1:] if texts else _random_words(generator, (1, _SAMPLED_ANSWER), rng)
        feed = synthetic_input(model, ids, rng, seed + index)
        context = generator.begin(feed)
        prompt = np.hstack([generator.prompt(context), _random_words(generator, (1, 1), rng)])
        tokens = np.hstack([prompt, generator.generate(context, prompt, _SAMPLED_ANSWER, rng)])
        feed[STATES] = context.encoded["encoder_hidden_states"]
        texts.append(feed | {TOKENS: tokens, PROMPT: np.array(prompt.size), SAMPLED: np.array(True)})
    return texts


def _sample_decoder(
    generator: Generator,
    model: ModelFacts,
    count: int,
    length: int | None,
    rng: np.random.Generator,
    openings: Sequence[Sequence[int]],
) -> list[Feed]:
    """Sample `count` texts from a lone decoder, in as few equal batches as the bound on the cache allows."""
    tokenizer_path = model.beside("tokenizer.json")
    largest_batch = max(MOST_CACHE_BYTES // generator.decoder.cache_bytes(length or _SAMPLED_LENGTH), 1)
    rounds = math.ceil(count / largest_batch) if generator.decoder.takes_batches else count
    batch = math.ceil(count / rounds)
    special_tokens = leading_marks(tokenizer_path) if tokenizer_path else []
    texts: list[Feed] = []
    for _ in range(rounds):
        beginnings = np.tile(np.array(special_tokens, np.int64), (batch, 1))
        prompt = np.hstack([beginnings, _random_words(generator, (batch, 1), rng)])
        new_length = max(length - prompt.shape[1], 1) if length else _SAMPLED_LENGTH
        total_length = min(prompt.shape[1] + new_length, generator.longest)
        room = int(_OPENING_SHARE * total_length)
        own_openings = [shortened(opening, room) for opening in openings[len(texts) : len(texts) + batch]]
        dictated = _begin_with(prompt, own_openings)
        context = generator.begin({}, batch)
        generated = generator.generate(context, prompt, new_length, rng, "Sampling text", dictated)
        # The last token is read too, so that a watcher of the decoder sees the whole of each text.
        generator.step(context, generated[:, -1:])
        for row in np.hstack([prompt, generated]):
            texts.append({TOKENS: row[None], PROMPT: np.array(1)})
    return texts[:count]


def _begin_with(prompt: Array, openings: Sequence[list[int]]) -> list[list[int]]:
    """Write the start of each opening over its row of the prompt, and return what is left of each."""
    width = prompt.shape[1]
    for row, opening in enumerate(openings):
        prompt[row, : len(opening)] = opening[:width]
    return [opening[width:] for opening in openings]


def synthetic_input(model: ModelFacts, ids: Array, rng: np.random.Generator, seed: int) -> Feed:
    """Make up an input for a chain's first part: the tokens `ids`, a spectrogram, or else random numbers."""
    feed = {}
    if any(spec.name == "input_ids" for spec in model.specs):
        for spec in model.specs:
            values = ids if spec.name == "input_ids" else np.ones_like(ids)
            feed[spec.name] = values.astype(spec.dtype)
        return feed
    config = model.processor()[1]
    if "nb_max_frames" not in config:
        return generated_feed(model.specs, seed)
    frames = config["nb_max_frames"]
    spectrogram = _noise_spectrogram(config["feature_size"], frames, rng)
    for spec in model.specs:
        # An input that is not float is the mask of the frames.
        values = spectrogram[None] if spec.dtype.kind == "f" else np.ones((1, frames))
        feed[spec.name] = values.astype(spec.dtype)
    return feed


def _noise_spectrogram(bands: int, frames: int, rng: np.random.Generator) -> Array:
    """Return bursts of noise for a quarter of the frames and then silence, on the scale of a log-mel spectrogram."""
    # Each burst has one level over 8 bands and 10 frames.
    levels = rng.normal(_BURST_MEAN, _BURST_DEVIATION, (bands // 8 + 1, frames // 40))
    bursts = np.kron(levels, np.ones((8, 10)))[:bands]
    silent_frames = frames - bursts.shape[1]
    return np.pad(np.maximum(bursts, _SILENCE), ((0, 0), (0, silent_frames)), constant_values=_SILENCE)
