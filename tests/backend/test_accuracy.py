"""Each accuracy step, on a model that needs it, and the placement rules."""

import re
from pathlib import Path

import nets
import numpy as np
import oracles
import pytest

import quantkit


def gain_of(step, model, fit, unseen, alone=False):
    """With `alone`, smoothing is off, since it would remove the same error first."""
    others = ["smooth"] if alone else []
    with_step, without = (
        quantkit.quantize_static(model, data=fit, skip=skip).model for skip in (others, [*others, step])
    )
    return oracles.sqnr(model, with_step, unseen) - oracles.sqnr(model, without, unseen)


def test_equalising_rescues_uneven_channels():
    model = nets.uneven_depthwise()
    assert gain_of("equalize", model, nets.feeds_for(model, 32), nets.feeds_for(model, seed=1)) > 10


@pytest.mark.parametrize("method", ["auto", "minmax"])
def test_equalising_leaves_room_for_a_channel_that_fires_only_on_unseen_data(method):
    net, rng = nets.Net(), np.random.default_rng(0)
    model = net.model(
        net.conv(net.Relu(net.Conv(net.input("x", [1, 64, 1, 1]), np.eye(64)[..., None, None])), 64, 8, 1)
    )
    # As with classes: each sample lights up one channel, and only half of them occur in calibration.
    levels = 0.3 * rng.standard_normal((64, 64)) - 0.6 + np.diag(np.where(np.arange(64) % 32 < 4, 10, 4))
    feeds = [{"x": row.astype("f").reshape(1, 64, 1, 1)} for row in levels]
    quantized = quantkit.quantize_static(model, data=feeds[:32], method=method, skip=["smooth"]).model
    assert oracles.sqnr(model, quantized, feeds[32:]) > 20


def test_smoothing_rescues_an_outlier_channel():
    assert gain_of("smooth", nets.encoder(outlier=60), nets.token_feeds(32), nets.token_feeds(seed=1)) > 10


def test_even_channels_are_left_alone():
    net = nets.Net()
    model = net.model(net.linear(net.input("x", [1, 64, 32]), 32, 32))
    assert quantkit.quantize_static(model, data=nets.feeds_for(model, 32)).report["steps"]["smooth"] == 0


def test_bias_correction_removes_the_mean_error():
    net = nets.Net()
    model = net.model(net.Gemm(net.input("x", [64, 256]), net.weights(256, 16)))
    fit, unseen = ([{"x": 5 + feed["x"] / 5} for feed in nets.feeds_for(model, seed=seed)] for seed in (0, 1))
    assert gain_of("bias-correction", model, fit, unseen, alone=True) > 5


def test_range_search_ignores_the_flat_side_of_a_silu():
    net = nets.Net()
    x = net.Conv(net.input("x", [1, 8, 16, 16]), net.weights(8, 8, 1, 1), np.array([-60.0] + [0.0] * 7))
    model = net.model(net.conv(net.Mul(x, net.Sigmoid(x)), 8, 8))
    assert gain_of("range-search", model, nets.feeds_for(model), nets.feeds_for(model, seed=1)) > 5


def test_rounding_across_the_kernel_helps_on_smooth_inputs():
    net = nets.Net()
    weights = net.weights(8, 16, 3, 3)
    weights[:, 0, 0, 0] = 3  # one large weight a row makes the others coarse
    model = net.model(net.Conv(net.input("x", [1, 16, 16, 16]), weights))
    live = (np.arange(16) > 0).reshape(16, 1, 1)
    fit, unseen = (
        [{"x": live * feed["x"].cumsum(-1).cumsum(-2)} for feed in nets.feeds_for(model, 32, seed)] for seed in (0, 1)
    )
    assert gain_of("rounding", model, fit, unseen, alone=True) > 3


def test_high_effort_beats_the_default_on_unseen_samples():
    net = nets.Net()
    model = net.model(net.linear(net.Relu(net.linear(net.input("x", [1, 32, 128]), 128, 128)), 128, 16))
    fit, unseen = ([{"x": feed["x"].cumsum(-1) / 8} for feed in nets.feeds_for(model, 64, seed)] for seed in (0, 1))
    default, high = (
        quantkit.quantize_static(model, data=fit, effort=each, reduce_range=True) for each in ("default", "high")
    )
    assert high.report["high_effort"]["kept"] == "high"
    assert oracles.sqnr(model, high.model, unseen) > oracles.sqnr(model, default.model, unseen) + 2


def test_high_effort_keeps_the_default_where_fitting_is_worse(monkeypatch):
    def spoil(plan, layers, parameters, *_):
        parameters.biases.update({node: bias + 1 for node, bias in parameters.biases.items()})
        return parameters

    monkeypatch.setattr("quantkit.algorithms.reconstruction.choice.refit", spoil)
    model = nets.classifier()
    default, high = (
        quantkit.quantize_static(model, data=nets.feeds_for(model), effort=each) for each in ("default", "high")
    )
    assert high.report["high_effort"]["kept"] == "default" and high.model.graph == default.model.graph


