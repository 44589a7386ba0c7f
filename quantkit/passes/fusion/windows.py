"""Reads a sliding window from the nodes that build a mask, for a kernel that takes a window in place of the mask.

Only those nodes are run, so the longest text costs little. They can behave in a new way only past a number that they
hold, so they are also run just past each such number.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.core.types import Array, Feed
from quantkit.graph.attention import MASKING
from quantkit.graph.nodes import array_of, attribute, dims, input_of, is_constant, is_float, name_of, op
from quantkit.graph.segments import reads, segment
from quantkit.graph.symbolic.facts import LARGEST_FOLLOWED, Facts
from quantkit.graph.symbolic.inference import key_of
from quantkit.graph.symbolic.sizes import Unknown, evaluate
from quantkit.passes.fusion.matching import NoMatch
from quantkit.passes.fusion.scores import MaskTerm
from quantkit.runtime.models import open_session
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import RuntimeFailure, Settings

_UNREADABLE = "quantkit cannot read from its mask which tokens each token sees"
# Some exports build a mask of every token against every other for each step. A larger one would take gigabytes.
_LARGEST_TENSOR = 1 << 27
# Enough for a prompt to show the causal triangle, and for a step to straddle a bound.
_FEW_TOKENS = 4


@dataclass(frozen=True)
class _Step:
    """A run of a decoder on one unpadded text."""

    new_tokens: int
    total_tokens: int


def read_window(model: ir.Model, facts: Facts, terms: Sequence[MaskTerm], longest_text: int) -> int | None:
    """Return how many tokens each token sees, or None if it sees all the earlier ones. Any other mask is no match."""
    if any(term.is_activation for term in terms):
        raise NoMatch("its scores get a term that is computed from the tokens")
    try:
        builder = _MaskBuilder(model, facts, terms)
        bounds = sorted(number for number in builder.numbers() if 1 < number < longest_text)
        lengths = [min(bound + _FEW_TOKENS - 1, longest_text) for bound in bounds]
        longest = longest_text
        while not builder.is_affordable(_Step(1, longest)) and longest // 2 > max(lengths, default=_FEW_TOKENS):
            longest //= 2
        visible_count = int(builder.visible(_Step(1, longest)).sum(-1).max())
        window = visible_count if visible_count < longest else None
        new_tokens = min(_FEW_TOKENS, builder.most_new_tokens)
        steps = [_Step(1, longest), _Step(new_tokens, new_tokens), *(_Step(new_tokens, each) for each in lengths)]
        if not all((builder.visible(step) == _causal(step, window)).all() for step in steps):
            raise NoMatch("its mask is neither causal nor a sliding window")
    except (Unknown, RuntimeFailure) as error:
        raise NoMatch(_UNREADABLE) from error
    return window


def _causal(step: _Step, window: int | None) -> Array:
    positions = np.arange(step.total_tokens)
    distances = positions[-step.new_tokens :, None] - positions
    return (distances >= 0) & (distances < (window or step.total_tokens))


class _MaskBuilder:
    """The nodes that build a layer's masks, cut off from the model where they ask for a tensor's shape."""

    def __init__(self, model: ir.Model, facts: Facts, terms: Sequence[MaskTerm]) -> None:
        self._model = model
        self._facts = facts
        self._terms = terms
        computed = list(dict.fromkeys(term.tensor for term in terms if not is_constant(term.tensor)))
        if not computed:
            raise NoMatch("its mask does not depend on the text")
        needed: set[ir.Node] = set()
        pending = list(computed)
        while pending:
            node = pending.pop().producer()
            if node is not None and node not in needed and op(node) != "Shape":
                needed.add(node)
                pending += reads(node)
        model.graph.sort()
        self._nodes = [node for node in model.graph if node in needed]
        self._outside = {value for node in self._nodes for value in reads(node) if value.producer() not in needed}
        sizes = {name_of(value): ir.TensorType(ir.DataType.INT64) for value in self._outside if value.producer()}
        piece = segment(model, self._nodes, computed, sizes)
        self._session = open_session(piece, Runtime(threads=1), "the mask", Settings("none", arena=False))
        token_count = next(facts.shape(value)[1] for value in model.graph.inputs if value.name == "input_ids")
        self.most_new_tokens = token_count if isinstance(token_count, int) else _FEW_TOKENS

    def numbers(self) -> set[int]:
        """Return every number that the nodes could compare a position with."""
        numbers: set[int] = set()
        for value in filter(is_constant, self._outside):
            numbers.update(dims(value))
            if math.prod(dims(value)) <= LARGEST_FOLLOWED:
                numbers.update(int(abs(each)) for each in array_of(value).ravel().tolist() if math.isfinite(each))
        return numbers

    def is_affordable(self, step: _Step) -> bool:
        known = self._input_sizes(step)
        for value in (value for node in self._nodes for value in node.outputs):
            try:
                if math.prod(evaluate(size, known) for size in self._facts.shape(value)) > _LARGEST_TENSOR:
                    return False
            except Unknown:
                continue
        return True

    def visible(self, step: _Step) -> Array:
        """Return for each new token which tokens it sees."""
        if not self.is_affordable(step):
            raise NoMatch(_UNREADABLE)
        feed: Feed = {name_of(value): self._value_of(value, step) for value in self._outside if not is_constant(value)}
        computed = self._session.run(feed)
        mask = np.zeros((step.new_tokens, step.total_tokens))
        for term in self._terms:
            array = array_of(term.tensor) if is_constant(term.tensor) else computed[name_of(term.tensor)]
            mask = mask + array if term.fill is None else np.where(array == term.fills_where_true, term.fill, mask)
            mask *= term.factor_after
        if mask[mask > MASKING].any():
            raise NoMatch("its attention adds a bias to the scores")
        return mask > MASKING

    def _input_sizes(self, step: _Step) -> dict[Hashable, int]:
        sizes: dict[Hashable, int] = {}
        for value in self._model.graph.inputs:
            rank = len(self._facts.shape(value))
            if is_float(value):
                sizes[key_of(value, 2)] = step.total_tokens - step.new_tokens
            else:
                length = step.total_tokens if value.name == "attention_mask" else step.new_tokens
                sizes[key_of(value, rank - 1)] = length
            if rank > 1:
                sizes[key_of(value, 0)] = 1
        return sizes

    def _value_of(self, value: ir.Value, step: _Step) -> Array:
        known = self._input_sizes(step)
        if (node := value.producer()) is not None:
            asked = self._facts.shape(input_of(node))[attribute(node, "start", 0) : attribute(node, "end")]
            return np.array([evaluate(size, known) for size in asked], np.int64)
        assert value.dtype is not None
        if value.name == "attention_mask":
            return np.ones((1, step.total_tokens), value.dtype.numpy())
        if value.name == "position_ids":
            return np.arange(step.total_tokens, dtype=value.dtype.numpy())[None, -step.new_tokens :]
        raise NoMatch(f"its mask depends on the contents of {value.name!r}")
