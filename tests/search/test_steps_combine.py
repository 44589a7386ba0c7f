"""The accuracy steps combine, obey a plan, and draw on all of the data."""

import json

import nets
import numpy as np
import onnx
import oracles
import pytest
from decoders import Decoder
from test_search import FEEDS, MODEL

import quantkit
from quantkit.calibration.rows import collect_rows
from quantkit.core.types import Sample
from quantkit.data.dataset import Dataset
from quantkit.graph.load import load
from quantkit.runtime.providers import Runtime


def test_a_model_without_weights_is_quantized():
    net = nets.Net()
    model = net.model(net.Add(net.input("a", [4, 2]), net.input("b", [4, 2])), opset=13)
    result = quantkit.quantize_static(model, random=10, quant_format="qoperator").model
    assert oracles.operators(result)["QLinearAdd"] == 1 and oracles.sqnr(model, result, nets.feeds_for(model)) > 20


@pytest.mark.parametrize(
    "more", [{"max_float": 0}, {"search": True, "max_float": 5}, {"search": True, "effort": "high"}]
)
def test_an_option_that_adds_a_step_keeps_the_repair(more, tmp_path):
    options = {"data": FEEDS, "min_sqnr": 20}
    found = quantkit.quantize_static(MODEL, **options, **more, save_plan=tmp_path / "plan.json")
    assert found.report["repair"] and bool(found.report["high_effort"]) == ("effort" in more)
    again = quantkit.quantize_static(MODEL, **options, effort=more.get("effort"), plan=tmp_path / "plan.json")
    assert again.model == found.model


@pytest.mark.parametrize("word", ["dynamic", "per-token"])
def test_smoothing_obeys_a_plan(word, tmp_path):
    model, path = Decoder(blocks=1).model(), tmp_path / "plan.json"
    options = {"random": 4, "skip": ["fuse"]}
    quantkit.quantize_dynamic(model, save_plan=path, **options)
    plan = json.loads(path.read_text())
    plan["nodes"] = {name: word for name in plan["nodes"] if "matmul" in name}
    path.write_text(json.dumps(plan))
    result = quantkit.quantize_dynamic(model, plan=path, **options).model
    scaled = sum("_by_token" in node.name for node in result.graph.node if node.op_type == "Div")
    assert scaled == (5 if word == "per-token" else 0)


def test_rows_come_evenly_from_every_sample():
    source = load(nets.passing_on([1, "tokens", 2])).model
    samples = [Sample(index, ("",), {"x": np.full((1, 256, 2), index + 1, "f")}.copy) for index in range(128)]
    rows = collect_rows(source, source.graph.outputs, Dataset(samples), [], Runtime(), "")["y"]()
    for some in (rows, rows.subsample(1024)):
        assert np.ptp(np.unique(some.values[:, 0], return_counts=True)[1]) <= 3
        assert len(np.unique(some.values)) == 128


def test_a_search_does_not_stop_at_a_model_that_meets_its_gate_by_less_than_the_spread():
    def report(gate, **options):
        return quantkit.quantize_static(MODEL, data=FEEDS, min_sqnr=gate, **options).report

    [default] = report(0)["gates"]
    gate = default["value"] - default["spread"] / 10
    found = report(gate, search=True)
    assert not found["search"][0]["meets_gates"] and found["gates"][0]["value"] > gate + found["gates"][0]["spread"]


def test_any_model_keeps_its_most_sensitive_layers_at_eight_bits():
    net = nets.Net()
    x = net.input("x", [1, 16, 32])
    for _ in range(12):
        x = net.Add(x, net.Tanh(net.linear(x, 32, 32)))
    model = net.model(x)
    result = quantkit.quantize_dynamic(model, data=nets.feeds_for(model), weight_only=True, weight_type="int4")
    # A sixth of twelve equal layers.
    assert [node["mode"] for node in result.report["nodes"]].count("dynamic") == 2
    onnx.checker.check_model(result.model)
