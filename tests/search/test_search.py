"""Repair, the search, and saved plans."""

import json
from pathlib import Path
from types import SimpleNamespace

import nets
import numpy as np
import onnx
import oracles
import pytest

import quantkit
from quantkit.algorithms.mixed_precision.node_times import NodeTimes, node_times
from quantkit.backend.context import open_context
from quantkit.backend.plan.scheme import choose_scheme
from quantkit.backend.plan.selection import Selection
from quantkit.evaluate.latency import time_in_turns
from quantkit.graph.load import load
from quantkit.runtime.providers import Runtime


def fragile():
    """A stem whose large, smooth output a high-pass depthwise layer nearly cancels; then much ordinary work."""
    net = nets.Net()
    x = net.Conv(net.input("x", [1, 2, 12, 12]), net.weights(8, 2, 1, 1), np.full(8, 300.0), name="stem")
    x = net.Conv(x, np.tile([[[[1.0, -1.0]]]], (8, 1, 1, 1)), group=8, name="edges")
    for index, inputs in enumerate((8, 48, 48, 48)):
        x = net.Relu(net.conv(x, inputs, 48, name=f"body{index}"))
    return net.model(x)


MODEL = fragile()
FEEDS, UNSEEN = nets.feeds_for(MODEL, 20), nets.feeds_for(MODEL, seed=1)


def modes(result):
    return {node["name"]: node["mode"] for node in result.report["nodes"] if node["mode"] != "integer"}


def test_repair_finds_the_one_fragile_tensor_and_is_repeatable():
    plain, repaired, again = (
        quantkit.quantize_static(MODEL, data=FEEDS, skip=skip, force=True) for skip in (["repair"], [], [])
    )
    assert (
        modes(plain) == {}
        and modes(repaired) == {"stem": "stored", "edges": "stored"}
        and repaired.model == again.model
    )
    assert oracles.sqnr(MODEL, repaired.model, UNSEEN) > oracles.sqnr(MODEL, plain.model, UNSEEN) + 10
    assert repaired.report["repair"]["estimated_slowdown_percent"] <= 10


def test_on_an_npu_the_cure_is_16_bits():
    result = quantkit.quantize_static(MODEL, data=FEEDS, target="qnn")
    assert modes(result) == {} and any(each.dtype == np.uint16 for each in oracles.constants(result.model).values())
    assert oracles.sqnr(MODEL, result.model, UNSEEN, simulated=True) > 20


def test_a_healthy_model_and_included_nodes_are_left_alone():
    healthy = nets.classifier()
    assert quantkit.quantize_static(healthy, data=nets.feeds_for(healthy)).report["repair"] is None
    assert modes(quantkit.quantize_static(MODEL, data=FEEDS, include=["*"], force=True)) == {}


@pytest.mark.parametrize(("line", "gate"), [("quantize-static", 34), ("quantize-dynamic --op-types Conv", 30)])
def test_a_search_meets_its_gate_and_its_plan_gives_the_same_bytes(cli, line, gate):
    onnx.save(MODEL, "m.onnx")
    np.save("x.npy", np.concatenate([feed["x"] for feed in FEEDS]))
    line = f"{line} m.onnx --data x.npy --min-sqnr {gate}"
    report = cli(f"{line} -o found.onnx --search --save-plan plan.json --json").json
    assert [each["meets_gates"] for each in report["search"] if each["chosen"]] == [True] and not report["search"][0][
        "meets_gates"
    ]
    assert oracles.sqnr(MODEL, "found.onnx", UNSEEN) > gate - 1.5
    cli(f"{line} -o again.onnx --plan plan.json")
    assert Path("found.onnx").read_bytes() == Path("again.onnx").read_bytes()


def test_a_search_that_cannot_meet_its_gate_says_how_close_it_came():
    net = nets.Net()
    model = net.model(net.linear(net.Gather(net.weights(200, 8), net.input("ids", [1, 4], nets.INT64)), 8, 8))
    with pytest.raises(quantkit.GateError, match=r"SQNR is [\d.]+ dB.*closest"):
        quantkit.quantize_static(model, data=nets.feeds_for(model), min_sqnr=150, search=True, force=True)