@pytest.mark.parametrize("kind", ["matmul", "plain", "odd", "grouped", "depthwise"])
@pytest.mark.parametrize(
    "options", [{}, {"effort": "high"}, {"quant_format": "qoperator"}, {"reduce_range": True}, None], ids=str
)
def test_worst_case_inputs_cannot_saturate_the_real_kernels(kind, options):
    model = nets.same_sign(kind)
    shape = nets.feeds_for(model)[0]["x"].shape
    feeds = [{"x": np.ones(shape, "f")}, *({"x": (feed["x"] > -1).astype("f")} for feed in nets.feeds_for(model))]
    if options is None:
        result = quantkit.quantize_dynamic(model, op_types=["Conv", "MatMul"], data=feeds)
    else:
        result = quantkit.quantize_static(model, data=feeds, method="minmax", **options)
    assert not result.report["warnings"]
    assert np.array_equal(oracles.run(result.model, feeds), oracles.run(result.model, feeds, x64quantprecision="1"))
    assert oracles.sqnr(model, result.model, feeds) > 35


@pytest.mark.parametrize(
    ("options", "plain", "depthwise"),
    [
        ({}, range(65, 128), 127),
        ({"reduce_range": True}, [63], 63),
        ({"skip": ["pair-limit"]}, [63], 127),
        ({"target": "arm"}, [127], 127),
        ({"target": "openvino"}, [63], 63),
    ],
)
def test_how_much_of_the_range_weights_use(options, plain, depthwise):
    def peak(kind):
        options["skip"] = [*options.get("skip", []), "rounding"]
        return abs(oracles.matrices(quantkit.quantize_static(nets.same_sign(kind), random=2, **options).model)[0]).max()

    assert peak("plain") in plain and peak("depthwise") == depthwise


def test_a_model_that_draws_random_numbers_is_not_taken_to_saturate():
    net = nets.Net()
    x = net.linear(net.input("x", [1, 8]), 8, 8)
    assert quantkit.quantize_dynamic(net.model(net.Add(x, net.RandomNormalLike(x)))).report["warnings"] == []


def test_a_classifier_runs_wholly_on_integers():
    model = nets.classifier()
    fused = oracles.kernels(quantkit.quantize_static(model, data=nets.feeds_for(model)).model)
    assert (fused["QLinearConv"], fused["QLinearAdd"], fused["QGemm"], fused["QuantizeLinear"]) == (4, 1, 1, 1)
    assert not fused["DequantizeLinear"] and not fused["Relu"]


def test_a_detectors_head_stays_float_and_its_scores_survive():
    model = nets.detector()
    result = quantkit.quantize_static(model, data=nets.feeds_for(model, 32))
    before, after = (
        oracles.run(each, nets.feeds_for(model, seed=1)).reshape(-1, 8)[:, 4:] for each in (model, result.model)
    )
    assert oracles.decibels(before, after) > 25
    assert oracles.kernels(result.model)["QLinearMul"] == 2 and not oracles.kernels(result.model)["QLinearConcat"]
    assert oracles.kernels(result.model)["MatMulIntegerToFloat"] == 1
    assert result.report["check"]["agreement"]["layout"] == "yolov5"


@pytest.mark.parametrize("opset", [13, 18])
def test_a_yolov8_box_decoder_stays_float(opset):
    net = nets.Net()
    bins = net.Reshape(net.conv(net.input("x", [1, 8, 6, 6]), 8, 64, 1), [1, 4, 16, 36])
    bins = net.Softmax(net.Transpose(bins, perm=[0, 2, 1, 3]), axis=1)
    model = net.model(net.Conv(bins, np.arange(16.0).reshape(1, 16, 1, 1)), opset=opset)
    result = quantkit.quantize_static(model, data=nets.feeds_for(model, 16))
    assert [node["reason"] for node in result.report["nodes"]] == [None, "it decodes the model's predictions"]
    assert (
        "Softmax" not in oracles.kernels(result.model)
        and oracles.sqnr(model, result.model, nets.feeds_for(model, seed=1)) > 40
    )


def test_a_transformer_keeps_its_mask_and_norms_in_float_and_its_table_in_8_bits():
    model = nets.encoder()
    quantized = quantkit.quantize_static(model, data=nets.token_feeds(32), quant_format="qdq").model
    fused = oracles.kernels(quantized)
    assert fused["MatMulIntegerToFloat"] == 6 and fused["Softmax"] == 1 and not fused["QLinearAdd"]
    assert oracles.narrow_share(quantized) == 1 and oracles.sqnr(model, quantized, nets.token_feeds(seed=1)) > 30


