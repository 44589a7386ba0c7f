"""--weight-type float16, judged by ONNX's reference evaluator, whose every result is a real numpy float16."""

import json
from pathlib import Path

import awkward
import nets
import numpy as np
import onnx
import oracles
import pytest
from llama import Llama, logits_of
from nets import FLOAT, INT64, Net, info
from onnx import TensorProto, numpy_helper
from onnx.reference import ReferenceEvaluator

import quantkit
from quantkit.backend.plan.precision import Reason

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
HALF = TensorProto.FLOAT16


def halved(model, **options):
    return quantkit.quantize_dynamic(model, weight_type="float16", **options)


def naively_halved(model):
    """Every constant and every node is of float16, between Casts at the ends."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    graph = model.graph
    for tensor in graph.initializer:
        if tensor.data_type == FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype("e"), tensor.name))
    ends = {value.name for value in (*graph.input, *graph.output) if value.type.tensor_type.elem_type == FLOAT}
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"{name}16" if name in ends else name for name in names]
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i == FLOAT:
                attribute.i = HALF
    for value in graph.input:
        if value.name in ends:
            graph.node.insert(0, onnx.helper.make_node("Cast", [value.name], [f"{value.name}16"], to=HALF))
    for value in graph.output:
        graph.node.append(onnx.helper.make_node("Cast", [f"{value.name}16"], [value.name], to=FLOAT))
    return model


def real_sqnr(original, narrow, feeds):
    evaluator = ReferenceEvaluator(narrow)
    actual = np.concatenate([evaluator.run(None, feed)[0].ravel() for feed in feeds]).astype(np.float64)
    return oracles.decibels(oracles.run(original, feeds), actual) if np.isfinite(actual).all() else -np.inf


def between_layers(middle, gain=1.0):
    net = Net()
    x = net.MatMul(net.input("x", ["batch", 6, 32]), gain * net.weights(32, 32))
    return net.model(net.MatMul(middle(net, x), net.weights(32, 32), out="y"))


def rms_norm(net, x, epsilon=1e-6):
    mean = net.ReduceMean(net.Pow(x, 2.0), axes=[-1])
    return net.Mul(net.Mul(x, net.Div(1.0, net.Sqrt(net.Add(mean, epsilon)))), np.linspace(1, 2, 32))


def layer_norm(net, x):
    centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
    return net.Div(centred, net.Sqrt(net.Add(net.ReduceMean(net.Mul(centred, centred), axes=[-1]), 1e-3)))


def written_softmax(net, x):
    powers = net.Exp(x)
    return net.Div(powers, net.ReduceSum(powers, np.array([-1])))


def wholly_masked_row(net, x):
    mask = np.zeros((6, 32), "f")
    mask[0] = mask[:, 5] = np.finfo("f").min
    return net.Softmax(net.Add(x, mask))


def angles(net, x):
    positions = net.Cast(net.Add(net.Shape(x, end=1), np.arange(5001, 5033)), to=FLOAT)
    return net.Mul(x, net.Cos(net.Mul(positions, np.linspace(0.5, 1, 32))))


def tiny_weights(net, x):
    return net.Mul(net.Relu(net.MatMul(x, 1e-7 * net.weights(32, 32))), 1e4)


def large_weights(net, x):
    return net.Tanh(net.MatMul(x, 1e6 * net.weights(32, 32)))


def rectified_logarithm(net, x):
    return net.Log(net.Add(net.Relu(x), 1e-12))


HAZARDS = [
    (rms_norm, 400, Reason.STEEP),
    (lambda net, x: rms_norm(net, x, 1e-12), 2e-4, Reason.STEEP),
    (layer_norm, 400, Reason.STEEP),
    (written_softmax, 6, Reason.STEEP),
    (rectified_logarithm, 1, Reason.STEEP),
    (wholly_masked_row, 1, Reason.LARGE_CONSTANT),
    (angles, 1, Reason.NEEDS_DIGITS),
    (tiny_weights, 100, Reason.TINY_CONSTANT),
    (large_weights, 1e-3, Reason.LARGE_CONSTANT),
]


@pytest.mark.parametrize(("middle", "gain", "reason"), HAZARDS)
def test_the_graph_alone_shows_what_needs_float32(middle, gain, reason, monkeypatch):
    monkeypatch.setattr("quantkit.algorithms.float16_peaks._peaks", lambda *arguments: {})
    model = between_layers(middle, gain)
    feeds = nets.feeds_for(model, 2)
    result = halved(model)
    assert real_sqnr(model, naively_halved(model), feeds) < 25
    assert real_sqnr(model, result.model, feeds) > 40
    assert reason.value in result.report["float32_nodes"]
    assert [node["mode"] for node in result.report["nodes"]][-1] == "float16"
    assert oracles.operators(result.model)["Cast"] <= 4


def overflowing(gain=1.0):
    """Nothing but the size of its input says that this model overflows."""
    net = Net()
    x = net.MatMul(net.input("x", ["batch", 32]), gain * 300 * net.weights(32, 32), name="first")
    x = net.Tanh(net.MatMul(net.Relu(x), net.weights(32, 32) / (gain * 1e5) * 300, name="second"))
    return net.model(net.MatMul(x, net.weights(32, 32), name="third", out="y"))


def scaled(feeds, factor):
    return [{name: array * np.float32(factor) for name, array in feed.items()} for feed in feeds]


@pytest.mark.parametrize("command", [quantkit.quantize, quantkit.quantize_static, quantkit.quantize_dynamic])
def test_samples_show_an_overflow_with_room_to_spare(command):
    model = overflowing()
    feeds = nets.feeds_for(model)
    result = command(model, weight_type="float16", data=scaled(feeds, 30))
    assert [node["mode"] for node in result.report["nodes"]] == ["float", "float", "float16"]
    assert real_sqnr(model, result.model, scaled(feeds, 300)) > 45
    assert real_sqnr(model, halved(model).model, scaled(feeds, 300)) == -np.inf


def test_a_generated_input_shows_an_overflow_where_there_is_no_data():
    net = Net()
    x = net.MatMul(net.input("x", ["batch", 32]), 1000 * net.weights(32, 32))
    x = net.Softsign(net.MatMul(x, 1000 * net.weights(32, 32)))
    model = net.model(net.MatMul(x, net.weights(32, 32), out="y"))
    feeds = nets.feeds_for(model)
    assert real_sqnr(model, naively_halved(model), feeds) == -np.inf
    assert real_sqnr(model, halved(model).model, feeds) > 45


def test_the_check_sees_an_overflow_that_the_cpu_provider_hides(cli):
    model = between_layers(lambda net, x: net.Softsign(net.Mul(x, 100.0)), gain=1000)
    feeds = nets.feeds_for(model)
    narrow = naively_halved(model)
    assert real_sqnr(model, narrow, feeds) == -np.inf
    onnx.save(model, "float.onnx")
    onnx.save(narrow, "narrow.onnx")
    np.save("x.npy", np.concatenate([feed["x"] for feed in feeds]))
    outcome = cli("compare float.onnx narrow.onnx --data x.npy --min-sqnr 20", code=3)
    assert "float16 rounded as on a GPU" in " ".join(outcome.out.split())
    assert "ruined" in outcome.err


def test_the_check_rounds_between_nodes_as_real_float16_does():
    model = between_layers(lambda net, x: net.Sub(net.Abs(net.Add(x, 100.0)), 100.0))
    feeds = nets.feeds_for(model)
    result = halved(model, eval_data=feeds)
    expected = real_sqnr(model, result.model, feeds)
    assert expected < 40
    assert result.report["check"]["sqnr_db"] == pytest.approx(expected, abs=1)
    assert result.report["check"]["rounds_float16"] and result.report["speed"] is None


def test_a_plain_network_is_halved_between_two_casts():
    model = nets.classifier()
    result = halved(model).model
    assert oracles.operators(result)["Cast"] == 2
    assert {array.dtype.name for array in oracles.constants(result).values()} == {"float16"}


@pytest.mark.parametrize("name", sorted(set(awkward.KINDS) - {"partly_quantized"}))
def test_awkward_models_keep_their_interface_and_their_outputs(name):
    model = awkward.KINDS[name]()
    feeds = nets.feeds_for(model, 2)
    result = halved(model, data=feeds)
    oracles.assert_sound(model, result.model)
    assert oracles.sqnr(model, result.model, feeds) > 45
    assert result.report["check"]["sqnr_db"] > 45
    assert any(array.dtype == np.float16 for array in oracles.constants(result.model).values())


@pytest.mark.parametrize("mask", ["added", "guarded", "filled"])
def test_a_decoder_runs_padded_through_its_cache(mask, tmp_path):
    folder = Llama(mask=mask).save(tmp_path / "lm")
    result = quantkit.quantize_dynamic(folder, tmp_path / "out", weight_type="float16", limit=2)
    sessions = [oracles.session(path / "model.onnx") for path in (folder, tmp_path / "out")]
    assert oracles.decibels(*(logits_of(session, [0, 3], [5, 1, 1]) for session in sessions)) > 45
    assert result.report["check"]["agreement"]["kl"] < 1e-4
    assert "float16 weights and activations" in (tmp_path / "out/README.md").read_text()


def test_a_query_that_sees_no_token_gets_what_float32_gives_it():
    net = Net()
    x = net.input("x", [1, 6, 32])
    hidden = net.Cast(net.input("hidden", [1, 1, 6, 6], INT64), to=FLOAT)
    mask = net.Mul(hidden, np.finfo("f").min)
    operands = [net.MatMul(x, net.weights(32, 32)) for _ in range(3)]
    context = net.MultiHeadAttention(*operands, "", "", mask, num_heads=2, name="attention", **awkward.MS)
    model = net.model(info(net.MatMul(context, net.weights(32, 32), out="y"), [1, 6, 32]))
    feeds = nets.feeds_for(model, 2)
    for feed in feeds:
        feed["hidden"][0, 0, :2] = 1
    result = halved(model, data=feeds)
    assert not any("attention" in names for names in result.report["float32_nodes"].values())
    assert result.report["check"]["sqnr_db"] > 50
    assert oracles.sqnr(model, result.model, feeds) > 50


def test_an_excluded_layer_stays_in_float32_and_a_plan_repeats_that(cli):
    onnx.save(nets.classifier(), "model.onnx")
    line = "quantize-dynamic model.onnx --weight-type float16"
    outcome = cli(f"{line} -o first.onnx --exclude head --save-plan plan.json --verbose")
    assert "head: excluded by --exclude" in outcome.out
    assert json.loads(Path("plan.json").read_text())["nodes"]["head"] == "float"
    cli(f"{line} -o second.onnx --plan plan.json")
    first, second = (onnx.load(name) for name in ("first.onnx", "second.onnx"))
    assert first.graph == second.graph
    assert [array.shape for array in oracles.constants(first).values() if array.dtype == "f"] == [(10, 16), (10,)]
    modes = {node["name"]: node["mode"] for node in cli(f"{line} --dry-run --exclude head --json").json["nodes"]}
    assert (modes["head"], modes["depthwise"]) == ("float", "float16")
    assert "float16" in cli("inspect first.onnx --target tensorrt --json").json["bytes_by_type"]


def test_quantize_holds_float16_to_its_gates_and_not_to_the_speed_of_a_cpu(cli):
    onnx.save(nets.classifier(), "model.onnx")
    np.save("x.npy", np.random.default_rng(0).standard_normal((10, 3, 16, 16), "f"))
    line = "quantize model.onnx -o out.onnx --weight-type float16 --data x.npy"
    assert "--exclude" in cli(f"{line} --min-sqnr 100", code=3).err
    assert "cannot be timed" in cli(f"{line} --min-speedup 1", code=3).err
    assert cli(f"{line} --min-sqnr 45 --json --html page.html").json["format"] == "float16"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--weight-type float16 --target qnn", "cannot run a float16 model"),
        ("--weight-type float16 --per-tensor", "--per-tensor is for integers"),
        ("--weight-type float16 --method mse", "--method is for integers"),
        ("--weight-type float16 --effort high", "--effort high fits integer weights"),
        ("--weight-type float16 --search --min-sqnr 40", "--search chooses among integer"),
        ("--weight-type float16 --activation-type int8", "Leave --activation-type out"),
        ("--activation-type float16", "is for the GPU targets"),
    ],
)
def test_options_that_float16_has_no_use_for_are_refused(cli, flags, cause):
    onnx.save(nets.classifier(), "model.onnx")
    for command in ("quantize", "quantize-static"):
        assert cause in " ".join(cli(f"{command} model.onnx -o out.onnx --random 2 {flags}", code=2).err.split())
