"""Let a float encoder-decoder answer samples. A step costs hardly more for several answers than for one."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Array, Feed, Sample
from quantkit.runtime.session import RunFailure
from quantkit.workloads.generation.decoder import Context
from quantkit.workloads.generation.generator import MOST_CACHE_BYTES, Generator

# A batch goes on until its longest answer ends, so a larger one would gain nothing.
_LARGEST_BATCH = 8


@dataclass(frozen=True)
class Question:
    """A question is a sample that the encoder has read, with the tokens that its answer starts from."""

    sample: Sample
    encoded: Feed
    prompt: Array

    @property
    def states(self) -> Array:
        return self.encoded["encoder_hidden_states"]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in (self.prompt, *self.encoded.values())]


def answered(
    samples: Iterable[tuple[Sample, Feed]], generator: Generator, limit: int
) -> Iterator[tuple[Question, Array]]:
    """Yield each sample's question, and its greedy answer of at most `limit` tokens as [1, tokens]."""
    questions = (_question(sample, feed, generator) for sample, feed in samples)
    for batch in _batches(questions, generator):
        yield from zip(batch, _answers(batch, generator, limit), strict=True)


def _question(sample: Sample, feed: Feed, generator: Generator) -> Question:
    context = generator.begin(feed)
    if len(context.encoded["encoder_hidden_states"]) != 1:
        raise QuantkitError(
            f"{sample.names[0]}: holds a whole batch. Give a generative model one text or clip a sample."
        )
    return Question(sample, context.encoded, generator.prompt(context))


def _batches(questions: Iterable[Question], generator: Generator) -> Iterator[list[Question]]:
    """Group neighbouring questions of equal shapes, so that none needs padding."""
    batch: list[Question] = []
    for question in questions:
        if batch and (question.shapes != batch[0].shapes or len(batch) >= _batch_size(batch[0], generator)):
            yield batch
            batch = []
        batch.append(question)
    if batch:
        yield batch


def _batch_size(question: Question, generator: Generator) -> int:
    """Return how many questions like this one may be answered at once."""
    later = generator.decoders[generator.chain.later_steps]
    if not later.has_cache or not all(decoder.takes_batches for decoder in generator.decoders.values()):
        return 1
    cache_bytes = later.cache_bytes(question.states.shape[1])
    return min(MOST_CACHE_BYTES // cache_bytes, _LARGEST_BATCH)


def _answers(batch: Sequence[Question], generator: Generator, limit: int) -> list[Array]:
    """Answer these questions at once, or one by one if the decoder takes no batch although it declares one."""
    if len(batch) > 1:
        with suppress(RunFailure):
            return _answers_at_once(batch, generator, limit)
    return [_answers_at_once([question], generator, limit)[0] for question in batch]


def _answers_at_once(batch: Sequence[Question], generator: Generator, limit: int) -> list[Array]:
    encoded = {name: np.concatenate([question.encoded[name] for question in batch]) for name in batch[0].encoded}
    prompts = np.concatenate([question.prompt for question in batch])
    texts = generator.generate(Context(prompts[:, :0], encoded=encoded), prompts, limit)
    return [generator.up_to_end(text)[None] for text in texts]
