"""Build a text that no corpus has, which drives a decoder's activations further than its samples do."""

from collections.abc import Iterator

import numpy as np

from quantkit.core.types import Feed
from quantkit.workloads.generation.decoder import Context
from quantkit.workloads.generation.generator import Generator

# A short text is enough where its position_ids can be spread over the whole context.
_TOKENS = 320
# Where positions cannot be given, the text itself has to reach them.
_MOST_TOKENS = 1024
# No position goes beyond this, which also serves a model whose config names no longest text.
_FARTHEST_POSITION = 8192
# The text ends with runs of one token, as the indentation of code has.
_RUN_COUNT = 8
_RUN_LENGTH = 8


def stress_prompts(generator: Generator) -> Iterator[Feed]:
    """Yield prompts of random tokens at every position that the decoder takes. The first that it runs on is enough."""
    decoder = generator.decoder
    if generator.chain.encoder or decoder.takes_one_token or not decoder.vocabulary:
        return

    def prompt(length: int) -> Feed:
        tokens = np.random.default_rng(0).integers(decoder.vocabulary or 0, size=length)
        runs = np.repeat(tokens[:_RUN_COUNT], _RUN_LENGTH)[: length // 4]
        tokens[length - len(runs) :] = runs
        return decoder.feed(Context(np.zeros((1, 0), np.int64)), tokens[None])

    feed = prompt(min(_TOKENS, generator.longest))
    positions = feed.get("position_ids")
    if positions is not None:
        last = min(generator.longest, _FARTHEST_POSITION) - 1
        spaced_positions = np.linspace(0, last, positions.size).astype(positions.dtype)
        yield feed | {"position_ids": spaced_positions[None]}
    yield prompt(min(_MOST_TOKENS, generator.longest))
