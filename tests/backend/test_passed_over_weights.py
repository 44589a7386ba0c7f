"""Weights that no integer kernel reads, and layers that rounding destroys."""

import nets
import numpy as np
import onnx
import oracles
import pytest

import quantkit


def quantized(model, static, **options):
    if static:
        return quantkit.quantize_static(model, data=nets.feeds_for(model), **options)
    return quantkit.quantize_dynamic(model, **options)


def picked_experts(net):
    x = net.linear(net.input("x", [4, 1, 64]), 64, 64)
    choice = net.Squeeze(net.ArgMax(net.Slice("x", [0], [8], [2]), axis=2), [1, 2])
    return net.MatMul(x, net.Gather(net.weights(8, 64, 64, fan_in=64), choice))


def modulated_filters(net):
    x = net.conv(net.input("x", [1, 4, 8, 8]), 4, 32)
    style = net.Sigmoid(net.GlobalAveragePool(x))
    return net.Conv(x, net.Mul(net.weights(64, 32, 3, 3), style))


def deformed_filters(net):
    x = net.conv(net.input("x", [1, 4, 8, 8]), 4, 32)
    offsets = net.Expand(net.ReduceMean("x"), [1, 18, 6, 6])
    return net.DeformConv(x, net.weights(64, 32, 3, 3), offsets)


@pytest.mark.parametrize("static", [True, False])
@pytest.mark.parametrize("body", [picked_experts, modulated_filters, deformed_filters])
def test_large_constants_are_stored_in_8_bits_whatever_reads_them(body, static):
    net = nets.Net()
    model = net.model(body(net), opset=19)
    try:
        oracles.session(model)
    except Exception:
        pytest.skip("this runtime lacks the operator")
    result = quantized(model, static)
    assert oracles.narrow_share(result.model) > 0.95
    assert oracles.sqnr(model, result.model, nets.feeds_for(model, seed=1)) > 25
    assert result.report["weight_bytes"]["still_float"] < 0.05 * result.report["weight_bytes"]["total"]


def test_a_table_that_is_no_weight_stays_exact_and_the_summary_says_so():
    net, anchors = nets.Net(), np.linspace(1, 600, 8192, dtype="f").reshape(256, 32)
    model = net.model(net.Mul(net.linear(net.input("x", [256, 32]), 32, 32), anchors, name="scaled"))
    result = quantkit.quantize_dynamic(model)
    assert any(np.array_equal(each, anchors) for each in oracles.constants(result.model).values())
    assert result.report["weight_bytes"] == {"total": 4 * (8192 + 1024), "still_float": 4 * 8192}
    assert any(
        "89% of the weights' bytes stay float" in each and "'scaled'" in each for each in result.report["warnings"]
    )


def uneven_transposed():
    net, gains = nets.Net(), np.geomspace(0.001, 1, 16).reshape(-1, 1, 1, 1)
    x = net.ConvTranspose(net.input("x", [1, 16, 8, 8]), net.weights(16, 1, 3, 3) * gains, group=16, name="up")
    return net.model(net.Div(net.Relu(x), gains.reshape(1, -1, 1, 1)))


@pytest.mark.parametrize("static", [True, False])
def test_a_depthwise_transposed_convolution_has_a_scale_for_each_filter(static):
    model = uneven_transposed()
    assert oracles.sqnr(model, quantized(model, static).model, nets.feeds_for(model)) > 35


def test_channels_that_one_scale_destroys_are_named_without_any_data():
    report = quantkit.quantize_dynamic(uneven_transposed(), per_channel=False).report
    assert any(each.startswith("'up' has one scale") for each in report["warnings"])


@pytest.mark.parametrize("static", [True, False])
def test_angles_stay_right_for_positions_past_the_samples(static):
    net = nets.Net()
    angles = net.MatMul(net.input("positions", ["length", 1]), 0.7 ** np.arange(32)[None])
    model = net.model(net.linear(net.Sin(net.Mul(angles, 2.0)), 32, 64))
    short, long = ([{"positions": np.arange(length, dtype="f")[:, None]}] for length in (40, 4000))
    result = quantkit.quantize_static(model, data=short * 4) if static else quantkit.quantize_dynamic(model)
    assert oracles.sqnr(model, result.model, long) > 25


def test_a_sine_between_layers_is_only_an_activation():
    net = nets.Net()
    x = net.linear(net.linear(net.input("x", [4, 32]), 32, 32), 32, 32)
    x = net.Mul(x, net.linear(net.input("style", [4, 32]), 32, 32))
    report = quantkit.quantize_dynamic(net.model(net.linear(net.Sin(x), 32, 32))).report
    assert report["integer_kernels"] == {"integer": 4, "weighted": 4}


@pytest.mark.parametrize("static", [True, False])
def test_a_float64_model_keeps_its_interface(static):
    net = nets.Net()
    x = net.input("x", [4, 64], onnx.TensorProto.DOUBLE)
    net.constants.append(onnx.numpy_helper.from_array(net.weights(64, 64).astype(float), "w"))
    model = net.model(nets.info(net.MatMul(x, "w"), [4, 64], onnx.TensorProto.DOUBLE))
    result = quantized(model, static).model
    assert oracles.interface(result) == oracles.interface(model) and oracles.narrow_share(result) == 1
    assert oracles.sqnr(model, result, nets.feeds_for(model)) > 30
