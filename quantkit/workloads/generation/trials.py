"""Generate awkward steps, with random caches, that test a rewrite of a decoder against the original."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Feed
from quantkit.passes.fusion.trials import Trial
from quantkit.workloads.generation.decoder import Decoder
from quantkit.workloads.generation.generator import Generator
from quantkit.workloads.trials import affordable_lengths

# A step behind a long cache costs little, so even a large decoder is tried past a window of 2,048 tokens.
_LONG_PASTS = (2100, 1000, 500, 250, 67)
# These two bound the memory that a trial's cache and logits take.
_MOST_CACHE_BYTES = 128 << 20
_LONGEST_PROMPT = 250
_SHORT_PROMPT = 7
# This differs from the batch and the decoder's lengths, so that it cannot be taken for one of them.
_ENCODED_TOKENS = 11


def decoder_trials(generator: Generator, part: str, model: ir.Model) -> Iterator[Trial]:
    """Yield trials of prompts for a first step's decoder, and of steps behind a cache for a later step's."""
    decoder = generator.decoders[part]
    chain = generator.chain
    # This leaves room within the model's positions for a step's new tokens.
    longest = generator.longest - _SHORT_PROMPT
    if part == chain.first_step:
        yield Trial("a prompt", [_step(decoder, batch=3, past=0, new=_SHORT_PROMPT)])
        padded_prompts = _padded(_step(decoder, batch=3, past=0, new=_SHORT_PROMPT))
        yield Trial("a padded batch of prompts", [padded_prompts], is_padded=True)
        lengths = (min(length, longest) for length in affordable_lengths(model) if length <= _LONGEST_PROMPT)
        yield Trial("a long prompt", (_step(decoder, batch=1, past=0, new=length) for length in lengths))
    if part == chain.later_steps and decoder.has_cache:
        # Some exports take several tokens only in their first step, so each trial falls back to a single token.
        yield Trial("a step behind a cache", (_step(decoder, batch=1, past=3, new=new) for new in (5, 1)))
        padded_steps = (_padded(_step(decoder, batch=3, past=6, new=new)) for new in (4, 1))
        yield Trial("a padded batch behind a cache", padded_steps, is_padded=True)
        pasts = [min(past, longest) for past in _LONG_PASTS if decoder.cache_bytes(past) <= _MOST_CACHE_BYTES]
        long_steps = (_step(decoder, batch=1, past=past, new=new) for past, new in product(pasts, (3, 1)))
        yield Trial("a step behind a long cache", long_steps)


def _step(decoder: Decoder, batch: int, past: int, new: int) -> Feed:
    """Return a feed of `new` random tokens behind a random cache of `past` tokens, as far as the decoder allows."""
    if not decoder.takes_batches:
        batch = 1
    if decoder.takes_one_token:
        new = 1
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, decoder.vocabulary or 2, (batch, past + new))
    context = decoder.random_context(tokens[:, :past], _ENCODED_TOKENS, rng)
    return decoder.feed(context, tokens[:, past:])


def _padded(feed: Feed) -> Feed:
    """Pad the first text on the left, and make any third one empty. The encoder's texts are padded on the right."""
    for name in feed.keys() & {"attention_mask", "decoder_attention_mask"}:
        feed[name][0, :-2] = 0
        feed[name][2:] = 0
    if "encoder_attention_mask" in feed:
        feed["encoder_attention_mask"][0, -2:] = 0
        feed["encoder_attention_mask"][2:] = 0
    return feed
