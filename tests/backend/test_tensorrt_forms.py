"""What is written for TensorRT computes what the float model does. `make test-tensorrt` shows that it builds."""

import awkward
import nets
import numpy as np
import onnx
import oracles
import pytest
import tensorrt_models

import quantkit
from quantkit.commands import tensorrt_verdict


@pytest.mark.parametrize("build", [awkward.tied_embedding, tensorrt_models.branches_that_share_weights])
@pytest.mark.parametrize("weight_type", ["int8", "int4"])
def test_shared_weights_are_stored_once_and_go_directly_into_a_dequantizer(build, weight_type):
    model = build()
    feeds = nets.feeds_for(model, 16)
    quantized = quantkit.quantize(model, data=feeds, target="tensorrt", weight_type=weight_type).model
    integers = {tensor.name for tensor in quantized.graph.initializer if tensor.name.endswith("_quantized")}
    readers = {node.op_type for node in oracles.all_nodes(quantized.graph) if integers & set(node.input)}
    assert readers == {"DequantizeLinear"} and len(integers) == len(model.graph.initializer)
    assert oracles.sqnr(model, quantized, feeds, simulated=True) > (25 if weight_type == "int8" else 15)


@pytest.mark.parametrize("build", [tensorrt_models.products, tensorrt_models.float16_products])
def test_int4_is_written_in_whole_blocks_with_no_zero_point(build):
    model = build()
    result = quantkit.quantize_dynamic(model, target="tensorrt", weight_type="int4", skip=["repair"])
    modes = [node["mode"] for node in result.report["nodes"]]
    assert modes == ["blocks"] * 3 + ["stored"] * 2
    known = oracles.constants(result.model)
    blocked = [node for node in result.model.graph.node if any(each.name == "block_size" for each in node.attribute)]
    assert [(known[node.input[0]].dtype.name, len(node.input)) for node in blocked] == [("int4", 2)] * 3
    assert oracles.sqnr(model, result.model, nets.feeds_for(model), simulated=True) > 14


def test_data_improves_the_rounding_of_int4():
    net = nets.Net()
    model = net.model(net.MatMul(net.input("x", [1, 32, 128]), net.weights(128, 64)))
    mixing = net.weights(8, 128)
    feeds = [{"x": net.rng.standard_normal((1, 32, 8), np.float32) @ mixing} for _ in range(24)]
    options = {"target": "tensorrt", "weight_type": "int4"}
    plain = quantkit.quantize_dynamic(model, **options).model
    fitted = quantkit.quantize_dynamic(model, data=feeds[:16], **options).model
    plain_db, fitted_db = (oracles.sqnr(model, each, feeds[16:], simulated=True) for each in (plain, fitted))
    assert fitted_db > plain_db + 6


def test_a_size_gate_leads_to_int4():
    net = nets.Net()
    model = net.model(net.MatMul(net.input("x", [1, 4, 256]), net.weights(256, 256)))
    result = quantkit.quantize(model, data=nets.feeds_for(model, 16), target="tensorrt", max_size="20%", min_sqnr=10)
    onnx.checker.check_model(result.model, full_check=True)
    assert result.report["weight_type"] == "int4"


@pytest.mark.parametrize(
    ("program", "code", "words"),
    [
        ("import os\n__version__ = '1'\ndef __getattr__(name): os._exit(1)", 3, "the builder says: it crashed"),
        ("raise ImportError('no library')", 0, "it did not start (ImportError: no library)"),
    ],
)
def test_a_builder_that_aborts_refuses_and_one_that_is_broken_gives_way_to_the_rules(
    cli, monkeypatch, tmp_path, program, code, words
):
    (tmp_path / "tensorrt_rtx.py").write_text(program)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(tensorrt_verdict, "is_installed", lambda: True)
    onnx.save(nets.classifier(), "m.onnx")
    outcome = cli("inspect m.onnx --target tensorrt", code=code)
    assert words in " ".join((outcome.out + outcome.err).split())
