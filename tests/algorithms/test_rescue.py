"""A model that is noise gets more precision, or is not written. One that saturates is built again."""

import nets
import numpy as np
import onnx
import oracles
import pytest

import quantkit


def magnifying(with_a_sound_layer=True):
    """Build a model in which a sine magnifies the rounding of one layer into noise."""
    net = nets.Net()
    x = net.Sin(net.Mul(net.Softsign(net.linear(net.input("x", [4, 16]), 16, 16)), 1e3))
    return net.model(net.linear(net.Relu(net.linear(x, 16, 64)), 64, 64) if with_a_sound_layer else x)


@pytest.mark.parametrize(
    ("quantize", "samples"),
    [(quantkit.quantize_dynamic, 0), (quantkit.quantize_dynamic, 8), (quantkit.quantize_static, 8)],
)
def test_the_layer_that_makes_noise_gets_more_precision_and_no_other(quantize, samples):
    model, unseen = magnifying(), nets.feeds_for(magnifying(), seed=1)
    data = {"data": nets.feeds_for(model, samples)} if samples else {}
    assert oracles.sqnr(model, quantize(model, skip=["repair"], force=True, **data).model, unseen) < 6
    result = quantize(model, **data)
    assert oracles.sqnr(model, result.model, unseen) > 24
    assert [node["mode"] == "float" for node in result.report["nodes"]] == [True, False, False]


def test_noise_that_cannot_be_mended_replaces_no_earlier_output_unless_forced(cli, tmp_path):
    onnx.save(magnifying(with_a_sound_layer=False), "model.onnx")
    (tmp_path / "out.onnx").write_bytes(b"earlier")
    assert "mostly noise" in cli("quantize-dynamic model.onnx -o out.onnx", code=3).err
    assert (tmp_path / "out.onnx").read_bytes() == b"earlier"
    assert "--force" in cli("quantize-dynamic model.onnx -o out.onnx --force").err
    onnx.checker.check_model("out.onnx")


@pytest.mark.parametrize("saturates", [False, True])
def test_a_model_that_saturates_is_built_again_with_seven_bits(monkeypatch, saturates):
    monkeypatch.setattr("quantkit.pipeline.saturation.can_show_saturation", lambda *_: True)
    monkeypatch.setattr("quantkit.pipeline.saturation.saturates", lambda *_: saturates)
    model = nets.classifier()
    quantized = quantkit.quantize_static(model, data=nets.feeds_for(model)).model
    largest = max(np.abs(each.astype(int)).max() for each in oracles.matrices(quantized) if each.shape[1] > 1)
    assert (largest <= 64) == saturates
    assert oracles.sqnr(model, quantized, nets.feeds_for(model, seed=1)) > 25
