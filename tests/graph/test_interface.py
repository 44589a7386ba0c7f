"""Inputs with default values, missing values, and operators that only the runtime has."""

import nets
import numpy as np
import onnx
import oracles
import pytest
from onnx import numpy_helper

import quantkit
from quantkit.graph.fingerprint import fingerprint, semantics
from quantkit.graph.load import load

every_command = pytest.mark.parametrize("quantize", [quantkit.quantize_static, quantkit.quantize_dynamic])


def optional(net, name, default, shape=None):
    default = np.asarray(default)
    net.constants.append(numpy_helper.from_array(default, name))
    return net.input(name, shape or default.shape, onnx.helper.np_dtype_to_tensor_dtype(default.dtype))


def hidden(net, x=None):
    return net.Relu(net.linear(x or net.input("x", [4, 32]), 32, 32))


def temperature(net):
    return net.Div(net.linear(hidden(net), 32, 8), optional(net, "extra", np.float32(1))), np.float32(0.5)


def gain_between_layers(net):
    x = net.Mul(hidden(net), optional(net, "extra", np.ones(32, "f")))
    return net.linear(x, 32, 8), np.linspace(0, 6, 32, dtype="f")


def speaker(net):
    voice = net.MatMul(optional(net, "extra", np.zeros((1, 32), "f")), net.weights(32, 32))
    return net.linear(net.Add(hidden(net), voice), 32, 8), net.weights(1, 32, fan_in=1)


def logit_bias(net):
    x = net.Gemm(hidden(net), net.weights(8, 32), optional(net, "extra", np.zeros(8, "f")), transB=1)
    return x, np.arange(8, dtype="f")


def count(net):
    return net.Slice(net.linear(hidden(net), 32, 8), [0], optional(net, "extra", np.int64([8])), [1]), np.int64([3])


def mask_of_any_length(net):
    mask = optional(net, "extra", np.ones((1, 1), "f"), ["rows", 1])
    return net.linear(net.Mul(hidden(net), mask), 32, 8), np.float32([[1], [0], [1], [0]])


def large_offset(net):
    x = net.Add(net.linear(hidden(net), 32, 512), optional(net, "extra", np.zeros((4, 512), "f")))
    return x, net.weights(4, 512, fan_in=1)


@every_command
@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    "build", [temperature, gain_between_layers, speaker, logit_bias, count, mask_of_any_length, large_offset]
)
def test_an_input_with_a_default_can_be_fed_or_left_out(build, opset, quantize):
    net = nets.Net()
    output, other = build(net)
    model = net.model(nets.info(output, ["rows", "columns"]), opset=opset)
    quantized = quantize(model, data=nets.feeds_for(model, 16)).model
    oracles.assert_sound(model, quantized)
    unseen = nets.feeds_for(model, seed=1)
    assert oracles.sqnr(model, quantized, unseen) > 25
    assert oracles.sqnr(model, quantized, [feed | {"extra": np.asarray(other)} for feed in unseen]) > 25


def test_samples_that_give_an_optional_input_calibrate_it(tmp_path):
    net = nets.Net()
    model = net.model(gain_between_layers(net)[0])
    gains = net.rng.uniform(0, 20, (24, 32)).astype("f")
    feeds = [feed | {"extra": gain} for feed, gain in zip(nets.feeds_for(model, 24), gains, strict=True)]
    for index, feed in enumerate(feeds[:16]):
        np.savez(tmp_path / f"{index}.npz", **feed)
    result = quantkit.quantize_static(model, data=tmp_path)
    assert {node["mode"] for node in result.report["nodes"]} == {"integer"}
    assert oracles.sqnr(model, result.model, feeds[16:]) > 25


def with_weights_listed(model):
    listed = {each.name for each in model.graph.input}
    constants = [each for each in model.graph.initializer if each.name not in listed]
    model.graph.input.extend(nets.info(each.name, each.dims, each.data_type) for each in constants)
    return model


@every_command
@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ["x"]), (7, ["x", "extra"])])
def test_weights_that_are_listed_as_inputs_are_quantized(ir_version, inputs, quantize):
    net = nets.Net()
    model = with_weights_listed(net.model(temperature(net)[0], opset=9))
    model.ir_version = ir_version
    quantized = quantize(model, data=nets.feeds_for(model)).model
    assert [each.name for each in quantized.graph.input] == inputs
    assert oracles.narrow_share(quantized) == 1


