"""Awkward steps on which a rewrite of a decoder is put to the test. Their caches are random."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Feed
from quantkit.passes.fusion.trials import Trial
from quantkit.workloads.generation.decoder import Decoder
from quantkit.workloads.generation.generator import Generator
from quantkit.workloads.trials import affordable_lengths

# A step behind a long cache costs little, so even a large decoder is tried past a window of 2,048 tokens.
_LONG_PASTS = (2100, 1000, 500, 250, 67)
_MOST_CACHE_BYTES = 128 << 20
_SHORT_PROMPT = 7
_LONGEST_PROMPT = 250
# Unlike the batch and the decoder's lengths, so that it cannot be taken for one of them.
_ENCODED_TOKENS = 11


def decoder_trials(generator: Generator, part: str, model: ir.Model) -> Iterator[Trial]:
    decoder = generator.decoders[part]
    chain = generator.chain
    room = generator.longest - _SHORT_PROMPT
    if part == chain.first_step:
        yield Trial("a prompt", [_step(decoder, 3, 0, _SHORT_PROMPT)])
        yield Trial("a padded batch of prompts", [_padded(_step(decoder, 3, 0, _SHORT_PROMPT))], is_padded=True)
        lengths = (min(length, room) for length in affordable_lengths(model) if length <= _LONGEST_PROMPT)
        yield Trial("a long prompt", (_step(decoder, 1, 0, length) for length in lengths))
    if part == chain.later_steps and decoder.has_cache:
        # Some exports take several tokens only in their first step.
        yield Trial("a step behind a cache", (_step(decoder, 1, 3, new) for new in (5, 1)))
        padded_steps = (_padded(_step(decoder, 3, 6, new)) for new in (4, 1))
        yield Trial("a padded batch behind a cache", padded_steps, is_padded=True)
        pasts = [min(past, room) for past in _LONG_PASTS if decoder.cache_bytes(past) <= _MOST_CACHE_BYTES]
        yield Trial("a step behind a long cache", (_step(decoder, 1, past, new) for past in pasts for new in (3, 1)))


def _step(decoder: Decoder, batch: int, past: int, new: int) -> Feed:
    rng = np.random.default_rng(0)
    shape = (batch if decoder.takes_batches else 1, past + (1 if decoder.takes_one_token else new))
    tokens = rng.integers(0, decoder.vocabulary or 2, shape)
    return decoder.feed(decoder.invented(tokens[:, :past], _ENCODED_TOKENS, rng), tokens[:, past:])


def _padded(feed: Feed) -> Feed:
    """Pad the first text on the left, and make any third one empty. The encoder's texts are padded on the right."""
    for name in feed.keys() & {"attention_mask", "decoder_attention_mask"}:
        feed[name][0, :-2] = 0
        feed[name][2:] = 0
    if "encoder_attention_mask" in feed:
        feed["encoder_attention_mask"][0, -2:] = 0
        feed["encoder_attention_mask"][2:] = 0
    return feed
