"""`quantkit quantize`. The clock is a fake that gives each scheme a speed; all else is real."""

import json
from pathlib import Path

import nets
import numpy as np
import onnx
import oracles
import pytest
import streams
from decoders import save_language_model, save_texts

import quantkit
from quantkit.core.modes import Mode
from quantkit.report.verdict import Check, Clock, Gate, GateName, Sides, Speed, Verdict
from quantkit.search.margins import margins_of
from quantkit.workloads.race import Lap, race

CNN = nets.classifier()
FEEDS = nets.feeds_for(CNN, 20)
FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def speeds(monkeypatch):
    """Map a mode, or a part and a mode, to the speed of its layers. A part's time is the mean over its layers."""
    table = {Mode.INTEGER: 3.0, Mode.DYNAMIC: 2.0, Mode.BLOCKS: 1.2}

    def lap_of(open_part):
        part_ms = {}
        for name, part in open_part.__wrapped__.__self__.parts.items():
            modes = [each.precision.mode for each in part.built.placements.values() if each.precision.weights]
            times = [1 / table.get((name, mode), table.get(mode, 1.0)) for mode in modes]
            part_ms[name] = Sides(1.0, float(np.mean(times or 1.0)))
        total = sum(times.quantized for times in part_ms.values())
        speedup = len(part_ms) / total
        speed = Speed(speedup, (speedup, speedup), Sides(len(part_ms), total), Clock.CPU, "one run")
        slower = [name for name, times in part_ms.items() if len(part_ms) > 1 and times.quantized > 1.05]
        return Lap(speed, part_ms, slower)

    def fake_race(workload, samples, open_float, entrants, seconds):
        return [lap_of(entrant) for entrant in entrants]

    monkeypatch.setattr("quantkit.search.trials.race", fake_race)
    monkeypatch.setattr("quantkit.workloads.race.race", fake_race)
    return table


def chosen(report):
    [row] = [row for row in report["search"] if row["chosen"]]
    return row


def assert_replays(model, tmp_path, **options):
    """Return the result of a choice, once its plan has given the same bytes."""
    found = quantkit.quantize(model, save_plan=tmp_path / "plan.json", **options)
    gates = ("min_sqnr", "max_size")
    again = quantkit.quantize(
        model, plan=tmp_path / "plan.json", **{k: v for k, v in options.items() if k not in gates}
    )
    assert again.model.SerializeToString() == found.model.SerializeToString()
    assert again.report["speed"] is None and again.report["choice"]["by"] == "plan"
    return found


def test_the_fastest_scheme_is_chosen_on_held_out_samples(speeds, tmp_path):
    found = assert_replays(CNN, tmp_path, data=FEEDS)
    report = found.report
    assert chosen(report)["scheme"] == "calibrated scales" and report["choice"]["default_gate"] == "--min-sqnr 26"
    assert (report["samples"], report["check"]["samples"], report["check"]["fitted_on"]) == (16, 4, False)
    assert oracles.kernels(found.model)["QLinearConv"] and report["speed"]["speedup"] == chosen(report)["speedup"]


def test_a_scheme_that_is_slower_than_float_is_passed_over(speeds, tmp_path):
    speeds.update({Mode.INTEGER: 0.5, Mode.DYNAMIC: 0.5})
    found = assert_replays(CNN, tmp_path, data=FEEDS)
    assert chosen(found.report)["scheme"] == "weights only" and found.report["search"][0]["outcome"] == "too slow"
    assert oracles.narrow_share(found.model) == 1 and oracles.sqnr(CNN, found.model, nets.feeds_for(CNN, seed=1)) > 30


def test_nothing_slower_than_float_is_written_unless_size_asks_for_it(speeds, tmp_path):
    speeds[Mode.BLOCKS] = 0.5
    model = streams.part(0)
    with pytest.raises(quantkit.GateError, match=r"0\.50 times float's speed.*--max-size"):
        quantkit.quantize(model, tmp_path / "q.onnx", weight_only=True)
    assert not (tmp_path / "q.onnx").exists()
    report = quantkit.quantize(model, tmp_path / "q.onnx", weight_only=True, max_size="1MB").report
    assert report["gates"][0]["passed"] and "slower than float" in report["warnings"][0]


def wide():
    net = nets.Net()
    x = net.input("x", [1, 8, 256])
    for _ in range(4):
        x = net.Add(x, net.Tanh(net.linear(x, 256, 256)))
    return net.model(x)


