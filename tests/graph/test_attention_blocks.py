"""Fusion is right by what the graph says. These tests leave out the trials, which would hide a wrong match."""

from dataclasses import replace

import nets
import numpy as np
import oracles
import pytest
from attention_blocks import LOWEST, AttentionBlock
from conftest import needs_soft_cap
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import quantkit
from quantkit.graph.oldest_runtime import MASKS_EACH_GROUPED_HEAD
from quantkit.graph.opset import raise_opset
from quantkit.graph.save import to_proto
from quantkit.passes.fusion.fuse import FUSED_OPSET, fuse_in_place
from quantkit.passes.fusion.multi_head_attention import FastestOnCpu, MultiHeadAttention
from quantkit.passes.fusion.standard_attention import StandardAttention
from quantkit.passes.prepare.prepare import prepared, simplify
from quantkit.workloads.bundle import open_bundle

WAYS = st.sampled_from([None, "added", "filled"])
BLOCKS = st.builds(
    AttentionBlock,
    heads=st.integers(1, 3),
    group=st.integers(1, 2),
    head_size=st.sampled_from([3, 5, 8]),
    crosses=st.booleans(),
    shares_batch_name=st.booleans(),
    merges_heads=st.booleans(),
    padding=WAYS,
    causal=WAYS,
    hidden_value=st.sampled_from([LOWEST, -np.inf, -1e9, -1e4]),
    guarded=st.booleans(),
    biases_each_head=st.booleans(),
    cap=st.sampled_from([0.0, 2.0] if oracles.CAPS_RIGHTLY else [0.0]),
    scaled=st.sampled_from(["scores", "queries", "after the masks"]),
    gates_a_bias=st.booleans(),
    normalises_heads=st.booleans(),
)


def fuse(model, lowering=StandardAttention):
    base = prepared(open_bundle(model).parts["model.onnx"].model)
    simplify(base)
    raise_opset(base, FUSED_OPSET)
    return fuse_in_place(base, lowering())


def assert_same(model, fused, feeds):
    expected, actual = (oracles.run(each, feeds) for each in (model, to_proto(fused.model)))
    is_defined = np.isfinite(expected)
    # A mask of -1e4 rounds the scores of a row that is all padding to a thousandth.
    np.testing.assert_allclose(actual[is_defined], expected[is_defined], atol=3e-3)


@settings(max_examples=120)
@given(BLOCKS, st.integers(1, 40), st.integers(1, 40))
def test_a_fused_block_computes_what_it_did_on_any_lengths_and_padding(block, queries, keys):
    model = block.model()
    fused = fuse(model)
    masks_compete = block.hidden_value == -1e4 and {block.causal, block.padding} == {"filled", "added"}
    assert fused.counts["attention"] == (0 if masks_compete else 1), fused.unfused_attention
    # Older releases refuse such a mask, and there quantkit leaves the layer unfused.
    assume(oracles.RELEASE >= (1, 25) or MASKS_EACH_GROUPED_HEAD not in fused.model.graph.meta)
    assert_same(model, fused, [block.feed(3, queries, keys), block.feed(1, 1, keys), block.feed(2, queries, 1)])


