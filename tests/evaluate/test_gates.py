"""No gate passes on evidence that is missing, non-finite or of another output."""

from pathlib import Path

import nets
import numpy as np
import pytest
from nets import passing_on

import quantkit

ROWS = [{"x": row[None]} for row in np.random.default_rng(0).standard_normal((40, 8), "f") * 4]


def missed(*models, **options):
    with pytest.raises(quantkit.GateError) as caught:
        quantkit.compare(*models, **{"data": ROWS} | options)
    return caught.value.report


@pytest.mark.parametrize("gate", [{"min_sqnr": -100}, {"min_agreement": 0}, {"max_kl": 1e6}])
@pytest.mark.parametrize(
    "change", [lambda net, x: net.Log(x), lambda net, x: net.Exp(net.Mul(x, 100.0))], ids=["nan", "inf"]
)
def test_a_float_output_that_is_not_finite_meets_no_gate(change, gate):
    model = passing_on([1, 8], change)
    report = missed(model, model, **gate)
    assert report["check"]["sqnr_db"] is None and report["gates"][0]["value"] is None
    assert report["warnings"][0].startswith("sample 0: the float model's output 'y'") and "NaN" in report["error"]


def test_a_new_nan_fails_a_gate_that_its_top_class_would_meet():
    broken = passing_on([1, 8], lambda net, x: net.Add(x, net.Mul(net.Log(x), 0.0)))
    assert missed(passing_on([1, 8]), broken, min_agreement=0)["ruined"]


def test_a_mask_in_an_output_must_be_kept():
    masked = passing_on([1, 8], lambda net, x: net.Add(x, [-np.inf] * 4 + [0.0] * 4))
    assert quantkit.compare(masked, masked, data=ROWS, min_sqnr=100).report["check"]["sqnr_db"] == 200
    missed(masked, passing_on([1, 8]), min_sqnr=20)


def test_an_output_with_no_value_is_no_evidence():
    empty = passing_on([1, 8], lambda net, x: net.Slice(x, [0], [0], [1]))
    assert "cannot be measured" in missed(empty, empty, min_sqnr=0)["error"]


@pytest.mark.parametrize("second", ["ArgMax", "NonZero"])
def test_a_healthy_output_does_not_hide_one_that_does_not_match(second):
    def with_sign(sign):
        net = nets.Net()
        x = net.input("x", [1, 8])
        signed = net.Mul(x, sign)
        net.ArgMax(signed, axis=1, out="z") if second == "ArgMax" else net.NonZero(net.Relu(signed), out="z")
        return net.model(net.Identity(x, out="y"), nets.info("z", dtype=nets.INT64))

    assert "'z'" in missed(with_sign(1.0), with_sign(-1.0), min_sqnr=20)["error"]
    assert quantkit.compare(with_sign(1.0), with_sign(1.0), data=ROWS, min_sqnr=20).report["gates"][0]["passed"]


def test_kl_is_that_of_a_naive_softmax():
    cooled = passing_on([1, 8], lambda net, x: net.Mul(x, 0.5))
    p, q = (
        np.exp(each) / np.exp(each).sum(1, keepdims=True)
        for scale in (1, 0.5)
        for each in [scale * np.vstack([row["x"] for row in ROWS])]
    )
    kl = float((p * np.log(p / q)).sum(1).mean())
    assert missed(passing_on([1, 8]), cooled, max_kl=0.99 * kl)["gates"][0]["value"] == pytest.approx(kl, rel=1e-4)
    quantkit.compare(passing_on([1, 8]), cooled, data=ROWS, max_kl=1.01 * kl)


def test_the_drop_of_a_users_metric_gates_a_quantize_command(cli, project):
    Path("mine.py").write_text(
        "import numpy as np\n"
        "def samples():\n    return [{'x': row} for row in np.load('samples.npy')]\n"
        "def exactness(results):\n    return -1e6 * np.std([outputs['y'].sum() for _, outputs in results]) % 100\n"
    )
    line = "quantize-dynamic model.onnx -o q.onnx --eval-reader mine.py:samples --metric mine.py:exactness --json"
    report = cli(f"{line} --max-drop 100").json
    drop = report["metrics"]["float"]["exactness"] - report["metrics"]["quantized"]["exactness"]
    assert drop != 0 and report["gates"][0]["value"] == pytest.approx(drop) and report["check"]["samples"] == 20


@pytest.mark.parametrize(
    ("options", "message"), [({"max_drop": 1}, "--labels"), ({"max_kl": 1, "task": "embed"}, "probabilities")]
)
def test_a_gate_that_could_never_be_measured_is_wrong_usage(options, message):
    with pytest.raises(quantkit.UsageError, match=message):
        quantkit.compare(passing_on([1, 8]), passing_on([1, 8]), data=ROWS, **options)


def test_a_figure_says_what_it_rests_on():
    model = nets.classifier()
    feeds = nets.feeds_for(model, 15)
    assert quantkit.quantize_static(model, data=feeds).report["check"]["fitted_on"]
    gated = quantkit.quantize_static(model, data=feeds, min_sqnr=10).report
    assert not gated["check"]["fitted_on"] and "rests on 3 samples" in gated["warnings"][0]


def test_both_models_draw_the_same_random_numbers():
    net = nets.Net()
    x = net.linear(net.input("x", [1, 8]), 8, 8)
    model = net.model(net.Add(x, net.RandomNormalLike(x, scale=30.0)))
    assert quantkit.quantize_static(model, data=ROWS, min_sqnr=35).report["ruined"] == []


@pytest.mark.parametrize("function", [quantkit.quantize_static, quantkit.calibrate])
@pytest.mark.parametrize("value", [np.inf, -np.inf, 3e38])
def test_a_sample_that_no_grid_can_hold_is_named(function, value):
    model = nets.chain(2)
    feeds = nets.feeds_for(model)
    feeds[5]["x"][0, 2] = value
    with pytest.raises(quantkit.QuantkitError, match=r"^sample 5: the data for 'x'"):
        function(model, data=feeds)
