"""Two models of one file name, in a calibration file that quantkit 0.2.0 wrote."""

from pathlib import Path

import nets
import onnx
import oracles

import quantkit

FIXTURE = Path(__file__).parents[1] / "fixtures" / "v3.namesakes.calib"


def save_and_record():
    """Both models call their input x. All their other tensors have names of their own."""
    with quantkit.record("run"):
        for seed, name in enumerate("ab"):
            net = nets.Net(seed, prefix=f"{name}.")
            hidden = net.Relu(net.linear(net.input("x", ["batch", 4]), 4, 4))
            model = net.model(net.linear(hidden, 4, 4))
            Path("models", name).mkdir(parents=True)
            onnx.save(model, f"models/{name}/m.onnx")
            oracles.run(f"models/{name}/m.onnx", nets.feeds_for(model, 8, seed))


def test_each_model_keeps_the_ranges_that_were_its_own(cli):
    save_and_record()
    report = cli("quantize-static models -o out --eval-data run --json --calibration", FIXTURE).json
    assert [node["mode"] for node in report["nodes"]] == ["dynamic", "integer", "dynamic", "integer"]
    assert any("lacks the ranges of 2 tensors" in warning for warning in report["warnings"])
