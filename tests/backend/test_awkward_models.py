"""Every kind of model, in every form: sound, close to float, in 8 bits, and on integer kernels."""

from functools import partial

import nets
import numpy as np
import onnx
import oracles
import pytest
from awkward import KINDS, with_external_data
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

import quantkit

FLOAT_KERNELS = {"Conv", "FusedConv", "Gemm", "FusedGemm", "MatMul", "FusedMatMul", "LSTM", "Attention"}
# Weights that are the first operand have no integer kernel, and cannot be turned round in front of a vector.
NO_KERNEL = {"vector_and_left_weights": {"MatMul"}}

every_kind = pytest.mark.parametrize("kind", KINDS)


def judge(model, quantized, least_db=20, **settings):
    oracles.assert_sound(model, quantized)
    assert oracles.sqnr(model, quantized, nets.feeds_for(model, seed=1), **settings) > least_db


@every_kind
@pytest.mark.parametrize("options", [{}, {"quant_format": "qoperator"}, {"effort": "high"}], ids=str)
def test_static(kind, options):
    model = KINDS[kind]()
    quantized = quantkit.quantize_static(model, data=nets.feeds_for(model, 48), **options).model
    judge(model, quantized)
    assert oracles.narrow_share(quantized) > 0.75
    assert FLOAT_KERNELS & set(oracles.kernels(quantized)) == NO_KERNEL.get(kind, set())


@every_kind
@pytest.mark.parametrize("weight_type", ["int8", "uint8"])
def test_dynamic(kind, weight_type):
    model = KINDS[kind]()
    quantized = quantkit.quantize_dynamic(model, weight_type=weight_type).model
    judge(model, quantized)
    assert oracles.narrow_share(quantized) > 0.75
    assert (FLOAT_KERNELS - {"Conv", "FusedConv"}) & set(oracles.kernels(quantized)) == NO_KERNEL.get(kind, set())


@every_kind
def test_weight_only(kind):
    model = KINDS[kind]()
    judge(model, quantkit.quantize_dynamic(model, weight_only=True, data=nets.feeds_for(model)).model)


@every_kind
def test_through_a_calibration_file_for_tensorrt(kind):
    model = KINDS[kind]()
    content = quantkit.calibrate(model, data=nets.feeds_for(model, 48)).content
    judge(model, quantkit.quantize_static(model, calibration=content, target="tensorrt").model, simulated=True)


@every_kind
def test_preprocess_computes_the_same(kind, tmp_path, monkeypatch):
    # The runtime's tool runs in this process here, because a new one takes seconds to start for each kind.
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "quantkit.graph.shapes.symbolic_shapes", partial(SymbolicShapeInference.infer_shapes, auto_merge=True)
    )
    model = KINDS[kind]()
    result = quantkit.preprocess(model).model
    judge(model, result, least_db=50)
    assert result.opset_import[0].version >= 13
    assert all(node.name for node in oracles.all_nodes(result.graph))


@every_kind
def test_quantized_forms_count_the_same_as_float(kind):
    model = KINDS[kind]()
    forms = [
        model,
        quantkit.quantize_dynamic(model, op_types=["Conv", "MatMul", "Gemm", "LSTM", "Gather", "GRU"]).model,
        *(quantkit.quantize_static(model, random=2, quant_format=each).model for each in ("qdq", "qoperator")),
    ]
    counts = [(report["macs"], report["parameters"]) for report in (quantkit.inspect(each).report for each in forms)]
    assert counts[0][0] > 0 and counts == counts[:1] * 4


@pytest.mark.parametrize("kind", ["shared_weights_and_bias", "tied_embedding"])
def test_tied_weights_are_stored_once(kind):
    model = KINDS[kind]()
    for result in (quantkit.quantize_static(model, random=4), quantkit.quantize_dynamic(model)):
        assert [array.dtype for array in oracles.matrices(result.model)] == [np.int8]


@pytest.mark.parametrize("weight_type", ["int8", "uint8"])
@pytest.mark.parametrize("per_channel", [True, False])
def test_a_dead_channel_keeps_its_bias(weight_type, per_channel):
    model = KINDS["dead_channels_with_a_bias"]()
    feeds = nets.feeds_for(model)
    quantized = quantkit.quantize_static(model, data=feeds, weight_type=weight_type, per_channel=per_channel).model
    assert oracles.session(quantized).run(None, feeds[0])[0][0, :2] == pytest.approx(3, abs=0.05)


def test_a_branch_that_was_never_taken_is_still_right():
    model = KINDS["if_with_weights_in_branches"]()
    taken, other = ([feed | {"flag": np.array(flag)} for feed in nets.feeds_for(model, 32)] for flag in (True, False))
    assert oracles.sqnr(model, quantkit.quantize_static(model, data=taken).model, other) > 25


def test_a_partly_quantized_model_keeps_its_own_codes():
    model = KINDS["partly_quantized"]()
    codes = next(array for array in oracles.matrices(model) if array.dtype == np.int8)
    quantized = quantkit.quantize_static(model, random=4).model
    assert any(np.array_equal(codes, array) for array in oracles.matrices(quantized))


@pytest.mark.parametrize(
    "quantize", [quantkit.quantize_dynamic, lambda model: quantkit.quantize_static(model, random=2)]
)
def test_a_fully_quantized_model_is_refused(quantize):
    with pytest.raises(quantkit.QuantkitError, match="already quantized"):
        quantize(quantize(nets.classifier()).model)


def test_interface_and_metadata_are_kept():
    model = nets.encoder()
    model.doc_string, model.producer_name = "A description.", "an exporter"
    onnx.helper.set_model_props(model, {"author": "someone"})
    quantized = quantkit.quantize_static(model, data=nets.token_feeds()).model
    assert list(quantized.graph.input) == list(model.graph.input)
    assert list(quantized.graph.output) == list(model.graph.output)
    assert (quantized.doc_string, quantized.producer_name) == (model.doc_string, model.producer_name)
    assert {each.key: each.value for each in quantized.metadata_props}["author"] == "someone"


def test_external_data_travels_through_every_command(cli, tmp_path):
    net = nets.Net()
    model = net.model(net.linear(net.Relu(net.linear(net.input("x", [1, 128]), 128, 128)), 128, 64))
    feeds = nets.feeds_for(model)
    (tmp_path / "in").mkdir()
    source = with_external_data(model, tmp_path / "in" / "m.onnx")
    cli("preprocess in/m.onnx -o pre.onnx")
    cli("calibrate pre.onnx --random 64 -o m.calib")
    cli("quantize-static pre.onnx --calibration m.calib -o static.onnx")
    cli("quantize-dynamic in/m.onnx -o dynamic.onnx")
    cli("compare in/m.onnx static.onnx --random 2 --layers")
    cli("bench in/m.onnx static.onnx --runs 2")
    assert cli("inspect static.onnx --json").json["parameters"] == 128 * 192
    for name in ("pre", "static", "dynamic"):
        assert len(list(tmp_path.glob(f"{name}.onnx.*.data"))) == 1
        assert oracles.sqnr(source, tmp_path / f"{name}.onnx", feeds) > 25
