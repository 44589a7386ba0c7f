"""The one description of an attention layer, which each target's lowering writes in its own form."""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.nodes import attribute, input_of, name_of, op, sole_reader
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.sizes import Dim, Unknown, exact_quotient, fixed_ratio
from quantkit.passes.fusion.heads import Heads, Operand, factor_slots, find_heads, is_model_output, model_input_behind
from quantkit.passes.fusion.matching import Analysis, NoMatch
from quantkit.passes.fusion.replay import Replay
from quantkit.passes.fusion.scores import ScorePath, Scoring, read_scoring


@dataclass(frozen=True)
class KeysOrValues:
    # All of them, as their product reads them.
    read: Heads
    # The cache, where they are a cache with new tokens appended.
    past: ir.Value | None = None
    # How the tokens of this run are made, where the model puts them out for a later run.
    new: Heads | None = None

    @property
    def is_given(self) -> bool:
        """Whether they exist as [batch, heads, tokens, channels] in any case, as an input or an output."""
        source = self.read.source
        is_at_an_end = model_input_behind(source) is not None or is_model_output(source)
        return self.past is None and self.read.is_laid_out and is_at_an_end


@dataclass(frozen=True)
class AttentionLayer:
    name: str
    queries: Heads
    keys: KeysOrValues
    values: KeysOrValues
    scoring: Scoring
    # [batch, tokens, heads x channels].
    result: ir.Value
    # The tensors that the fused node makes needless.
    inner_tensors: list[ir.Value]

    @property
    def scale(self) -> float:
        return self.scoring.scale * self.queries.scale * self.keys.read.scale


def leading_operands(paths: Iterable[ScorePath], activations: Collection[str]) -> dict[ir.Node, int]:
    """Say which operand keeps its sizes in each broadcast of these layers.

    The graph allows a mask or a table of angles to be longer than the one token that it is applied to. No caller
    means that, and the fused kernels refuse it.
    """
    leading: dict[ir.Node, int] = {}
    operands = []
    for path in paths:
        leading |= {path.first_product: 0, path.second_product: 0}
        leading |= {step.node: step.slot for step in path.before_softmax if op(step.node) in ("Add", "Where")}
        operands += [input_of(path.first_product), input_of(path.first_product, 1), input_of(path.second_product, 1)]
    return leading | factor_slots(operands, activations)


def describe_layer(analysis: Analysis, path: ScorePath) -> AttentionLayer:
    facts = analysis.facts
    ending, batch, head_count = _find_ending(facts, path.second_product.outputs[0])
    query_count, key_count = facts.shape(path.first_product.outputs[0])[-2:]
    scoring = read_scoring(analysis, path, (batch, head_count, query_count, key_count))
    queries = find_heads(analysis, _operand(facts, input_of(path.first_product), head_count))
    keys = _find_keys_or_values(analysis, _operand(facts, input_of(path.first_product, 1), head_count, True))
    values = _find_keys_or_values(analysis, _operand(facts, input_of(path.second_product, 1), head_count))
    if queries.count != head_count or keys.read.count != values.read.count or head_count % keys.read.count:
        raise NoMatch("its heads of keys and values do not each serve a group of query heads")
    if values.read.scale != 1:
        raise NoMatch("its values are scaled")
    if (keys.past is None) != (values.past is None):
        raise NoMatch("only one of its keys and values has a cache")
    new_batches = {facts.shape(side.new.source)[0] for side in (keys, values) if side.past and side.new}
    if new_batches - {facts.shape(queries.source)[0]}:
        raise NoMatch("the graph does not show that its queries and its cached keys have one batch")
    operands = [queries, keys.read, keys.new, values.read, values.new]
    replaced = [*path.nodes, *ending[:-1], *(node for heads in operands if heads for node in heads.nodes)]
    inner_tensors = [value for node in replaced for value in node.outputs]
    inner_tensors += [side.read.source for side in (keys, values) if side.past is not None]
    result = ending[-1].outputs[0]
    return AttentionLayer(name_of(path.second_product), queries, keys, values, scoring, result, inner_tensors)


def _operand(facts: Facts, value: ir.Value, head_count: int, is_transposed: bool = False) -> Operand:
    shape = facts.shape(value)
    batch = shape[0] if len(shape) == 4 else exact_quotient(shape[0], head_count)
    if len(shape) not in (3, 4) or batch is None:
        raise NoMatch("its operands are not laid out as [batch, heads, tokens, channels]")
    return Operand(value, batch, shape[-1 if is_transposed else -2], is_transposed)


def _find_ending(facts: Facts, context: ir.Value) -> tuple[list[ir.Node], Dim, int]:
    """Return the nodes that join the heads again, the size of the batch and the number of heads."""
    shape = facts.shape(context)
    tokens = shape[-2]
    nodes: list[ir.Node] = []
    value = context
    while (node := sole_reader(value)) and op(node) in ("Reshape", "Transpose"):
        nodes.append(node)
        value = node.outputs[0]
        joined = facts.shape(value)
        if len(joined) != 3 or joined[1] != tokens:
            continue
        batch = joined[0]
        head_count = fixed_ratio(joined[2], shape[-1])
        if head_count and _joins_heads(Replay(facts, nodes, context, batch, tokens), context, value):
            return nodes, batch, head_count
    raise NoMatch("its heads are not joined again as [batch, tokens, channels]")


def _joins_heads(replay: Replay, context: ir.Value, joined: ir.Value) -> bool:
    shape = replay.shape_of(context)
    numbers = np.arange(math.prod(shape)).reshape(shape)
    by_token = numbers.reshape(replay.batch, -1, *shape[-2:]).swapaxes(1, 2)
    return np.array_equal(replay.run({context: numbers}, joined), by_token.reshape(replay.batch, replay.tokens, -1))


def _find_keys_or_values(analysis: Analysis, operand: Operand) -> KeysOrValues:
    facts = analysis.facts
    read = find_heads(analysis, operand)
    producer = read.source.producer()
    if producer is not None and op(producer) == "Concat" and model_input_behind(input_of(producer)):
        if not read.is_laid_out or len(producer.inputs) != 2 or attribute(producer, "axis") not in (2, -2):
            raise NoMatch("its cache is not laid out as [batch, heads, tokens, channels]")
        new = find_heads(analysis, _operand(facts, input_of(producer, 1), read.count))
        if new.count != read.count or new.scale != 1:
            raise NoMatch("its new tokens are scaled or repeated before they are cached")
        return KeysOrValues(read, input_of(producer), new)
    if read.is_laid_out and is_model_output(read.source):
        with suppress(NoMatch, Unknown):
            new = find_heads(analysis, _operand(facts, read.source, read.count), looks_past_output=True)
            if new.scale == 1 and new.count == read.count and new.nodes:
                return KeysOrValues(read, new=new)
    return KeysOrValues(read)
