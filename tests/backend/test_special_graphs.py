"""Trained scales, front ends, maps and sequences, and models with nothing to quantize."""

import awkward
import nets
import numpy as np
import onnx
import oracles
import pytest
from onnx import helper

import quantkit


def trained(zero):
    net, x = awkward.start()
    x = net.Relu(awkward.trained_conv(net, x, 8, 8, zero))
    return net.model(awkward.fake_quantized(net, awkward.trained_conv(net, x, 8, 8, zero), 0.04, zero))


@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(128)])
@pytest.mark.parametrize("target", ["cpu", "arm", "tensorrt", "qnn"])
def test_trained_scales_are_kept_with_no_data(zero, target):
    model = trained(zero)
    quantized = quantkit.quantize_static(model, target=target).model
    oracles.assert_sound(model, quantized)
    before, after = oracles.constants(model), oracles.constants(quantized)
    scales = [after[node.input[1]] for node in quantized.graph.node if node.op_type == "DequantizeLinear"]
    for node in (node for node in model.graph.node if node.op_type == "QuantizeLinear"):
        assert any(np.array_equal(before[node.input[1]], each) for each in scales)
    assert oracles.narrow_share(quantized) == 1
    assert oracles.sqnr(model, quantized, nets.feeds_for(model), simulated=True) > 30
    assert target != "cpu" or oracles.kernels(quantized)["QLinearConv"] == 2


def tones(count, seed=0):
    """A loud low tone over faint noise, so that most of the spectrum lies far below one step of a grid."""
    rng, times = np.random.default_rng(seed), np.arange(512)
    waves = np.sin(rng.uniform(0.1, 0.3, (count, 1, 1, 1)) * times) + 1e-3 * rng.standard_normal((count, 1, 1, 512))
    return [{"x": wave.astype("f")} for wave in waves]


def speech():
    net = nets.Net()
    x = awkward.audio_front_end(net, net.input("x", [1, 1, 512]))
    return net.model(net.linear(net.Relu(net.linear(x, 8, 64)), 64, 16))


@pytest.mark.parametrize(
    "quantize", [quantkit.quantize_dynamic, lambda model: quantkit.quantize_static(model, data=tones(16))]
)
def test_a_front_end_stays_float_and_the_rest_does_not(quantize):
    result = quantize(speech())
    assert [node["mode"] == "float" for node in result.report["nodes"]] == [True] * 3 + [False] * 2
    assert oracles.sqnr(speech(), result.model, tones(4, seed=1)) > 28


def test_a_norm_is_no_front_end():
    net = nets.Net()
    x = net.linear(net.input("x", [1, 16]), 16, 16)
    model = net.model(net.Div(x, net.Sqrt(net.ReduceSum(net.Mul(x, x), [1]))))
    assert [node["mode"] for node in quantkit.quantize_dynamic(model).report["nodes"]] == ["dynamic"]


def tabular():
    """As scikit-learn exports a pipeline: a map goes in, and a label and a sequence of maps come out."""
    net, ml, number = nets.Net(), {"domain": "ai.onnx.ml"}, helper.make_tensor_type_proto(nets.FLOAT, [])
    net.inputs.append(helper.make_value_info("row", helper.make_map_type_proto(onnx.TensorProto.STRING, number)))
    x = net.DictVectorizer("row", string_vocabulary=list("abcdefgh"), **ml)
    chances = net.Softmax(net.linear(net.Relu(net.linear(x, 8, 32)), 32, 3))
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(nets.INT64, number))
    zipped = helper.make_value_info(net.ZipMap(chances, classlabels_int64s=[4, 7, 9], **ml), maps)
    return net.model(nets.info(net.ArgMax(chances, axis=1, keepdims=0), [1], nets.INT64), zipped)


@pytest.mark.parametrize("quantize", [quantkit.quantize_static, quantkit.quantize_dynamic])
def test_maps_go_in_and_come_out_and_are_compared(quantize):
    model, values = tabular(), np.random.default_rng(0).standard_normal((40, 8)).tolist()
    feeds = [{"row": dict(zip("abcdefgh", each, strict=True))} for each in values]
    quantized = quantize(model, data=feeds).model
    oracles.assert_sound(model, quantized)
    sides = [
        np.array([list(oracles.session(each).run(None, feed)[1][0].values()) for feed in feeds])
        for each in (model, quantized)
    ]
    reported = quantkit.compare(model, quantized, data=feeds).report["check"]["outputs"][1]["sqnr_db"]
    assert reported == pytest.approx(oracles.decibels(*sides), abs=0.1) and reported > 28


@pytest.mark.parametrize("quantize", [quantkit.quantize_static, quantkit.quantize_dynamic])
def test_sequences_go_in_and_come_out(quantize):
    net = nets.Net()
    net.inputs.append(helper.make_tensor_sequence_value_info("pieces", nets.FLOAT, [None, 16]))
    x = net.linear(net.ConcatFromSequence("pieces", axis=0), 16, 8)
    model = net.model(helper.make_tensor_sequence_value_info(net.SplitToSequence(x), nets.FLOAT, None))
    feeds = [{"pieces": [net.weights(rows, 16, fan_in=1) for rows in (2, 1 + index % 3)]} for index in range(24)]
    result = quantize(model, data=feeds)
    sides = [np.concatenate(oracles.session(each).run(None, feeds[0])[0]) for each in (model, result.model)]
    assert oracles.decibels(*sides) > 28 and result.report["check"]["sqnr_db"] > 28


@pytest.mark.parametrize("command", ["quantize-static", "quantize-dynamic"])
def test_a_run_that_quantizes_no_weights_is_no_success(cli, tmp_path, command):
    onnx.save(nets.classifier(), "m.onnx")
    with pytest.raises(AssertionError, match=r"(?i)nothing|no .*(node|weight)"):
        cli(f"{command} m.onnx -o q.onnx --random 2 --exclude *")
    assert not (tmp_path / "q.onnx").exists()


def test_a_custom_operator_asks_for_its_library_and_a_wrong_one_is_named(cli):
    net = nets.Net()
    onnx.save(net.model(nets.info(net.Mine(net.linear(net.input("x", [1, 8]), 8, 8), domain="me"), [1, 8])), "m.onnx")
    line = "quantize-dynamic m.onnx -o q.onnx"
    assert "--custom-ops" in cli(line, code=1).err
    assert "no such file" in cli(line, "--custom-ops", "absent.so", code=1).err
    assert "not an operator library" in cli(line, "--custom-ops", onnx.__file__, code=1).err
