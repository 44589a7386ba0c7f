"""What each target emits, refuses, and rejects in a model from elsewhere."""

import awkward
import nets
import numpy as np
import onnx
import oracles
import pytest

import quantkit
from quantkit.plan.targets import TARGETS

COMBINATIONS = [
    (name, each, weights)
    for name, target in TARGETS.items()
    for each in target.activation_types
    for weights in target.weight_types
    if (each == "fp8") == (weights == "fp8")
]


@pytest.mark.parametrize(("target", "activation_type", "weight_type"), COMBINATIONS)
@pytest.mark.parametrize("build", [nets.classifier, lambda: nets.encoder(length=8)], ids=["cnn", "transformer"])
def test_every_allowed_scheme_quantizes_every_layer_and_passes_its_checker(build, target, activation_type, weight_type):
    model = build()
    feeds = nets.feeds_for(model, 24)
    result = quantkit.quantize_static(
        model, data=feeds, target=target, activation_type=activation_type, weight_type=weight_type
    )
    oracles.assert_sound(model, result.model)
    assert {node["mode"] for node in result.report["nodes"] if node["op"] != "Gather"} == {"integer"}
    assert min(oracles.sqnr(model, result.model, feeds, simulated=True), result.report["check"]["sqnr_db"]) > 25
    known, names = oracles.constants(result.model), {"float8_e4m3fn": "fp8"}
    grids = {known[node.input[2]].dtype.name for node in result.model.graph.node if node.op_type == "QuantizeLinear"}
    mixes = target == "qnn" and "Softmax" in oracles.operators(model)
    assert {names.get(each, each) for each in grids} == ({"uint8", "uint16"} if mixes else {activation_type})
    stored = {names.get(array.dtype.name, array.dtype.name) for array in oracles.matrices(result.model)}
    # For qnn, a table is stored on the grid of what is looked up in it.
    assert stored == {weight_type} | ({"uint8"} if mixes else set())


def test_tensorrt_gets_symmetric_inputs_a_quantized_skip_branch_and_float_biases():
    model = quantkit.quantize_static(nets.classifier(), random=4, target="tensorrt").model
    known, made_by = oracles.constants(model), {node.output[0]: node.op_type for node in model.graph.node}
    for node in model.graph.node:
        sources = [made_by.get(name) for name in node.input]
        if node.op_type in ("Conv", "Gemm"):
            assert sources[:2] == ["DequantizeLinear"] * 2 and known[node.input[2]].dtype == np.float32
        elif node.op_type == "Add":
            assert sources == ["Conv", "DequantizeLinear"]
        elif node.op_type.endswith("Linear"):
            assert not known[node.input[2]].any()


def test_qnn_fixes_a_lone_dynamic_batch():
    model = quantkit.quantize_static(nets.classifier(), random=2, target="qnn").model
    assert (oracles.session(model).get_inputs()[0].shape, oracles.session(model).get_outputs()[0].shape) == (
        [1, 3, 16, 16],
        [1, 10],
    )


def test_directml_keeps_3d_convolutions_off_integers():
    report = quantkit.quantize_static(awkward.convolution(3, 1), random=2, target="directml").report
    assert {node["reason"] for node in report["nodes"]} == {"directml has no integer kernel for it at this rank"}


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("quantize-static --target tensorrt --activation-type uint8", "--activation-type int8"),
        ("quantize-static --target tensorrt --weight-type uint8", "--weight-type int8"),
        ("quantize-static --target qnn --activation-type int8", "uint8 or uint16"),
        ("quantize-static --target openvino --quant-format qoperator", "--quant-format qdq"),
        ("quantize-static --activation-type int16 --quant-format qoperator", "--quant-format qdq"),
        ("quantize-static --weight-type int4", "--weight-only"),
        ("quantize-dynamic --target tensorrt", "quantize-static"),
        ("quantize-dynamic --block-size 32", "--weight-only"),
        ("quantize-dynamic --weight-only --block-size 24", "16, 32"),
    ],
)
def test_an_option_that_cannot_run_is_refused_before_the_model_is_read(cli, line, advice):
    assert advice in cli(f"{line} absent.onnx -o out.onnx --random 1", code=2).err


def test_qnn_refuses_dynamic_lengths_and_control_flow():
    with pytest.raises(quantkit.UsageError, match="--input-shape input_ids="):
        quantkit.quantize_static(nets.encoder(), random=1, target="qnn")
    with pytest.raises(quantkit.QuantkitError, match="If node"):
        quantkit.quantize_static(awkward.if_with_weights_in_branches(), random=1, target="qnn")


def made_for(model=None, **options):
    return quantkit.quantize_static(model or nets.classifier(), random=2, **options).model


def zero_scale():
    net = nets.Net()
    return net.model(net.DequantizeLinear(net.QuantizeLinear(net.input("x", [4]), 0.0), 0.0))


def without_axis():
    model = made_for(target="tensorrt")
    for node in model.graph.node:
        if node.op_type == "DequantizeLinear":
            del node.attribute[:]
    return model


def rank_five_matmul():
    net = nets.Net()
    return made_for(net.model(net.MatMul(net.input("x", [1, 2, 2, 2, 8]), net.weights(8, 8))))


@pytest.mark.parametrize(
    ("target", "build", "rule"),
    [
        ("cpu", lambda: made_for(target="arm"), "saturate"),
        ("arm", zero_scale, "positive and finite"),
        ("tensorrt", made_for, "zero points must be zero"),
        ("tensorrt", made_for, "biases must stay float"),
        ("tensorrt", made_for, "activations must be int8"),
        ("tensorrt", without_axis, "explicit axis"),
        ("tensorrt", lambda: quantkit.quantize_dynamic(nets.classifier()).model, "MatMulInteger cannot run"),
        ("directml", lambda: made_for(awkward.convolution(3, 1)), "no integer 3-D convolution"),
        ("directml", rank_five_matmul, "above rank 4"),
        ("openvino", made_for, "7 bits"),
        ("openvino", lambda: made_for(quant_format="qoperator"), "QLinearConv cannot run"),
        ("qnn", made_for, "static shapes"),
        ("qnn", lambda: made_for(activation_type="int8"), "must be uint8 or uint16"),
    ],
)
def test_each_checker_rejects_a_model_that_breaks_its_rules(cli, target, build, rule):
    onnx.save(build(), "other.onnx")
    report = cli(f"inspect other.onnx --target {target} --json", code=3).json
    assert report["status"] == "gate_missed" and any(rule in each["rule"] for each in report["violations"])
