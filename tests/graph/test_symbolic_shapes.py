"""What symbolic inference says of a tensor is what the runtime computes, at any sizes."""

import numpy as np
import pytest
from attention_blocks import AttentionBlock
from hypothesis import given
from hypothesis import strategies as st
from llama import Llama
from nets import Net

from quantkit.graph.nodes import name_of
from quantkit.graph.opset import raise_opset
from quantkit.graph.symbolic.inference import infer_facts, key_of
from quantkit.graph.symbolic.repeats import slice_labels
from quantkit.graph.symbolic.sizes import Symbols, evaluate, exact_quotient
from quantkit.graph.taps import Taps
from quantkit.passes.prepare.prepare import prepared
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Settings
from quantkit.workloads.bundle import open_bundle


def analysed(proto):
    model = prepared(open_bundle(proto).parts["model.onnx"].model)
    raise_opset(model, 23)
    return model, infer_facts(model)


def decoder_feed(spelling, batch, past, new):
    feed = {name: np.zeros((batch, new), np.int64) for name in ("input_ids", "position_ids")}
    feed["attention_mask"] = np.ones((batch, past + new), np.int64)
    cache = np.zeros((batch, spelling.kv_heads, past, spelling.size), "f")
    return feed | {f"past_key_values.0.{part}": cache for part in ("key", "value")}


def assert_shapes_hold(proto, feeds):
    model, facts = analysed(proto)
    values = [value for node in model.graph for value in node.outputs]
    taps = Taps(model, map(name_of, values), Runtime(), "the model", Settings("none"))
    for feed in feeds:
        seen = taps.run(feed)
        known = {
            key_of(each, axis): size for each in model.graph.inputs for axis, size in enumerate(feed[each.name].shape)
        }
        # A size that no rule explains has a symbol of its own, which later shapes may hold.
        known |= {(name, axis): size for name, [array] in seen.items() for axis, size in enumerate(array.shape)}
        for value in values:
            assert tuple(evaluate(size, known) for size in facts.shape(value)) == seen[value.name][0].shape, value.name


@pytest.mark.parametrize(
    "spelling", [Llama(blocks=1), Llama(blocks=1, packed="stacked", rope="interleaved", turned=0.5)]
)
def test_every_shape_in_a_decoder_holds(spelling):
    assert_shapes_hold(spelling.model(), [decoder_feed(spelling, *sizes) for sizes in ((1, 0, 1), (3, 5, 7))])


def test_a_padded_length_is_a_formula_that_holds():
    block = AttentionBlock(crosses=True, chunk=16, merges_heads=True, causal="added")
    assert_shapes_hold(block.model(), [block.feed(2, length, 3) for length in (5, 16, 40)])


@pytest.mark.parametrize(
    ("settings", "keeps_length"),
    [({"pads": [4, 0], "dilations": [2]}, True), ({"pads": [0, 1]}, False), ({"strides": [2]}, False)],
)
def test_the_length_behind_a_convolution_holds(settings, keeps_length):
    net = Net()
    proto = net.model(net.conv(net.input("x", ["batch", 2, "length"]), 2, 4, rank=1, **settings))
    assert_shapes_hold(proto, [{"x": np.ones((2, 2, length), "f")} for length in (5, 8)])
    model, facts = analysed(proto)
    assert (facts.shape(model.graph.outputs[0])[2] == facts.shape(model.graph.inputs[0])[2]) == keeps_length


def test_two_lengths_are_one_only_if_the_graph_says_so():
    model, facts = analysed(AttentionBlock(crosses=True).model())
    queries, memory, _ = map(facts.shape, model.graph.inputs)
    assert queries[0] == memory[0] and queries[1] != memory[1]


@given(*[st.lists(st.integers(-4, 4), min_size=3, max_size=3)] * 2, st.integers(0, 9), st.integers(0, 9))
def test_sizes_multiply_and_divide_as_numbers_do(first, second, batch, tokens):
    symbols = Symbols()
    left, right = (a * symbols.free("batch") + b * symbols.free("tokens") + c for a, b, c in (first, second))
    known = {"batch": batch, "tokens": tokens}
    assert evaluate(left * right - left, known) == evaluate(left, known) * (evaluate(right, known) - 1)
    assert exact_quotient(left * right, right) == (None if right == 0 else left)
    assert isinstance(right, int) or exact_quotient(left * right + 1, right) is None


@pytest.mark.parametrize(
    ("build", "columns"),
    [
        (lambda net, x: net.Concat(x, x, axis=-1), [0, 1, 2, 0, 1, 2]),
        (lambda net, x: net.Concat(x, net.Relu(x), axis=-1), [0, 1, 2, 3, 4, 5]),
        (lambda net, x: net.Reshape(net.Tile(net.Unsqueeze(x, [2]), [1, 1, 2]), [0, -1]), [0, 0, 2, 2, 4, 4]),
        (lambda net, x: net.Mul(net.Gather(x, [0, 0, 1, 1], axis=1), [1.0, 1.0, 2.0, 3.0]), [0, 0, 2, 3]),
        (lambda net, x: net.Slice(net.Concat(x, x, axis=-1), [0], [4], [1]), [0, 1, 2, 0]),
        (lambda net, x: net.Transpose(net.GatherND(net.Transpose(x), [[2], [2], [0]])), [0, 0, 2]),
    ],
)
def test_columns_are_called_equal_only_where_they_are_copies(build, columns):
    net = Net()
    model, facts = analysed(net.model(net.Cos(build(net, net.input("x", ["tokens", 3])))))
    labels = list(slice_labels(facts, model.graph.outputs[0], -1))
    assert [labels.index(label) for label in labels] == columns
