"""What `inspect --target` says of a model from elsewhere."""

import awkward
import nets
import numpy as np
import onnx
import pytest
import tensorrt_models

import quantkit
from quantkit.backend.plan.checker import Rule
from quantkit.backend.plan.tensorrt_rules import TensorRtRule


def made_for(model=None, **options):
    return quantkit.quantize_static(model or nets.classifier(), random=2, **options).model


def one_pair(shape, scale, zero=None):
    net = nets.Net()
    x = net.input("x", shape)
    grid = [
        net.input("scale", []) if scale is None else scale,
        np.zeros(np.shape(scale), "i1") if zero is None else zero,
    ]
    return net.model(net.DequantizeLinear(net.QuantizeLinear(x, *grid, axis=0), *grid, axis=0))


def without_axis():
    model = made_for(target="tensorrt")
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear":
            del node.attribute[:]
    return model


def rank_five_matmul():
    net = nets.Net()
    return made_for(net.model(net.MatMul(net.input("x", [1, 2, 2, 2, 8]), net.weights(8, 8))))


def short_last_block():
    net = nets.Net()
    model = net.model(net.MatMul(net.input("x", [1, 96]), net.weights(96, 8)))
    return quantkit.quantize_dynamic(model, weight_only=True, weight_type="int4").model


FIXED = (1, 3, 16, 16)
BROKEN = [
    ("cpu", Rule.PAIRS, lambda: made_for(target="vnni")),
    ("arm", Rule.POSITIVE_SCALES, lambda: one_pair([4], 0.0)),
    ("tensorrt", TensorRtRule.SYMMETRIC, made_for),
    ("tensorrt", TensorRtRule.FLOAT_BIASES, made_for),
    ("tensorrt", Rule.TYPES, made_for),
    ("tensorrt", TensorRtRule.EXPLICIT_AXIS, without_axis),
    ("tensorrt", Rule.CONSTANT_SCALES, lambda: one_pair([4], None)),
    ("tensorrt", Rule.ONE_SCALE, lambda: one_pair([4], np.ones(4))),
    ("tensorrt", TensorRtRule.NO_SCALARS, lambda: one_pair([], 1.0)),
    ("tensorrt", TensorRtRule.FLOAT32_SCALES, lambda: made_for(awkward.float16(), target="arm")),
    ("tensorrt", TensorRtRule.SIGNED_BLOCKS, tensorrt_models.unsigned_blocks),
    ("tensorrt", TensorRtRule.BARE_CONSTANT, tensorrt_models.transposed_integers),
    ("tensorrt", TensorRtRule.SHARED_CONSTANT, tensorrt_models.branches_that_share_integers),
    ("tensorrt", TensorRtRule.ATTENTION_OUTPUTS, tensorrt_models.attention_with_a_cache),
    ("tensorrt", TensorRtRule.WHOLE_BLOCKS, tensorrt_models.short_last_block),
    ("tensorrt", Rule.OPERATOR, lambda: quantkit.quantize_dynamic(nets.classifier()).model),
    ("directml", Rule.CONVOLUTION_RANK, lambda: made_for(awkward.convolution(3, 1))),
    ("directml", Rule.MATMUL_RANK, rank_five_matmul),
    ("directml", Rule.PADDED_BLOCKS, short_last_block),
    ("directml", Rule.OPERATOR, lambda: made_for(quant_format="qoperator")),
    ("openvino", Rule.SEVEN_BITS, made_for),
    ("openvino", Rule.COMPILES, lambda: made_for(quant_format="qoperator")),
    ("qnn", Rule.STATIC_SHAPES, made_for),
    ("qnn", Rule.TYPES, lambda: made_for(activation_type="int8")),
    ("qnn", Rule.NOTHING_QUANTIZED, lambda: nets.classifier(FIXED)),
    ("qnn", Rule.NOTHING_QUANTIZED, lambda: quantkit.quantize_dynamic(nets.classifier(FIXED)).model),
    ("qnn", Rule.OUTSIDE_QDQ, lambda: made_for(nets.encoder(length=8))),
    ("qnn", Rule.TWO_INPUTS, lambda: made_for(exclude=["block.0"])),
    ("qnn", Rule.PER_CHANNEL, lambda: made_for(weight_type="uint8")),
]


def test_every_rule_has_a_model_that_breaks_it():
    assert {rule for _, rule, _ in BROKEN} == {*Rule, *TensorRtRule}


@pytest.mark.parametrize(("target", "rule", "build"), BROKEN, ids=[f"{each[0]}-{each[1].name}" for each in BROKEN])
def test_a_broken_rule_exits_3(cli, target, rule, build):
    onnx.save(build(), "other.onnx")
    report = cli(f"inspect other.onnx --target {target} --json", code=3).json
    words = max(rule.value.split("{}"), key=len)
    assert report["status"] == "gate_missed" and any(words in each["rule"] for each in report["violations"])


def test_an_operator_that_the_npu_lacks_cuts_the_model_in_two(cli):
    net = nets.Net()
    x = net.Relu(net.conv(net.input("x", [1, 8, 8, 8]), 8, 8))
    onnx.save(made_for(net.model(net.conv(net.Softsign(x, name="odd"), 8, 8)), target="qnn"), "q.onnx")
    device = cli("inspect q.onnx --target qnn --json").json["device"]
    assert (device["percent"], device["pieces"]) == (100, 2)
    assert device["fallbacks"] == [{"name": "odd", "op": "Softsign", "reason": "qnn has no Softsign"}]


def test_the_share_that_a_device_takes_is_of_the_work(cli):
    net = nets.Net()
    x = net.conv(net.input("x", [1, 8, 4, 4, 4]), 8, 8, 1, rank=3, name="solid")
    onnx.save(made_for(net.model(net.conv(net.Reshape(x, [1, 8, 8, 8]), 8, 24, 1))), "q.onnx")
    device = cli("inspect q.onnx --target directml --json", code=3).json["device"]
    assert device["percent"] == 75 and [each["name"] for each in device["fallbacks"]] == ["solid"]


def test_this_cpus_kernels_are_not_quoted_for_another_device(cli):
    onnx.save(made_for(target="tensorrt"), "q.onnx")
    printed = cli("inspect q.onnx --target tensorrt").out
    assert "this CPU" not in printed and "100" in printed
