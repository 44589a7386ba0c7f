"""Steps of a decoder with which it is looked at and checked when it is fused. Their caches are random."""

from collections.abc import Iterator

import numpy as np

from quantkit.core.types import Feed
from quantkit.graph.fusion.fuse import FusionTrial, Probes
from quantkit.workloads.generation.generator import Generator

# The batch, the tokens so far, the new tokens and the encoder's. All differ, so that none is taken for another.
_SIZES = ((2, 3, 5, 9), (3, 4, 7, 10))
# Past any window that a config names, as far as a cache of this length stays small.
_LONGEST_PAST = 8200
_USUAL_PAST = 67


def decoder_probes(generator: Generator, part: str) -> Iterator[Probes]:
    decoder, chain = generator.decoders[part], generator.chain
    rng = np.random.default_rng(0)

    def step(batch: int, past: int, new: int, encoded: int, is_padded: bool = False) -> Feed:
        batch = batch if decoder.takes_batches else 1
        tokens = rng.integers(0, decoder.vocabulary or 2, (batch, past + (1 if decoder.takes_one_token else new)))
        feed = decoder.feed(decoder.invented(tokens[:, :past], encoded, rng), tokens[:, past:])
        if is_padded:
            for name in feed.keys() & {"attention_mask", "decoder_attention_mask"}:
                feed[name][-1, : max(past, min(new, tokens.shape[1])) - 1] = 0
            if "encoder_attention_mask" in feed:
                feed["encoder_attention_mask"][-1, -2:] = 0
        return feed

    window = generator.settings.get("sliding_window")
    far = min(max(window if isinstance(window, int) else 0, _USUAL_PAST) + 3, _LONGEST_PAST, generator.longest - 4)
    # Some exports take several tokens only in their first step.
    for several in (True, False):
        feeds, trials = [], []
        if part == chain.first_step:
            feeds += [step(batch, 0, new, encoded) for batch, _, new, encoded in _SIZES]
            trials += [FusionTrial(step(1, 0, min(far, 12), 6)), FusionTrial(step(2, 0, 6, 6, True), is_padded=True)]
        if part == chain.later_steps and decoder.has_cache:
            feeds += [step(batch, past, new if several else 1, encoded) for batch, past, new, encoded in _SIZES]
            trials += [FusionTrial(step(2, 6, 1, 6, True)), FusionTrial(step(1, far, 3 if several else 1, 6))]
        yield Probes(feeds, trials)