@pytest.mark.parametrize("kind", ["Conv", "Gemm"])
def test_the_runtime_leaves_an_excluded_layer_in_float(kind):
    net, spatial = nets.Net(), (1, 1) if kind == "Conv" else ()
    x = net.input("x", [1, 8, *spatial])
    for index in range(3):
        x = net.Relu(net.op(kind, x, net.weights(8, 8, *spatial), net.weights(8), name=f"layer{index}"))
    assert oracles.kernels(quantkit.quantize_static(net.model(x), random=2, exclude=["layer1"]).model)[kind] == 1


@pytest.mark.parametrize("build", [nets.classifier, nets.detector])
def test_qoperator_is_as_accurate_as_qdq(build):
    model = build()
    qdq, fused = (
        quantkit.quantize_static(model, data=nets.feeds_for(model), quant_format=each).model
        for each in ("qdq", "qoperator")
    )
    assert "Conv" not in oracles.operators(fused) and oracles.sqnr(qdq, fused, nets.feeds_for(model, seed=1)) > 50


def test_dynamic_convolutions_avoid_convinteger_unless_asked():
    model = nets.classifier()
    plain, asked = (oracles.kernels(quantkit.quantize_dynamic(model, op_types=each).model) for each in (None, ["Conv"]))
    assert not plain["ConvInteger"] and not plain["Cast"] and asked["ConvInteger"] == 4


@pytest.mark.parametrize("block_size", [16, 32, 128])
def test_four_bit_weights_beat_the_runtimes_own_quantizer_and_gain_from_data(block_size):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    net = nets.Net()
    model = net.model(net.MatMul(net.input("x", [1, 32, 200]), net.weights(200, 48)), opset=21)
    fit, unseen = ([{"x": feed["x"].cumsum(-1)} for feed in nets.feeds_for(model, 32, seed)] for seed in (0, 1))
    blind, informed = (
        quantkit.quantize_dynamic(model, weight_only=True, weight_type="int4", block_size=block_size, data=data).model
        for data in (None, fit)
    )
    peer = MatMulNBitsQuantizer(type(model).FromString(model.SerializeToString()), block_size=block_size)
    peer.process()
    plain = nets.feeds_for(model, seed=2)
    assert oracles.operators(blind) == {"MatMulNBits": 1}
    assert oracles.sqnr(model, blind, plain) > oracles.sqnr(model, peer.model.model, plain)
    assert oracles.sqnr(model, informed, unseen) > oracles.sqnr(model, peer.model.model, unseen) + 5


def fragile():
    """Only its small first layer reads values that no 8-bit grid can hold."""
    net = nets.Net()
    x = net.Sub(net.input("x", [16, 16]), 300.0)
    weights = net.weights(16, 64)
    x = (
        net.Tanh(net.Gemm(net.Tanh(net.input("z", [16, 16])), net.weights(16, 64), name="healthy")),
        net.Gemm(x, 2 * (weights - weights.mean(0)), name="fragile[0]"),
    )
    return net.model(
        net.Gemm(net.Tanh(net.Gemm(net.Add(*x), net.weights(64, 64), name="middle")), net.weights(64, 64), name="last")
    )


def test_the_budget_returns_the_cheapest_set_and_its_exclude_list_repeats_it():
    model = fragile()
    given = {"data": nets.feeds_for(model, 20), "min_sqnr": 25, "skip": ["repair", "smooth"]}
    result = quantkit.quantize_static(model, max_float=60, **given)
    assert result.report["budget"]["exclude"] == ["fragile[[]0]"]
    assert result.report["budget"]["float_percent"] == pytest.approx(10)
    assert (
        quantkit.quantize_static(model, exclude=result.report["budget"]["exclude"], **given).model.graph
        == result.model.graph
    )


def test_too_small_a_budget_misses_the_gate_with_the_best_figure():
    model = fragile()
    with pytest.raises(quantkit.GateError, match="SQNR is") as missed:
        quantkit.quantize_static(
            model, data=nets.feeds_for(model, 20), min_sqnr=25, max_float=5, skip=["repair", "smooth"]
        )
    assert missed.value.report["budget"]["float_percent"] <= 5 and missed.value.report["gates"][0]["value"] < 25


def test_full_range_weights_do_saturate_the_same_kernels():
    """The control for the worst-case test, which could otherwise pass by running no integer kernel."""
    model = nets.same_sign("matmul")
    feeds = [{"x": np.ones((4, 65), "f")}]
    full = quantkit.quantize_dynamic(model, target="arm").model
    [codes] = oracles.matrices(full)
    assert 255 * abs(codes[:-1:2].astype(int) + codes[1::2]).max() > 2**15
    with pytest.raises(quantkit.GateError, match="rules of cpu"):
        quantkit.inspect(full, target="cpu")
    if Path("/proc/cpuinfo").exists() and re.search(r"^(?!.*vnni).* avx2 ", Path("/proc/cpuinfo").read_text(), re.M):
        assert oracles.sqnr(model, full, feeds) < 20
    else:
        pytest.skip("only the arithmetic was checked: real kernels saturate only on x86 with AVX2 and no VNNI")
