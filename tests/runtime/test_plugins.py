"""QNN's own compiler and emulator, and a real operator library. `make test-consumers` installs them and runs this."""

import agreement
import awkward
import nets
import numpy as np
import onnx
import oracles
import pytest

import quantkit

pytestmark = pytest.mark.consumers


@pytest.mark.parametrize("activation_type", ["uint8", "uint16"])
@pytest.mark.parametrize("build", [nets.classifier, nets.detector, lambda: nets.encoder(length=8)])
def test_qnn_takes_the_whole_model_and_computes_what_the_simulation_does(build, activation_type):
    model = build()
    feeds = nets.feeds_for(model, 32)
    options = {"data": feeds, "target": "qnn", "activation_type": activation_type, "skip": ["repair"]}
    simulated, real = (quantkit.quantize_static(model, provider=each, **options).report for each in ("cpu", "qnn"))
    assert not real["check"]["simulated"] and not any("fell back" in each for each in real["warnings"])
    assert real["check"]["sqnr_db"] > min(simulated["check"]["sqnr_db"] - 4, 30)


def test_qnn_leaves_to_the_cpu_what_inspect_says_it_will(cli):
    net = nets.Net()
    x = net.Relu(net.conv(net.input("x", [1, 8, 8, 8]), 8, 8))
    quantkit.quantize_static(net.model(net.conv(net.Softsign(x), 8, 8)), "q.onnx", random=4, target="qnn")
    assert len(cli("inspect q.onnx --target qnn --json").json["device"]["fallbacks"]) == 1
    assert "fell back" in cli("bench q.onnx --provider qnn --runs 1").err


@pytest.mark.parametrize("kind", awkward.KINDS)
def test_qnn_takes_the_whole_of_a_model_if_inspect_says_it_will(kind):
    model = awkward.KINDS[kind]()
    if {"If", "Loop", "Scan"} & set(oracles.operators(model)):
        assert agreement.broken_rules(model, "qnn")
        return
    shapes = {name: array.shape for name, array in nets.feeds_for(model, 1)[0].items()}
    options = {"random": 2, "target": "qnn", "input_shape": shapes, "skip": ["repair"], "force": True}
    report = agreement.inspected(quantkit.quantize_static(model, **options).model, "qnn")
    if any("refuses" in each["rule"] for each in report["violations"]):
        with pytest.raises(quantkit.QuantkitError, match="QNN"):
            quantkit.quantize_static(model, provider="qnn", **options)
        return
    result = quantkit.quantize_static(model, provider="qnn", **options)
    predicted = report["device"]["fallbacks"]
    assert bool(predicted) == any("fell back" in each for each in result.report["warnings"])


@pytest.mark.parametrize("line", ["quantize-static m.onnx --data x.npy", "quantize-dynamic m.onnx --data x.npy"])
def test_a_custom_operator_stays_float_between_integer_layers(cli, line):
    import onnxruntime_extensions

    net, library = nets.Net(), onnxruntime_extensions.get_library_path()
    x = net.linear(net.input("x", ["batch", 16]), 16, 16)
    negative, positive = net.NegPos(x, outputs=2, domain="ai.onnx.contrib")
    model = net.model(nets.info(net.linear(net.Sub(positive, negative), 16, 8), ["batch", 8]))
    onnx.save(model, "m.onnx")
    np.save("x.npy", net.rng.standard_normal((64, 16), "f"))
    assert "--custom-ops" in cli(f"{line} -o q.onnx", code=1).err
    report = cli(f"{line} -o q.onnx --json --custom-ops", library).json
    assert report["check"]["sqnr_db"] > 28 and report["integer_kernels"] == {"integer": 2, "weighted": 2}
    assert oracles.operators(onnx.load("q.onnx"))["NegPos"] == 1
    for other in ("compare m.onnx q.onnx --data x.npy", "bench q.onnx --runs 1", "inspect q.onnx"):
        assert "not counted" not in cli(other, "--custom-ops", library).err
