"""Rewrites of a layer that an exporter has spelled out keep its function, and leave its lookalikes alone."""

import nets
import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from attention_blocks import AttentionBlock
from onnx_ir.passes.common import RemoveUnusedNodesPass

import quantkit
from quantkit.graph.editor import Editor
from quantkit.graph.symbolic.inference import infer_facts
from quantkit.passes.fusion.projections import unflatten_products


def output_of(proto, x):
    return ort.InferenceSession(proto.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize(("axes", "is_rewritten"), [([0, 1], True), ([1, 0], False)])
def test_a_gemm_of_flattened_tokens_becomes_a_matmul_if_they_get_their_layout_back(axes, is_rewritten, has_bias):
    net = nets.Net()
    rows = net.Reshape(net.input("x", ["batch", "length", 8]), [-1, 8])
    product = net.Gemm(rows, net.weights(8, 12), *[net.weights(12)] * has_bias, name="layer")
    shape = net.Concat(net.Gather(net.Shape("x"), axes), [12], axis=0)
    proto = net.model(net.Relu(net.Reshape(product, shape)), opset=18)
    model = ir.from_proto(proto)
    unflatten_products(Editor(model), infer_facts(model))
    RemoveUnusedNodesPass()(model)
    assert model.graph.node("layer").op_type == ("MatMul" if is_rewritten else "Gemm")
    x = net.rng.standard_normal((2, 3, 8), "f")
    np.testing.assert_allclose(output_of(ir.to_proto(model), x), output_of(proto, x), atol=1e-5)


@pytest.mark.parametrize(
    ("square", "axis", "is_norm"),
    [
        (lambda net, x: net.Pow(x, 2.0), -1, True),
        (lambda net, x: net.Mul(x, x), 2, True),
        (lambda net, x: net.Pow(x, 4.0), -1, False),
        (lambda net, x: net.Pow(x, 2.0), 1, False),
    ],
)
def test_an_npu_gets_a_layer_norm_only_where_one_is_spelled_out(square, axis, is_norm):
    net = nets.Net()
    x = net.linear(net.input("x", [1, 16, 16]), 16, 16)
    centred = net.Sub(x, net.ReduceMean(x, axes=[axis]))
    deviation = net.Sqrt(net.Add(net.ReduceMean(square(net, centred), axes=[axis]), 0.1))
    model = net.model(net.linear(net.Div(centred, deviation), 16, 8))
    result = quantkit.quantize_static(model, data=nets.feeds_for(model), target="qnn", activation_type="uint16")
    assert any(node.op_type == "LayerNormalization" for node in result.model.graph.node) == is_norm
    assert result.report["check"]["sqnr_db"] > 30


def test_cross_attention_that_puts_out_its_keys_and_values_is_fused_by_head():
    block = AttentionBlock(crosses=True)
    model = block.model()
    _, keys, values = [node.output[0] for node in model.graph.node if node.op_type == "Transpose"][:3]
    model.graph.output.extend(nets.info(name, ["batch", 2, "keys", 8]) for name in (keys, values))
    fused = quantkit.quantize_dynamic(model).model
    [attention] = [node for node in fused.graph.node if node.op_type == "Attention"]
    assert "q_num_heads" not in {each.name for each in attention.attribute}
    feed = block.feed(3, 4, 7)
    expected, got = (ort.InferenceSession(each.SerializeToString()).run(None, feed) for each in (model, fused))
    for original, quantized in zip(expected, got, strict=True):
        assert np.linalg.norm(quantized - original) < 0.05 * np.linalg.norm(original)
