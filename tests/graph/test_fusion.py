"""Fused transformers compute what the originals do, for every way in which callers run them."""

from dataclasses import replace

import nets
import numpy as np
import onnx
import oracles
import pytest
from conftest import needs_soft_cap
from llama import Llama, logits_of

import quantkit
from quantkit.data.config import DataConfig
from quantkit.graph.save import to_proto
from quantkit.passes.fusion import layer
from quantkit.passes.fusion.fuse import fused
from quantkit.passes.fusion.multi_head_attention import MultiHeadAttention
from quantkit.passes.fusion.standard_attention import StandardAttention
from quantkit.passes.fusion.trials import FusionFailure
from quantkit.passes.prepare.prepare import prepared, simplify
from quantkit.runtime.providers import Runtime
from quantkit.workloads.bundle import open_bundle
from quantkit.workloads.choose import choose_workload

SPELLINGS = {
    "llama": Llama(mask="guarded"),
    "gemma": Llama(cap=2.0, window=6, gelu=True, kv_heads=1),
    "phi": Llama(packed="stacked", turned=0.5),
    "neox": Llama(packed="by head", kv_heads=4, turned=0.25),
    "gpt-j": Llama(rope="interleaved", turned=0.5, kv_heads=4, casts_keys=True),
    "qwen": Llama(doubles_angles=True),
    "gpt-2": Llama(rope=None, packed="stacked", kv_heads=4, mask="filled", gelu=True),
    "float16": Llama(dtype="float16"),
}
WAYS = [([0], [20, 1, 1]), ([0, 5, 13], [20, 1, 1]), ([0, 3], [9, 8, 1])]
FEW = {"random": 4}


def closeness(original, other):
    sessions = [oracles.session(each) for each in (original, other)]
    return min(oracles.decibels(*(logits_of(each, *way) for each in sessions)) for way in WAYS)


def fused_float(model, lowering=StandardAttention):
    bundle = open_bundle(model)
    base = prepared(bundle.parts["model.onnx"].model)
    simplify(base)
    trials = choose_workload(bundle, Runtime(), DataConfig()).trials("model.onnx")
    return to_proto(fused(base, lowering(), trials, Runtime()).model)


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_fused_float_graph_computes_the_same(name):
    spelling = SPELLINGS[name]
    model = spelling.model()
    if spelling.cap and not oracles.CAPS_RIGHTLY:
        with pytest.raises(FusionFailure, match="differs"):
            fused_float(model)
        return
    result = fused_float(model)
    kinds = oracles.operators(result)
    assert (kinds["Attention"], kinds["RMSNormalization"], kinds["Softmax"]) == (2, 5, 0)
    assert (kinds["RotaryEmbedding"], kinds["Gelu"]) == (4 * bool(spelling.rope), 2 * spelling.gelu)
    assert closeness(model, result) > (50 if name == "float16" else 100)
    assert oracles.interface(result) == oracles.interface(model)


def test_angles_that_a_model_doubles_are_computed_once():
    result = fused_float(SPELLINGS["qwen"].model())
    producers = {node.output[0]: node.op_type for node in result.graph.node}
    assert [producers[node.input[0]] for node in result.graph.node if node.op_type == "Cos"] == ["Mul"]


@pytest.mark.parametrize("name", ["llama", "neox", "gpt-2"])
def test_multi_head_attention_keeps_a_cache_with_and_without_grouped_heads(name):
    model = SPELLINGS[name].model()
    result = fused_float(model, MultiHeadAttention)
    assert oracles.operators(result)["MultiHeadAttention"] == 2
    assert closeness(model, result) > 100
    assert oracles.interface(result) == oracles.interface(model)


@pytest.mark.parametrize("name", ["llama", "neox"])
def test_another_layer_adds_no_mask_and_no_shape_arithmetic(name):
    few, more = (oracles.operators(fused_float(replace(SPELLINGS[name], blocks=each).model())) for each in (2, 4))
    assert set(more - few) <= {
        "Attention",
        "RotaryEmbedding",
        "RMSNormalization",
        "MatMul",
        "Add",
        "Mul",
        "Sigmoid",
        "Split",
    }


