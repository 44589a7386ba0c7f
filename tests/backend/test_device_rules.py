"""Each rule that was read in a device's source, with a model that breaks it."""

import nets
import numpy as np
import oracles
import pytest

import quantkit


@pytest.mark.parametrize(("columns", "blocks"), [(64, 1), (96, 0), (80, 0)])
def test_directml_gets_blocks_only_where_they_need_no_padding(columns, blocks):
    net = nets.Net()
    model = net.model(net.linear(net.input("x", [4, columns]), columns, 32))
    own, padded = (
        quantkit.quantize_dynamic(model, target=target, weight_only=True, weight_type="int4").model
        for target in ("directml", "cpu")
    )
    assert oracles.operators(own)["MatMulNBits"] == blocks and oracles.narrow_share(own) > 0.9
    if blocks:
        assert not quantkit.inspect(padded, target="directml").report["violations"]
    else:
        with pytest.raises(quantkit.GateError, match="1 violation"):
            quantkit.inspect(padded, target="directml")


def test_tensorrt_lacks_the_runtimes_own_operators_and_some_standard_ones():
    net = nets.Net()
    x = net.BiasGelu(net.linear(net.input("x", [2, 8, 8]), 8, 8), np.zeros(8), domain="com.microsoft")
    with pytest.raises(quantkit.GateError, match="2 violations") as refusal:
        quantkit.inspect(net.model(nets.info(net.Det(x), [2])), target="tensorrt")
    report = refusal.value.report
    assert [each["op"] for each in report["device"]["fallbacks"]] == ["BiasGelu", "Det"]
    # A kernel is named only where the runtime was asked.
    assert (report["nodes"][0]["op"], report["nodes"][0]["kernel"]) == ("MatMul", None)


@pytest.mark.parametrize(
    ("change", "refused"),
    [
        (lambda net, x: net.LayerNormalization(x, np.ones((8, 8)), axis=2), "LayerNormalization"),
        (lambda net, x: net.LayerNormalization(x, np.ones(8), axis=3), None),
        (lambda net, x: net.Resize(x, "", [1.0, 1, 2, 2], coordinate_transformation_mode="asymmetric"), "Resize"),
        (lambda net, x: net.Resize(x, "", [1.0, 1, 2, 2]), None),
        (lambda net, x: net.ThresholdedRelu(x, alpha=0.0), None),
    ],
)
def test_qnn_says_which_forms_it_leaves_to_the_cpu(change, refused):
    net = nets.Net()
    model = net.model(net.conv(change(net, net.conv(net.input("x", [1, 3, 8, 8]), 3, 8)), 8, 8))
    result = quantkit.quantize_static(model, data=nets.feeds_for(model), target="qnn")
    left = quantkit.inspect(result.model, target="qnn").report["device"]["fallbacks"]
    assert [each["op"] for each in left] == ([refused] if refused else [])
    assert any("to the CPU" in each for each in result.report["warnings"]) == bool(refused)