@pytest.mark.parametrize(
    "form",
    [
        {"scaled": "after the masks"},
        pytest.param({"scaled": "after the masks", "cap": 2.0, "causal": "filled"}, marks=needs_soft_cap),
        {"gates_a_bias": True},
        {"gates_a_bias": True, "merges_heads": True},
        {"layout": "tokens first", "gates_a_bias": True},
        {"layout": "tokens first", "crosses": True, "group": 2},
        {"layout": "channels first"},
        {"joins_other_heads": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("padding", ["added", "filled"])
def test_other_forms_of_attention_fuse_with_left_padding_and_an_empty_text(form, padding):
    block = AttentionBlock(padding=padding, **form)
    model = block.model()
    fused = fuse(model)
    assert fused.counts["attention"] == 1, fused.unfused_attention
    assert not oracles.operators(to_proto(fused.model))["Softmax"]
    # With as many texts as tokens, swapping the two would not show in any shape.
    for sizes in [(3, 7, 5), (4, 4, 4), (1, 1, 6)]:
        assert_same(model, fused, [block.feed(*sizes)])


def test_a_norm_of_each_head_leaves_no_transposes():
    block = AttentionBlock(normalises_heads=True)
    fused = fuse(block.model())
    assert not oracles.operators(to_proto(fused.model))["Transpose"]
    assert_same(block.model(), fused, [block.feed(3, 7, 7)])


def test_a_bias_for_each_head_is_not_copied_on_its_way_to_the_kernel():
    block = AttentionBlock(gates_a_bias=True, merges_heads=True, padding=None)
    kinds = oracles.operators(to_proto(fuse(block.model()).model))
    # The one Mul is the model's own gate.
    assert (kinds["Attention"], kinds["Expand"], kinds["Mul"]) == (1, 0, 1)


@settings(max_examples=40)
@given(BLOCKS, st.integers(1, 40), st.integers(1, 40))
def test_multi_head_attention_computes_the_same_and_leaves_a_capped_layer_alone(block, queries, keys):
    model = block.model()
    fused = fuse(model, MultiHeadAttention)
    masks_compete = block.hidden_value == -1e4 and {block.causal, block.padding} == {"filled", "added"}
    written = oracles.operators(to_proto(fused.model))["MultiHeadAttention"]
    assert written == (0 if masks_compete or block.cap else 1), fused.unfused_attention
    assert_same(model, fused, [block.feed(3, queries, keys), block.feed(1, 1, keys), block.feed(2, queries, 1)])


@pytest.mark.parametrize(
    ("block", "operator"),
    [
        (AttentionBlock(padding=None), "MultiHeadAttention"),
        (AttentionBlock(), "Attention"),
        (AttentionBlock(padding=None, group=2), "Attention"),
        (AttentionBlock(padding=None, cap=2.0), "Attention"),
    ],
)
def test_a_cpu_gets_multi_head_attention_only_where_that_runs_in_blocks(block, operator):
    model = block.model()
    result = quantkit.quantize_dynamic(model).model
    assert oracles.operators(result)[operator] == 1
    assert oracles.sqnr(model, result, [block.feed(2, 300, 300)]) > 25


def test_ranks_are_still_known_behind_multi_head_attention():
    fused = fuse(AttentionBlock(padding=None).model(), MultiHeadAttention)
    [attention] = [node for node in fused.model.graph if node.op_type == "MultiHeadAttention"]
    [reader] = attention.outputs[0].consumers()
    assert reader.op_type == "Reshape" and len(reader.outputs[0].shape) == 3


@pytest.mark.parametrize("lowering", [StandardAttention, MultiHeadAttention])
@pytest.mark.parametrize("group", [1, 2])
def test_keys_of_one_text_serve_a_batch_of_queries(lowering, group):
    block = AttentionBlock(crosses=True, shares_batch_name=False, group=group)
    feed = block.feed(3, 4, 6)
    feed["memory"] = feed["memory"][:1]
    fused = fuse(block.model(), lowering)
    assert fused.counts["attention"] == 1
    assert_same(block.model(), fused, [feed])


def test_a_length_that_is_padded_to_whole_chunks_is_not_taken_as_fixed():
    block = AttentionBlock(crosses=True, chunk=64)
    fused = fuse(block.model())
    assert fused.counts["attention"] == 1
    assert_same(block.model(), fused, [block.feed(2, length, 9) for length in (5, 64, 65, 200)])


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        # The scale is 1 on every input of up to 5,000 tokens, so no trial could tell.
        (AttentionBlock(scaled="by length"), "the scale of the scores is not a constant"),
        (AttentionBlock(causal="filled", hidden_value=-1e4), "compete with those that another mask lowers"),
        (AttentionBlock(padding="filled", hidden_value=-1e3, scaled="after the masks"), "does not hide them"),
        (AttentionBlock(padding="filled", hidden_value=-5.0), "a value that does not hide them"),
    ],
)
def test_a_layer_that_does_not_match_is_kept_and_the_summary_says_why(block, reason):
    report = quantkit.quantize_dynamic(block.model()).report
    assert "attention" not in report["fused"]
    assert any("keeps 1 attention layer unfused" in note and reason in note for note in report["notes"])


def test_the_users_own_samples_can_refute_a_fusion(monkeypatch):
    block = AttentionBlock(padding=None)
    real = FastestOnCpu.write_layer

    def with_a_cap_that_only_loud_samples_reach(self, writer):
        writer.layer = replace(writer.layer, scoring=replace(writer.layer.scoring, cap=300.0))
        real(self, writer)

    monkeypatch.setattr(FastestOnCpu, "write_layer", with_a_cap_that_only_loud_samples_reach)
    assert quantkit.quantize_dynamic(block.model()).report["fused"] == {"attention": 1}
    loud = [{"x": 30 * block.feed(1, 9, 9, seed)["x"]} for seed in range(4)]
    report = quantkit.quantize_dynamic(block.model(), data=loud, force=True).report
    assert report["fused"] == {} and any("differs on one of the samples" in note for note in report["notes"])


def test_heads_that_are_packed_behind_an_activation_are_picked_in_whole_runs():
    """Each head holds its query, key and value side by side, and no product's columns can be reordered for them."""
    net = nets.Net()
    packed = net.Reshape(net.Tanh(net.linear(net.input("x", ["batch", "tokens", 16]), 16, 64)), [0, 0, 2, 32])
    queries, keys, values = (
        net.Transpose(net.Slice(packed, [start], [stop], [3]), perm=[0, 2, 1, 3])
        for start, stop in ((0, 8), (8, 16), (16, 32))
    )
    weights = net.Softmax(net.MatMul(queries, net.Transpose(keys, perm=[0, 1, 3, 2])), axis=-1)
    model = net.model(net.Reshape(net.Transpose(net.MatMul(weights, values), perm=[0, 2, 1, 3]), [0, 0, 32]))
    base = prepared(open_bundle(model).parts["model.onnx"].model)
    raise_opset(base, FUSED_OPSET)
    fused = fuse_in_place(base, StandardAttention())
    axes = [node.attributes["axis"].value for node in fused.model.graph if node.op_type == "Gather"]
    assert fused.counts["attention"] == 1 and axes == [2, 2, 2]
    assert oracles.sqnr(model, to_proto(fused.model), nets.feeds_for(model)) > 100