@needs_soft_cap
@pytest.mark.parametrize(("options", "products"), [({}, 11), ({"weight_only": True}, 9)])
def test_a_decoder_joins_q_k_and_v_and_joins_gate_and_up_unless_their_scale_is_fixed(options, products):
    model = SPELLINGS["gemma"].model()
    result, plain = (quantkit.quantize_dynamic(model, skip=skip, **FEW, **options) for skip in ([], ["fuse"]))
    assert [each.report["integer_kernels"]["integer"] for each in (result, plain)] == [products, 15]
    assert result.report["fused"] == {"attention": 2, "norms": 5, "gelus": 2} and plain.report["fused"] == {}
    assert (result.report["oldest_onnxruntime"], plain.report["oldest_onnxruntime"]) == (
        "1.27",
        "1.22" if options else "1.15",
    )
    assert closeness(model, result.model) > max(closeness(model, plain.model) - 2, 25)
    onnx.checker.check_model(result.model)


def test_a_layer_that_is_excluded_is_not_joined_with_its_siblings():
    model = Llama().model()
    name = next(node.name for node in model.graph.node if node.op_type == "MatMul")
    result = quantkit.quantize_dynamic(model, exclude=[name], **FEW)
    assert [node.op_type for node in result.model.graph.node if node.name == name] == ["MatMul"]
    assert closeness(model, result.model) > 25


def test_a_fusion_that_nearly_fits_is_not_kept(monkeypatch):
    real = layer.read_scoring

    def without_the_second_mask(*arguments, seen=[]):  # noqa: B006
        seen.append(real(*arguments))
        return replace(seen[-1], masks=seen[0].masks)

    monkeypatch.setattr(layer, "read_scoring", without_the_second_mask)
    # Only the trial with a long cache reaches past this window.
    report = quantkit.quantize_dynamic(Llama(window=2000).model(), **FEW).report
    assert report["fused"] == {} and "differs on a step behind a long cache" in report["notes"][0]


def test_a_cache_that_is_cropped_stays_right():
    model = Llama(forgets_after=12, window=6).model()
    assert closeness(model, quantkit.quantize_dynamic(model, **FEW).model) > 25


@pytest.mark.parametrize("target", ["openvino", "directml"])
def test_other_targets_get_only_their_own_operators(target):
    result = quantkit.quantize_dynamic(Llama(blocks=1).model(), target=target, **FEW).model
    assert not oracles.operators(result)["Attention"] and result.opset_import[0].version == 18


def test_sizes_that_are_fixed_are_folded_beside_a_free_batch():
    net = nets.Net()
    x = net.input("x", ["batch", 8, 6, 6])
    sizes = net.Concat([1, 8], net.Slice(net.Shape(x), [2], [4]), axis=0)
    places = net.Resize(net.weights(1, 8, 4, 4), "", "", sizes, mode="cubic")
    model = net.model(net.conv(net.Add(x, places), 8, 8))
    result, plain = (
        quantkit.quantize_static(model, data=nets.feeds_for(model), skip=skip).model for skip in ([], ["fuse"])
    )
    assert (oracles.operators(result)["Resize"], oracles.operators(plain)["Resize"]) == (0, 1)
    assert oracles.sqnr(model, result, [{"x": net.weights(3, 8, 6, 6, fan_in=1)}]) > 25


def test_a_state_of_fixed_size_starts_as_zeros():
    model = Llama(blocks=1).model()
    model.graph.input.append(nets.info("past_conv.0", ["batch", 4]))
    model.graph.node.append(onnx.helper.make_node("Tanh", ["past_conv.0"], ["present_conv.0"]))
    model.graph.output.append(nets.info("present_conv.0", ["batch", 4]))
    generator = choose_workload(open_bundle(model), Runtime(), DataConfig()).runner(lambda name: None)
    feed = generator.decoder.feed(generator.begin({}, 3), np.ones((3, 2), int))
    assert np.array_equal(feed["past_conv.0"], np.zeros((3, 4)))


def test_a_recorded_decoder_is_fused_too(tmp_path):
    folder = Llama().save(tmp_path / "lm")
    with quantkit.record(tmp_path / "run"):
        for pads in ([0], [0, 3]):
            logits_of(oracles.session(folder / "model.onnx"), pads, [9, 1, 1])
    result = quantkit.quantize_static(folder, data=tmp_path / "run")
    assert result.report["fused"]["attention"] == 2 and closeness(Llama().model(), result.model) > 25