def test_a_size_gate_reaches_for_four_bits_only_where_eight_do_not_fit(speeds, tmp_path):
    model = wide()
    options = {"data": nets.feeds_for(model, 10)}
    assert quantkit.quantize(model, max_size="30%", **options).report["weight_type"] == "int8"
    found = assert_replays(model, tmp_path, max_size="22%", **options)
    assert found.report["weight_type"] == "int4" and found.model.ByteSize() <= 0.22 * model.ByteSize()
    with pytest.raises(quantkit.GateError, match=r"past --max-size 1\.0kB.*larger --max-size"):
        quantkit.quantize(model, max_size=1000, **options)


@pytest.mark.parametrize("size", ["0.25", "-1MB", "0%", "30 parsecs", True])
def test_a_size_that_makes_no_sense_is_refused(size):
    with pytest.raises(quantkit.UsageError, match="such as 30MB"):
        quantkit.quantize(CNN, max_size=size)


def test_a_speed_gate_is_met_missed_or_not_measurable(speeds):
    assert quantkit.quantize(CNN, data=FEEDS, min_speedup=2).report["gates"][0]["passed"]
    with pytest.raises(quantkit.GateError, match="short of --min-speedup 4"):
        quantkit.quantize(CNN, data=FEEDS, min_speedup=4)
    with pytest.raises(quantkit.GateError, match="cannot be timed on this machine"):
        quantkit.quantize(CNN, data=FEEDS, min_speedup=1, target="tensorrt")


def test_a_gate_is_met_on_new_samples_by_refining_the_fastest_scheme(speeds, tmp_path):
    # About one sample in fifty is far out of the others' range, so fewer could not show what it costs.
    feeds = nets.feeds_for(CNN, 150)
    first = quantkit.quantize(CNN, data=feeds, method="auto").report["check"]["sqnr_db"]
    found = assert_replays(CNN, tmp_path, data=feeds, min_sqnr=first + 3)
    assert chosen(found.report)["scheme"] == "calibrated scales" and not found.report["search"][0]["meets_gates"]
    assert oracles.sqnr(CNN, found.model, nets.feeds_for(CNN, 50, seed=1)) > first + 3


@pytest.mark.parametrize("gate", ["", "--min-sqnr 10"])
def test_a_table_from_fewer_samples_than_the_check_says_so(speeds, cli, gate):
    onnx.save(CNN, "m.onnx")
    np.save("x.npy", np.concatenate([next(iter(feed.values())) for feed in nets.feeds_for(CNN, 30)]))
    printed = cli(f"quantize m.onnx -o q.onnx --data x.npy --eval-data x.npy {gate}").out
    assert ("compared on 24 of the 30 samples" in printed) == (not gate)


def test_a_model_with_no_integer_kernel_is_not_said_to_have_integer_activations(cli):
    net = nets.Net()
    onnx.save(net.model(net.conv(net.input("x", [1, 16, 8, 8]), 16, 16)), "m.onnx")
    assert "float kernels for cpu, int8 weights, float activations" in cli("quantize-dynamic m.onnx -o q.onnx").out


def test_with_no_data_no_accuracy_is_claimed(speeds, cli):
    onnx.save(nets.encoder(), "m.onnx")
    printed = cli("quantize m.onnx -o q.onnx --markdown").out
    assert "| run-time scales |" in printed and "not measured" in printed and " dB" not in printed


@pytest.mark.parametrize(
    ("target", "data"), [("tensorrt", FEEDS), ("tensorrt", None), ("qnn", FEEDS), ("openvino", FEEDS)]
)
def test_a_target_that_cannot_be_timed_is_chosen_for_by_rule(target, data, tmp_path):
    report = assert_replays(CNN, tmp_path, data=data, target=target).report
    assert report["choice"]["by"] == "rule" and "cannot be timed" in report["choice"]["verdict"]
    assert chosen(report)["speedup"] is None and report["format"] == ("qdq" if data else "stored")


@pytest.mark.parametrize(
    ("options", "form"),
    [({"method": "minmax"}, "qdq"), ({"quant_format": "qoperator"}, "qoperator"), ({"block_size": 16}, "weight-only")],
)
def test_a_flag_that_names_a_method_narrows_the_choice(speeds, options, form):
    model = streams.part(0)
    speeds[Mode.DYNAMIC] = 9.0
    report = quantkit.quantize(model, data=nets.feeds_for(model, 20), **options).report
    assert report["format"] == form and len(report["search"]) == 1


def test_each_model_of_a_folder_gets_its_own_scheme(speeds, cli):
    Path("models").mkdir()
    for seed, name in enumerate(("first", "second")):
        onnx.save(streams.part(seed), f"models/{name}.onnx")
    with quantkit.record("run"):
        streams.chain("models/first.onnx", "models/second.onnx", runs=40)
    speeds["second.onnx", Mode.INTEGER] = 0.4
    line = "quantize models --data run --min-sqnr 15 --json"
    schemes = cli(f"{line} -o found --save-plan plan.json").json["choice"]["schemes"]
    assert schemes == {"first.onnx": "calibrated scales", "second.onnx": "run-time scales"}
    cli(f"{line} -o again --plan plan.json")
    for name in schemes:
        assert Path("found", name).read_bytes() == Path("again", name).read_bytes()