def test_a_default_value_is_hashed_as_the_constant_that_stored_files_took_it_for():
    net = nets.Net()
    output, _ = temperature(net)
    with_default = load(net.model(output)).model
    net.inputs.pop()
    with_constant = load(net.model(output)).model
    assert fingerprint(with_default) == fingerprint(with_constant)
    assert semantics(with_default) == semantics(with_constant)


FILLERS = {
    "imputer": lambda net, x: net.Imputer(
        x, imputed_value_floats=[0.5], replaced_value_float=float("nan"), domain="ai.onnx.ml"
    ),
    "where": lambda net, x: net.Where(net.IsNaN(x), 0.5, x),
    "scaled first": lambda net, x: net.Where(net.Equal(x, x), net.Mul(x, 2.0), 0.0),
}


def with_gaps(model, seed):
    rng = np.random.default_rng(seed)
    feeds = nets.feeds_for(model, 16, seed)
    return [{"x": np.where(rng.random((4, 32)) < 0.1, np.nan, feed["x"]).astype("f")} for feed in feeds]


@every_command
@pytest.mark.parametrize("filler", FILLERS)
def test_missing_values_are_taken_where_the_model_fills_them_in(filler, quantize):
    net = nets.Net()
    x = hidden(net, FILLERS[filler](net, net.input("x", [4, 32])))
    model = net.model(nets.info(net.linear(x, 32, 8), [4, 8]))
    quantized = quantize(model, data=with_gaps(model, 0)).model
    assert oracles.sqnr(model, quantized, with_gaps(model, 1)) > 28
    assert oracles.narrow_share(quantized) == 1


@pytest.mark.parametrize("front", ["Identity", "Tanh"])
def test_a_nan_that_reaches_a_layer_is_refused(front):
    net = nets.Net()
    model = net.model(hidden(net, net.op(front, net.input("x", [4, 32]))))
    with pytest.raises(quantkit.QuantkitError, match="NaN"):
        quantkit.quantize_static(model, data=with_gaps(model, 0))


RETIRED = {
    "ImageScaler": {"scale": 0.5, "bias": [0.1, -1.0, 2.0]},
    "Affine": {"alpha": 2.0, "beta": -1.0},
    "Scale": {"scale": 3.0},
    "ScaledTanh": {"alpha": 2.0, "beta": 0.5},
    "ParametricSoftplus": {"alpha": 2.0, "beta": 0.5},
    "Crop": {"border": [1, 2, 0, 1]},
    "ThresholdedRelu": {"alpha": 0.3},
    "MeanVarianceNormalization": {"across_channels": 1},
}


@every_command
@pytest.mark.parametrize("kind", RETIRED)
def test_an_operator_that_onnx_dropped_keeps_its_meaning(kind, quantize):
    net = nets.Net()
    x = net.op(kind, net.input("x", [1, 3, 12, 12]), **RETIRED[kind])
    x = net.conv(net.Relu(net.conv(x, 3, 16)), 16, 8)
    model = net.model(nets.info(x, [1, 8, "height", "width"]), opset=8)
    quantized = quantize(model, data=nets.feeds_for(model, 16)).model
    onnx.checker.check_model(quantized)
    assert oracles.sqnr(model, quantized, nets.feeds_for(model, seed=1)) > 25
    assert oracles.narrow_share(quantized) == 1


@every_command
@pytest.mark.parametrize("kind", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_a_norm_that_only_the_runtime_has_in_an_old_opset_is_converted(kind, quantize):
    net = nets.Net()
    x = net.op(kind, hidden(net), np.ones(32), axis=-1, epsilon=1e-5)
    model = net.model(nets.info(net.linear(x, 32, 8), [4, 8]), opset=12)
    quantized = quantize(model, data=nets.feeds_for(model, 16)).model
    assert oracles.sqnr(model, quantized, nets.feeds_for(model, seed=1)) > 28
    assert oracles.narrow_share(quantized) == 1