def test_a_plan_of_version_1_is_followed_and_checked(cli, project):
    fixtures = Path(__file__).parents[1] / "fixtures"
    plan = json.loads((fixtures / "v1.plan.json").read_text())
    line = f"quantize-static {fixtures / 'v1.onnx'} --random 4 -o q.onnx --json --plan"
    assert [node["mode"] for node in cli(line, fixtures / "v1.plan.json").json["nodes"]] == ["stored", "integer"]
    for change, message in (
        ({"nodes": {"absent": "float"}}, "no node"),
        ({"version": 3}, "Upgrade"),
        ({"fingerprint": "0"}, "another model"),
        ({"nodes": dict.fromkeys(plan["nodes"], "int3")}, "Choose from"),
    ):
        Path("plan.json").write_text(json.dumps(plan | change))
        assert message in cli(line, "plan.json", code=1).err


def test_a_whole_budget_can_free_more_than_half_of_the_layers():
    report = quantkit.quantize_static(MODEL, data=FEEDS, min_sqnr=36.5, max_float=100, skip=["repair"]).report
    freed = [node for node in report["nodes"] if node["mode"] == "float"]
    assert len(freed) > 3 and {node["reason"] for node in freed} == {"chosen by --max-float"}


def test_a_slower_model_is_never_silent(monkeypatch):
    monkeypatch.setattr(
        "quantkit.evaluate.speed.time_in_turns", lambda models, runs, warmup: np.tile([2.0, 4.0], (runs, 1))
    )
    report = quantkit.quantize_dynamic(nets.classifier()).report
    assert report["speed"]["speedup"] == 0.5 and "slower" in report["warnings"][0]


@pytest.mark.parametrize(("settled_ms", "warned"), [(2.2, True), (2.0, False)])
def test_a_noisy_timing_is_repeated_before_it_warns(monkeypatch, settled_ms, warned):
    timings = iter([[2.0], [1.6, 1.7, 2.2, 2.8, 2.9], [settled_ms]])
    monkeypatch.setattr(
        "quantkit.evaluate.speed.time_in_turns",
        lambda models, runs, warmup: np.column_stack([np.full(runs, 2.0), np.resize(next(timings), runs)]),
    )
    report = quantkit.quantize_dynamic(nets.classifier()).report
    assert report["speed"]["speedup"] == pytest.approx(2 / settled_ms, abs=0.01)
    assert any("slower" in warning for warning in report["warnings"]) == warned


def test_prelus_between_convolutions_stay_on_integers():
    net = nets.Net()
    x = net.PRelu(net.conv(net.input("x", [1, 8, 8, 8]), 8, 8), net.rng.uniform(-0.3, 0.9, (8, 1, 1)))
    model = net.model(net.conv(x, 8, 8))
    result = quantkit.quantize_static(model, data=nets.feeds_for(model, 16)).model
    assert (
        oracles.kernels(result)["QuantizeLinear"] == 1
        and oracles.sqnr(model, result, nets.feeds_for(model, seed=1)) > 28
    )


def test_a_search_returns_to_float_what_is_slower_on_integers(monkeypatch):
    """The clock is a fake, on which only the layer named `slow` loses."""
    net = nets.Net()
    x = net.Softsign(net.conv(net.input("x", [1, 8, 8, 8]), 8, 8, name="slow"))
    model = net.model(net.conv(x, 8, 8, name="fast"))
    times = NodeTimes({"slow": 1, "fast": 4}, {"slow": 3, "fast": 1}, 4)
    # Each model is timed for one turn, and then for more.
    milliseconds = iter([2.5, 2.5, 1.2, 1.2])
    monkeypatch.setattr("quantkit.search.layers.node_times", lambda *given: times)
    monkeypatch.setattr(
        "quantkit.evaluate.speed.time_in_turns",
        lambda models, runs, warmup: np.full_like(time_in_turns(models, runs, warmup), [3.0, next(milliseconds)]),
    )
    result = quantkit.quantize_static(model, data=nets.feeds_for(model, 40), min_sqnr=10, search=True)
    assert modes(result) == {"slow": "stored"}


def test_the_profile_is_booked_to_the_models_own_layers():
    context = open_context(load(nets.classifier()), choose_scheme("qdq", {}), Selection(), Runtime())
    feeds = nets.feeds_for(nets.classifier())
    built = SimpleNamespace(model=load(quantkit.quantize_static(nets.classifier(), data=feeds).model).model)
    times = node_times(context, context.plan(), built, feeds[0])
    assert {"stem", "block.0", "depthwise", "head"} <= times.floats.keys() & times.integers.keys()
