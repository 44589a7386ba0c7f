"""Other runtimes read what we write. `make test-consumers` installs them and runs this."""

import nets
import numpy as np
import onnx
import oracles
import pytest

import quantkit

pytestmark = pytest.mark.consumers


@pytest.mark.parametrize(
    "build", [nets.classifier, nets.detector, lambda: nets.encoder(length=8), lambda: nets.same_sign("plain")]
)
def test_openvino_runs_its_targets_models_as_accurately(build, tmp_path):
    import openvino

    model, path = build(), tmp_path / "q.onnx"
    quantkit.quantize_static(model, path, data=nets.feeds_for(model, 32), target="openvino")
    compiled, feeds = (
        openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}),
        nets.feeds_for(model, seed=1),
    )
    outputs = np.concatenate([compiled(feed)[0].ravel() for feed in feeds])
    assert oracles.decibels(oracles.run(model, feeds), outputs) > oracles.sqnr(model, path, feeds, simulated=True) - 1
    precisions = [node.get_rt_info()["runtimePrecision"].astype(str) for node in compiled.get_runtime_model().get_ops()]
    assert {"u8", "i8"} & set(precisions)


def test_tvm_imports_a_qdq_model_and_matches_the_runtime():
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    model = nets.classifier((1, 3, 16, 16))
    quantized = quantkit.quantize_static(model, data=nets.feeds_for(model, 16)).model
    machine = tvm.relax.VirtualMachine(
        tvm.compile(from_onnx(onnx.shape_inference.infer_shapes(quantized)), "llvm"), tvm.cpu()
    )
    feeds = nets.feeds_for(model, seed=1)
    outputs = np.concatenate([machine["main"](tvm.runtime.tensor(feed["x"])).numpy().ravel() for feed in feeds])
    assert oracles.decibels(oracles.run(quantized, feeds, simulated=True), outputs) > 50