def test_a_slower_model_gets_another_scheme_though_the_total_is_fastest(speeds, cli, monkeypatch):
    Path("models").mkdir()
    for seed, name in enumerate(("first", "second")):
        onnx.save(streams.part(seed), f"models/{name}.onnx")
    with quantkit.record("run"):
        streams.chain("models/first.onnx", "models/second.onnx", runs=40)
    speeds.update({Mode.INTEGER: 9.0, Mode.DYNAMIC: 0.5, ("second.onnx", Mode.INTEGER): 0.9})
    # The first mixing would mend this too, but not a model that added precision has made slower.
    monkeypatch.setattr("quantkit.search.engine.mix_parts", lambda *given: [])
    report = cli("quantize models -o out --data run --min-sqnr 15 --json").json
    assert report["choice"]["schemes"] == {"first.onnx": "calibrated scales", "second.onnx": "weights only"}
    assert report["search"][0]["outcome"] == "too slow" and report["search"][0]["speedup"] > 1.5


def test_a_four_bit_decoder_keeps_only_the_eight_bit_layers_that_its_gate_needs(speeds, cli):
    save_language_model(Path("lm"))
    save_texts(Path("texts.txt"))
    line = "quantize lm --data texts.txt --weight-type int4 --json"
    loose = cli(f"{line} -o loose --max-kl 9 --save-plan plan.json").json
    assert [row["scheme"] for row in loose["search"]] == ["4-bit blocks, no zero points"]
    products = [
        node for node in oracles.all_nodes(onnx.load("loose/model.onnx").graph) if node.op_type == "MatMulNBits"
    ]
    assert {len(node.input) for node in products} == {3} and loose["check"]["sqnr_db"] > 12
    tight = cli(f"{line} -o tight --max-kl {0.9 * loose['search'][0]['kl']}").json
    assert [row["scheme"] for row in tight["search"]][:2] == ["4-bit blocks, no zero points", "4-bit blocks"]
    assert [row["scheme"] for row in cli(f"{line} -o usual").json["search"]] == ["4-bit blocks, 17% in 8 bits"]
    cli(f"{line} -o again --plan plan.json")
    assert Path("loose/model.onnx").read_bytes() == Path("again/model.onnx").read_bytes()


def test_a_plan_of_version_2_is_followed_and_checked(cli):
    line = f"{FIXTURES / 'v1.onnx'} -o q.onnx --json --plan"
    report = cli(f"quantize {line}", FIXTURES / "v2.plan.json").json
    assert [node["mode"] for node in report["nodes"]] == ["float", "stored"] and report["format"] == "stored"
    assert "quantkit quantize" in cli(f"quantize-dynamic {line}", FIXTURES / "v2.plan.json", code=2).err
    Path("plan.json").write_text(json.dumps(json.loads((FIXTURES / "v2.plan.json").read_text()) | {"scheme": "qdq"}))
    assert "rule out" in cli(f"quantize {line} plan.json", code=2).err


def test_a_race_books_its_time_to_every_part(tmp_path, monkeypatch):
    """The two models run in calls that nothing links, so no one sample runs both."""
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    with quantkit.record("run"):
        for seed, name in enumerate("ab"):
            onnx.save(streams.part(seed), f"models/{name}.onnx")
            oracles.run(f"models/{name}.onnx", nets.feeds_for(streams.part(seed), 20))
    laps = []
    monkeypatch.setattr("quantkit.search.trials.race", lambda *given: laps.extend(found := race(*given)) or found)
    quantkit.quantize("models", data="run", eval_data="run")
    assert laps and all(set(lap.part_ms) == {"a.onnx", "b.onnx"} for lap in laps)


def test_a_gate_counts_as_met_only_with_room_for_the_error_of_both_sets_of_samples():
    def expected(samples):
        gate = Gate(GateName.MIN_SQNR, least=30, most=None, value=31.0, passed=True, spread=0.5)
        return margins_of([Verdict(Check("real", samples=samples), gates=[gate])], are_default_gates=False).expected

    # Tables of Student's t give 1.677 for 49 degrees of freedom, and 1.833 for 9.
    assert expected(50) == pytest.approx(1 - 1.677 * 0.5 * 2**0.5, abs=0.01)
    assert expected(10) == pytest.approx(1 - 1.833 * 0.5 * 1.2**0.5, abs=0.02)
