"""The one description of an attention layer, which each target's lowering writes in its own form."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

from quantkit.graph.editor import Editor
from quantkit.graph.nodes import attribute, input_of, name_of, op
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.sizes import Dim, Unknown, exact_quotient
from quantkit.passes.fusion.endings import find_ending, joined_result
from quantkit.passes.fusion.heads import Heads, Operand, factor_slots, find_heads, is_model_output, model_input_behind
from quantkit.passes.fusion.matching import Analysis, NoMatch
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


def describe_layer(editor: Editor, analysis: Analysis, path: ScorePath) -> AttentionLayer:
    """Match a layer. Once it has matched, the graph gets a tensor for its joined heads if it has none."""
    facts = analysis.facts
    ending = find_ending(facts, path.second_product.outputs[0])
    head_count = ending.head_count
    query_count, key_count = facts.shape(path.first_product.outputs[0])[-2:]
    scoring = read_scoring(analysis, path, (ending.batch, head_count, query_count, key_count))
    queries = find_heads(analysis, _operand(facts, input_of(path.first_product), head_count))
    keys = _find_keys_or_values(analysis, _operand(facts, input_of(path.first_product, 1), head_count, True))
    values = _find_keys_or_values(analysis, _operand(facts, input_of(path.second_product, 1), head_count))
    if queries.count != head_count or keys.read.count != values.read.count or head_count % keys.read.count:
        raise NoMatch("its heads of keys and values do not each serve a group of query heads")
    if values.read.scale != 1:
        raise NoMatch("its values are scaled")
    if (keys.past is None) != (values.past is None):
        raise NoMatch("only one of its keys and values has a cache")
    new_batches = {_batch_of(facts, side.new) for side in (keys, values) if side.past and side.new}
    if new_batches - {_batch_of(facts, queries)}:
        raise NoMatch("the graph does not show that its queries and its cached keys have one batch")
    operands = [queries, keys.read, keys.new, values.read, values.new]
    replaced = [*path.nodes, *ending.nodes[:-1], *(node for heads in operands if heads for node in heads.nodes)]
    inner_tensors = [value for node in replaced for value in node.outputs]
    inner_tensors += [side.read.source for side in (keys, values) if side.past is not None]
    result = joined_result(editor, facts, ending)
    return AttentionLayer(name_of(path.second_product), queries, keys, values, scoring, result, inner_tensors)


def _batch_of(facts: Facts, heads: Heads) -> Dim:
    return facts.shape(heads.source)[heads.batch_axis]


def _operand(facts: Facts, value: ir.Value, head_count: int, is_transposed: bool = False) -> Operand:
    shape = facts.shape(value)
    batch = shape[0] if len(shape) == 4 else exact_quotient(shape[0], head_count)
    if len(shape) not in (3, 4) or batch is None:
        raise NoMatch("its operands are not laid out as [batch, heads, tokens, channels]")
    return Operand(value, batch, shape[-1 if is_transposed else -2], is_transposed)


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
