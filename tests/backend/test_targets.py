"""What each target emits, and which options it refuses."""

from collections import defaultdict

import awkward
import nets
import numpy as np
import oracles
import pytest

import quantkit
from quantkit.backend.plan.targets import TARGETS
from quantkit.runtime.models import kernels_saturate

COMBINATIONS = [
    (name, each, weights)
    for name, target in TARGETS.items()
    for each in target.activation_types
    for weights in target.weight_types
    # A GPU provider takes no calibrated scheme.
    if (each == "fp8") == (weights == "fp8") and not target.has_only_blocks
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


def readers_of_grids(model):
    """For each node, by name, which of its inputs come from a DequantizeLinear."""
    rounded = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    return {node.name: [name in rounded for name in node.input] for node in model.graph.node}


def test_qnn_encloses_every_operator_of_a_masked_transformer():
    model = nets.encoder(length=8)
    feeds = [
        {"input_ids": feed["input_ids"][:, :1] + np.arange(8) % 2, "attention_mask": (np.arange(8) < 5)[None] * 1}
        for feed in nets.feeds_for(model, 4)
    ]
    quantized = quantkit.quantize_static(model, data=feeds, target="qnn", activation_type="uint16").model
    reads, users = readers_of_grids(quantized), defaultdict(set)
    for node in quantized.graph.node:
        for name in node.input:
            users[name].add(node.op_type)
    kinds = {"LayerNormalization", "Softmax", "Gelu", "MatMul", "Add"}
    assert kinds <= set(oracles.operators(quantized))
    for node in (node for node in quantized.graph.node if node.op_type in kinds):
        assert all(reads[node.name][:2]) and users[node.output[0]] == {"QuantizeLinear"}, node.name
    # A mask of -3e38 would have needed a scale on which the scores vanish.
    assert oracles.sqnr(model, quantized, feeds, simulated=True) > 35


def test_a_layer_excluded_for_qnn_stays_float_behind_nothing_that_qnn_refuses():
    model = nets.classifier()
    quantized = quantkit.quantize_static(model, data=nets.feeds_for(model), target="qnn", exclude=["block.0"]).model
    assert all(len(node.input) == 2 for node in quantized.graph.node if node.op_type in ("Sum", "Max", "Min"))
    assert not readers_of_grids(quantized)["block.0"][1] and oracles.kernels(quantized)["QLinearConv"] == 3
    assert "block.0" in quantkit.inspect(quantized, target="qnn").report["device"]["kept_in_float"]


def test_directml_gets_none_of_the_operators_that_it_lacks():
    lacking = {"QLinearMul", "QLinearLeakyRelu", "QGemm"}
    net = nets.Net()
    x = net.LeakyRelu(net.conv(net.input("x", [1, 8, 4, 4]), 8, 8))
    x = net.Flatten(net.conv(net.Mul(x, net.Sigmoid(net.conv(x, 8, 8))), 8, 8))
    model = net.model(net.Gemm(net.Relu(net.Gemm(x, net.weights(128, 16), net.weights(16))), net.weights(16, 8)))
    found = {
        target: quantkit.quantize_static(model, random=8, target=target, quant_format="qoperator").model
        for target in ("cpu", "directml")
    }
    assert lacking <= set(oracles.operators(found["cpu"])) and not lacking & set(oracles.operators(found["directml"]))
    assert oracles.sqnr(model, found["directml"], nets.feeds_for(model), x64quantprecision="1") > 20


@pytest.mark.parametrize("weight_type", ["int8", "fp8"])
def test_tensorrt_keeps_a_float16_model_in_float16(weight_type):
    model = awkward.float16()
    feeds = nets.feeds_for(model, 16)
    quantized = quantkit.quantize_static(model, data=feeds, target="tensorrt", weight_type=weight_type).model
    assert "Cast" not in oracles.operators(quantized)
    assert {each.dtype.name for each in oracles.constants(quantized).values() if each.itemsize > 1} == {"float16"}
    assert oracles.sqnr(model, quantized, feeds, simulated=True) > 25


@pytest.mark.parametrize(
    ("options", "fused"), [({}, False), ({"op_types": ["MatMul"]}, True), ({"weight_type": "fp8"}, True)]
)
def test_tensorrt_quantizes_attention_in_fp8_or_when_asked(options, fused):
    model = nets.encoder()
    quantized = quantkit.quantize_static(model, data=nets.token_feeds(), target="tensorrt", **options).model
    weights = set(oracles.constants(model))
    products = [node.name for node in model.graph.node if node.op_type == "MatMul" and node.input[1] not in weights]
    reads = readers_of_grids(quantized)
    assert [reads[name] for name in products] == [[fused, fused]] * 2 and reads["softmax"] == [False]


@pytest.mark.parametrize(("weight_type", "modes"), [("int8", ["integer"] * 2), ("fp8", ["float", "integer"])])
def test_tensorrt_has_no_fp8_kernel_for_a_7x7_window(weight_type, modes):
    net = nets.Net()
    model = net.model(net.conv(net.conv(net.input("x", [1, 16, 8, 8]), 16, 16, 7), 16, 16, 5))
    report = quantkit.quantize_static(model, random=2, target="tensorrt", weight_type=weight_type).report
    assert [node["mode"] for node in report["nodes"]] == modes


def test_fp8_weights_are_those_that_the_runtimes_own_kernel_rounds_to():
    net = nets.Net()
    weights = net.weights(64, 32) * np.geomspace(1e-3, 10, 32, dtype="f")
    model = net.model(net.MatMul(net.input("x", [4, 64]), weights))
    quantized = quantkit.quantize_static(model, random=4, target="tensorrt", weight_type="fp8").model
    known = oracles.constants(quantized)
    codes, scale, zero = (known[name] for name in next(n for n in quantized.graph.node if n.input[0] in known).input)
    net = nets.Net()
    oracle = net.model(
        net.Cast(net.QuantizeLinear(net.input("w", [64, 32]), scale, zero, axis=1), to=nets.FLOAT), opset=19
    )
    assert np.array_equal(oracles.run(oracle, [{"w": weights}]), codes.astype(float).ravel())
    assert np.abs(codes.astype(float)).max(0).min() > 448 / 2


@pytest.mark.parametrize("saturates", [False, True])
def test_vnni_has_full_range_weights_and_warns_on_a_cpu_without_it(monkeypatch, saturates):
    if not saturates and kernels_saturate():
        pytest.skip("this CPU cannot stand in for one with VNNI")
    monkeypatch.setattr("quantkit.evaluate.runners.kernels_saturate", lambda: saturates)
    model = nets.same_sign("plain")
    result = quantkit.quantize_static(model, data=nets.feeds_for(model, 16), target="vnni")
    assert np.abs(oracles.matrices(result.model)[0]).max() == 127
    assert any("not for this machine" in each for each in result.report["warnings"]) == saturates
    assert result.report["check"]["simulated"] == saturates and result.report["check"]["sqnr_db"] > 30
