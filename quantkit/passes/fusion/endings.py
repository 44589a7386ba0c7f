"""Finds where an attention layer ends. A fused kernel gives its heads joined, as [batch, tokens, heads x channels]."""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantkit.graph.editor import Editor
from quantkit.graph.nodes import name_of, op, sole_reader
from quantkit.graph.symbolic.facts import Facts
from quantkit.graph.symbolic.sizes import Dim, fixed_ratio
from quantkit.passes.fusion.matching import NoMatch
from quantkit.passes.fusion.replay import Replay


@dataclass(frozen=True)
class Ending:
    """An ending holds what follows a layer's second product, and the sizes that it shows."""

    # This is the product of the attention weights and the values.
    context: ir.Value
    # These nodes join the heads. There are none if the model goes on in some other layout.
    nodes: list[ir.Node]
    batch: Dim
    head_count: int


def find_ending(facts: Facts, context: ir.Value) -> Ending:
    """Follow a layer's context to where its heads are joined, or else take it as [batch, heads, tokens, channels]."""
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
            return Ending(context, nodes, batch, head_count)
    if len(shape) == 4 and isinstance(shape[1], int) and isinstance(shape[3], int):
        return Ending(context, [], shape[0], shape[1])
    raise NoMatch("the graph does not show which part of its result is the batch and which the heads")


def _joins_heads(replay: Replay, context: ir.Value, joined: ir.Value) -> bool:
    """Return whether the replayed nodes put each token's heads side by side, in order."""
    shape = replay.shape_of(context)
    numbers = np.arange(math.prod(shape)).reshape(shape)
    by_token = numbers.reshape(replay.batch, -1, *shape[-2:]).swapaxes(1, 2)
    return np.array_equal(replay.run({context: numbers}, joined), by_token.reshape(replay.batch, replay.tokens, -1))


def joined_result(editor: Editor, facts: Facts, ending: Ending) -> ir.Value:
    """Return the layer's result with its heads joined. If the model has none, add nodes that join and part them again.

    The runtime merges the last of those with any Transpose of the model's own that follows.
    """
    if ending.nodes:
        return ending.nodes[-1].outputs[0]
    context = ending.context
    name = name_of(context)
    batch, head_count, tokens, width = facts.shape(context)
    swap_heads_and_tokens = [0, 2, 1, 3]
    by_head = editor.after(context, "Transpose", [], "by_head", perm=swap_heads_and_tokens)
    by_token = editor.before(by_head, "Transpose", [context], f"{name}_by_token", perm=swap_heads_and_tokens)
    joined_shape = editor.constant(np.array([0, 0, head_count * width]), f"{name}_joined_shape")
    joined = editor.before(by_head, "Reshape", [by_token, joined_shape], f"{name}_joined")
    facts.set_shape(joined, (batch, tokens, head_count * width))
    parted_shape = editor.constant(np.array([0, 0, head_count, width]), f"{name}_parted_shape")
    by_head.replace_input_with(0, editor.before(by_head, "Reshape", [joined, parted_shape], f"{name}_parted"))
    return joined
