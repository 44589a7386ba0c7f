"""One step of a decoder: its tokens, and the mask, positions and cache that go with them."""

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


@dataclass
class Context:
    """What a batch of texts has been through so far."""

    tokens: Array
    cache: Feed = field(default_factory=dict)
    # The encoder's states and mask.
    encoded: Feed = field(default_factory=dict)

    def fork(self) -> "Context":
        return replace(self, cache=dict(self.cache))


class Decoder:
    def __init__(self, source: Source, config: Mapping[str, Any]) -> None:
        self._specs, self.label = input_specs(source.model), source.label
        self._cache = [spec for spec in self._specs if is_cache(spec.name)]
        heads = config.get("num_attention_heads") or config.get("n_head")
        width = self._width = config.get("hidden_size") or config.get("n_embd") or config.get("d_model")
        self._head_size: int | None = config.get("head_dim") or (width // heads if width and heads else None)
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
        self.has_branches = any(spec.name == "use_cache_branch" for spec in self._specs)
        # Whether it can go on from a cache with several tokens, once that has been tried.
        self.takes_pieces: bool | None = None
        declared = config.get("vocab_size")
        if declared and self.vocabulary and not declared <= self.vocabulary <= declared + 1024:
            raise QuantkitError(
                f"{self.label}: has {self.vocabulary:,} tokens, but config.json says {declared:,}. "
                f"Use the config that was exported with this model."
            )
        self.feed(
            Context(
                np.zeros((1, 0), np.int64),
                encoded=dict.fromkeys(("encoder_hidden_states", "encoder_attention_mask"), np.zeros(0)),
            ),
            np.zeros((1, 1), np.int64),
        )

    def feed(self, context: Context, new: Array) -> Feed:
        seen = context.tokens.shape[1] if context.cache else 0
        tokens = new if context.cache else np.hstack([context.tokens, new])
        positions = np.arange(seen, seen + tokens.shape[1])
        known = context.encoded | {
            "input_ids": tokens,
            "attention_mask": np.ones((len(new), seen + tokens.shape[1])),
            "position_ids": np.tile(positions, (len(new), 1)),
            "cache_position": positions,
            "token_type_ids": np.zeros_like(tokens),
            "use_cache_branch": np.array([bool(context.cache)]),
            "num_logits_to_keep": np.array(0),
        }
        known["decoder_attention_mask"] = known["attention_mask"]
        known |= {
            spec.name: context.cache[spec.name]
            if spec.name in context.cache
            else np.zeros(self._cache_shape(spec, len(new), 0), spec.dtype)
            for spec in self._cache
        }
        if unknown := next((spec.name for spec in self._specs if spec.name not in known), None):
            raise QuantkitError(
                f"{self.label}: quantkit does not know what the decoder's input {unknown!r} takes. "
                f"Pass a recording from `quantkit record` as --data, or --task none and a --reader."
            )
        return {spec.name: np.asarray(known[spec.name], spec.dtype) for spec in self._specs}

    @property
    def has_cache(self) -> bool:
        return bool(self._cache)

    def cache_bytes(self, length: int) -> int:
        """Of one text. A decoder with no cache holds its logits for the whole text instead."""
        sizes = (math.prod(self._cache_shape(spec, 1, length)) * spec.dtype.itemsize for spec in self._cache)
        return sum(sizes) or 4 * length * (self.vocabulary or 1)

    def invented(self, tokens: Array, encoded: int, rng: np.random.Generator) -> Context:
        """As if it had read these tokens, and an encoder that many: with random numbers for all that they leave."""
        batch, past = tokens.shape
        context = Context(tokens)
        for spec in self._specs:
            if spec.name == "encoder_hidden_states":
                shape = batch, (spec.shape or ())[1] or encoded, (spec.shape or ())[2] or self._width or 1
                context.encoded[spec.name] = rng.standard_normal(shape, np.float32)
                encoded = shape[1]
        context.encoded["encoder_attention_mask"] = np.ones((batch, encoded))
        for spec in self._cache if past else ():
            length = encoded if ".encoder." in spec.name else past
            context.cache[spec.name] = rng.standard_normal(self._cache_shape(spec, batch, length), np.float32)
        return context

    def _cache_shape(self, spec: InputSpec, batch: int, length: int) -> list[int]:
        """A hybrid decoder also has states of a fixed size, in which only the batch is free."""
        shape = list(spec.shape or ())
        free = [axis for axis, size in enumerate(shape) if size is None]
        named = [axis for axis in free if re.search("past|seq|length", spec.dimensions[axis] or "")]
        growing = max(named or [axis for axis in free if axis], default=None)
        batch_axis = next((axis for axis in free if axis != growing and axis < 2), None)
        unknown = set(free) - {growing, batch_axis}
        is_fixed_cache = growing is None and re.search(r"\.(key|value)$", spec.name)
        if not shape or is_fixed_cache or (unknown and not self._head_size):
            raise QuantkitError(
                f"{self.label}: the cache {spec.name!r} ({shape_text(spec.shape)}) must have one free length. "
                f"Export the model with dynamic axes."
            )
        sizes = {growing: length, batch_axis: batch}
        return [size or sizes.get(axis, self._head_size or 0) for axis, size in enumerate(shape)]

    def advance(self, context: Context, new: Array, outputs: Outputs, reader: "Decoder") -> None:
        """Keep the step's cache, under the names by which the next step's decoder reads it."""
        context.tokens, is_first = np.hstack([context.tokens, new]), not context.cache
        present = [name for name in outputs if name.startswith("present")]
        by_ending = {re.sub(r"^present(_key_values)?", "", name): name for name in present}
        for index, spec in enumerate(reader._cache):
            # What the encoder's states give is computed once, and later steps put out nothing for it.
            if is_first or ".encoder." not in spec.name:
                name = by_ending.get(re.sub(r"^past(_key_values)?", "", spec.name))
                if name is None and len(present) != len(reader._cache):
                    raise QuantkitError(
                        f"{self.label}: puts out nothing for the cache {spec.name!r}. "
                        f"Export the model again, with its past."
                    )
                context.cache[spec.name] = outputs[name or present[index]]
