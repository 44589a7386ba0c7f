"""A row's result does not depend on the other rows of its batch, or else the summary says that it does."""

import nets
import numpy as np
import oracles
import pytest
from llama import Llama, logits_of

import quantkit


def assert_rows_are_independent(model, feed):
    session = oracles.session(model)
    together = session.run(None, feed)[0]
    for row in range(len(together)):
        alone = session.run(None, {name: array[row : row + 1] for name, array in feed.items()})[0]
        # Float kernels may sum in another order for another batch, and that can move a rare rounding.
        assert oracles.decibels(alone[0], together[row]) > 70


def perceptron():
    net = nets.Net()
    hidden = net.Relu(net.linear(net.input("x", ["batch", 32]), 32, 64))
    return net.model(net.Gemm(hidden, net.weights(16, 64), net.weights(16), transB=1))


@pytest.mark.parametrize("target", ["cpu", "arm", "openvino"])
@pytest.mark.parametrize("has_data", [False, True])
def test_a_loud_row_does_not_move_a_quiet_one_and_is_not_clipped(target, has_data):
    model = perceptron()
    data = {"data": nets.feeds_for(model, 64)} if has_data else {}
    result = quantkit.quantize_dynamic(model, target=target, **data)
    rows = np.random.default_rng(0).standard_normal((4, 32), "f") * np.float32([[1], [1000], [0.01], [0]])
    assert_rows_are_independent(result.model, {"x": rows})
    assert result.report["batch_dependent"] == []
    if target == "arm" and oracles.RELEASE <= (1, 24):
        pytest.skip("only independence was checked: this ONNX Runtime has no exact kernel for the model as it is")
    assert min(oracles.sqnr(model, result.model, [{"x": row[None]}], x64quantprecision="1") for row in rows) > 28


@pytest.mark.parametrize("command", [quantkit.quantize_static, quantkit.quantize_dynamic])
def test_a_text_is_encoded_alike_in_any_batch(command):
    model = nets.encoder(heads=4)
    result = command(model, data=nets.feeds_for(model, 16))
    ids = np.random.default_rng(0).integers(0, 30, (4, 9))
    assert_rows_are_independent(result.model, {"input_ids": ids, "attention_mask": np.ones_like(ids)})


def test_an_integer_convolution_has_a_scale_for_each_picture():
    result = quantkit.quantize_dynamic(nets.classifier(), op_types=["Conv"])
    pictures = np.random.default_rng(0).standard_normal((2, 3, 16, 16), "f")
    pictures[1] *= 50
    assert oracles.operators(result.model)["ConvInteger"]
    assert_rows_are_independent(result.model, {"x": pictures})


def test_a_decoder_gets_fixed_ranges_that_hold_on_other_texts():
    spelling = Llama()
    result = quantkit.quantize_dynamic(spelling.model(), random=8)
    kinds = oracles.operators(result.model)
    assert not kinds["DynamicQuantizeLinear"] and kinds["QuantizeLinear"] > kinds["Div"]
    long_texts = [logits_of(oracles.session(each), [0, 0], [700]) for each in (spelling.model(), result.model)]
    assert oracles.decibels(*long_texts) > 25


def test_the_summary_names_the_layers_that_share_a_scale():
    net = nets.Net()
    weights = net.weights(1, 128, 32, fan_in=32), net.weights(1, 128, 32, fan_in=32)
    model = net.model(net.LSTM(net.input("x", ["steps", "batch", 32]), *weights, hidden_size=32, name="memory"))
    assert quantkit.quantize_dynamic(model).report["batch_dependent"] == ["memory"]
    assert len(quantkit.quantize_dynamic(perceptron(), skip=["token-scales"]).report["batch_dependent"]) == 2
