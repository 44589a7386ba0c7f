"""Build the inputs of one step of a decoder: its tokens, and the mask, positions and cache that go with them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from quantkit.core.errors import QuantkitError
from quantkit.core.types import Array, Feed, InputSpec, Outputs
from quantkit.data.generated import is_cache
from quantkit.graph.load import Source
from quantkit.graph.nodes import input_specs, size_along
from quantkit.report.figures import shape_text

# An export may pad its vocabulary to a round size, and so have up to this many more tokens than its config says.
_MOST_VOCABULARY_PADDING = 1024


@dataclass
class Context:
    """A context holds the tokens that a batch of texts has read so far, and the cache that they left."""

    tokens: Array
    cache: Feed = field(default_factory=dict)
    # This holds the encoder's states and mask, if there is an encoder.
    encoded: Feed = field(default_factory=dict)

    def fork(self) -> "Context":
        """Return a copy that can take further steps without changing this context."""
        return replace(self, cache=dict(self.cache))


def _noise(shape: list[int], rng: np.random.Generator) -> Array:
    """Return noise of mean 0 and variance 1. It is uniform, which is several times quicker to draw than normal."""
    values = rng.random(shape, np.float32)
    values -= 0.5
    values *= math.sqrt(12)
    return values


class Decoder:
    """A decoder knows the inputs and outputs of one exported part. It builds feeds, and runs nothing itself."""

    def __init__(self, source: Source, config: Mapping[str, Any]) -> None:
        self._specs = input_specs(source.model)
        self.label = source.label
        self._cache = [spec for spec in self._specs if is_cache(spec.name)]
        heads = config.get("num_attention_heads") or config.get("n_head")
        self._width = config.get("hidden_size") or config.get("n_embd") or config.get("d_model")
        self._head_size: int | None = config.get("head_dim") or None
        if self._head_size is None and self._width and heads:
            self._head_size = self._width // heads
        ids = next((spec for spec in self._specs if spec.name == "input_ids"), None)
        logits = next((value for value in source.model.graph.outputs if value.name == "logits"), None)
        if ids is None or logits is None or (ids.shape and ids.shape[-1] not in (None, 1)):
            raise QuantkitError(
                f"{self.label}: a decoder needs `input_ids` of any length, and an output `logits`. "
                f"Pass a recording from `quantkit record` as --data, or --task none and a --reader."
            )
        self.vocabulary: int | None = size_along(logits, -1)
        self.takes_batches = not (ids.shape and ids.shape[0])
        self.takes_one_token = bool(ids.shape and ids.shape[-1])
        # A merged decoder holds one subgraph for its first step and another for later steps.
        self.has_branches = any(spec.name == "use_cache_branch" for spec in self._specs)
        # This says whether it can go on from a cache with several tokens at once. It is None until that is tried.
        self.takes_pieces: bool | None = None
        declared = config.get("vocab_size")
        if declared and self.vocabulary and not declared <= self.vocabulary <= declared + _MOST_VOCABULARY_PADDING:
            raise QuantkitError(
                f"{self.label}: has {self.vocabulary:,} tokens, but config.json says {declared:,}. "
                f"Use the config that was exported with this model."
            )
        self._require_known_inputs()

    def _require_known_inputs(self) -> None:
        """Build one feed, so that an input or a cache that cannot be filled is refused before any work."""
        encoded = dict.fromkeys(("encoder_hidden_states", "encoder_attention_mask"), np.zeros(0))
        context = Context(np.zeros((1, 0), np.int64), encoded=encoded)
        self.feed(context, np.zeros((1, 1), np.int64))

    def feed(self, context: Context, new: Array) -> Feed:
        """Return the inputs of the step that reads the `new` tokens after those of the context."""
        if context.cache:
            cached_length = context.tokens.shape[1]
            tokens = new
        else:
            # Without a cache, the whole text has to be read again.
            cached_length = 0
            tokens = np.hstack([context.tokens, new])
        positions = np.arange(cached_length, cached_length + tokens.shape[1])
        known = context.encoded | {
            "input_ids": tokens,
            "attention_mask": np.ones((len(new), cached_length + tokens.shape[1])),
            "position_ids": np.tile(positions, (len(new), 1)),
            "cache_position": positions,
            "token_type_ids": np.zeros_like(tokens),
            "use_cache_branch": np.array([bool(context.cache)]),
            "num_logits_to_keep": np.array(0),
        }
        known["decoder_attention_mask"] = known["attention_mask"]
        for spec in self._cache:
            if spec.name in context.cache:
                known[spec.name] = context.cache[spec.name]
            else:
                known[spec.name] = np.zeros(self._cache_shape(spec, len(new), 0), spec.dtype)
        unknown = next((spec.name for spec in self._specs if spec.name not in known), None)
        if unknown:
            raise QuantkitError(
                f"{self.label}: quantkit does not know what the decoder's input {unknown!r} takes. "
                f"Pass a recording from `quantkit record` as --data, or --task none and a --reader."
            )
        return {spec.name: np.asarray(known[spec.name], spec.dtype) for spec in self._specs}

    @property
    def has_cache(self) -> bool:
        return bool(self._cache)

    def can_go_on_from(self, context: Context) -> bool:
        """Return whether a context, which another export of this model may have left, holds just this one's cache."""
        return context.cache.keys() == {spec.name for spec in self._cache}

    def cache_bytes(self, length: int) -> int:
        """Return the size of the cache of one text. For a decoder with no cache, return that of its float32 logits."""
        sizes = (math.prod(self._cache_shape(spec, 1, length)) * spec.dtype.itemsize for spec in self._cache)
        return sum(sizes) or 4 * length * (self.vocabulary or 1)

    def random_context(self, tokens: Array, encoder_length: int, rng: np.random.Generator) -> Context:
        """Build a context for these tokens with random caches, and random encoder states of the given length."""
        batch, past_length = tokens.shape
        context = Context(tokens)
        for spec in self._specs:
            if spec.name == "encoder_hidden_states":
                declared = spec.shape or ()
                encoder_length = declared[1] or encoder_length
                width = declared[2] or self._width or 1
                context.encoded[spec.name] = rng.standard_normal((batch, encoder_length, width), np.float32)
        context.encoded["encoder_attention_mask"] = np.ones((batch, encoder_length))
        if past_length:
            for spec in self._cache:
                length = encoder_length if ".encoder." in spec.name else past_length
                context.cache[spec.name] = _noise(self._cache_shape(spec, batch, length), rng)
        return context

    def _cache_shape(self, spec: InputSpec, batch: int, length: int) -> list[int]:
        """Return the shape of one cache input for `batch` texts of `length` tokens.

        One free axis is the length, one is the batch, and any other is taken for the head size. A hybrid decoder also
        has states of a fixed size, in which only the batch is free.
        """
        shape = list(spec.shape or ())
        free_axes = [axis for axis, size in enumerate(shape) if size is None]
        candidates = [axis for axis in free_axes if re.search("past|seq|length", spec.dimensions[axis] or "")]
        if not candidates:
            candidates = [axis for axis in free_axes if axis > 0]
        length_axis = max(candidates, default=None)
        batch_axis = next((axis for axis in free_axes if axis != length_axis and axis < 2), None)
        other_axes = set(free_axes) - {length_axis, batch_axis}
        is_fixed_cache = length_axis is None and re.search(r"\.(key|value)$", spec.name)
        if not shape or is_fixed_cache or (other_axes and not self._head_size):
            raise QuantkitError(
                f"{self.label}: the cache {spec.name!r} ({shape_text(spec.shape)}) must have one free length. "
                f"Export the model with dynamic axes."
            )
        sizes = {length_axis: length, batch_axis: batch}
        return [size or sizes.get(axis, self._head_size or 0) for axis, size in enumerate(shape)]

    def advance(self, context: Context, new: Array, outputs: Outputs, next_decoder: "Decoder") -> None:
        """Add a step's tokens and cache to the context, under the names by which `next_decoder` reads the cache."""
        is_first_step = not context.cache
        context.tokens = np.hstack([context.tokens, new])
        present = [name for name in outputs if name.startswith("present")]
        by_ending = {re.sub(r"^present(_key_values)?", "", name): name for name in present}
        for index, spec in enumerate(next_decoder._cache):
            # The keys and values of cross-attention are computed once, and later steps put out nothing for them.
            if not is_first_step and ".encoder." in spec.name:
                continue
            name = by_ending.get(re.sub(r"^past(_key_values)?", "", spec.name))
            if name is None:
                # Outputs whose names do not match the inputs' are paired with them by their order.
                if len(present) != len(next_decoder._cache):
                    raise QuantkitError(
                        f"{self.label}: puts out nothing for the cache {spec.name!r}. "
                        f"Export the model again, with its past."
                    )
                name = present[index]
            context.cache[spec.name] = outputs[name]
