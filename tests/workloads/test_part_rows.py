"""Each model of a folder has a row of its own, and the worst of them meets the gates or misses them."""

import shutil
import time
from pathlib import Path

import nets
import numpy as np
import onnx
import onnxruntime as ort
import oracles
import pytest
import streams
from decoders import save_speech_model

import quantkit
from quantkit.evaluate import latency
from quantkit.runtime.session import Session
from quantkit.workloads.race import _medians, is_part_slower

BLANK = 0
CLASSES = 12


def reader(order=range(CLASSES)):
    """It reads symbols from one-hot steps, in the order of classes that is given."""
    net = nets.Net()
    scores = net.MatMul(net.input("steps", [1, 10, CLASSES]), 20 * np.eye(CLASSES)[list(order)])
    return net.model(net.Softmax(scores, axis=-1, out="y"))


def sorter():
    net = nets.Net()
    return net.model(net.Softmax(net.Mul(net.linear(net.input("x", [1, 16]), 16, 5), 8.0), axis=-1, out="y"))


def steps(rng):
    symbols = np.where(np.arange(10) % 2, rng.integers(1, CLASSES, 10), BLANK)
    return np.eye(CLASSES, dtype="f")[symbols][None]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """The program runs the sorter 30 times, the reader 3 times, and the spare model never."""
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    for name, model in (("reader", reader()), ("sorter", sorter()), ("spare", streams.part(0))):
        onnx.save(model, f"models/{name}.onnx")
    rng = np.random.default_rng(0)
    with quantkit.record("run"):
        sorting, reading = (ort.InferenceSession(f"models/{name}.onnx") for name in ("sorter", "reader"))
        for index in range(30):
            sorting.run(None, {"x": rng.standard_normal((1, 16), "f")})
            if index < 3:
                reading.run(None, {"steps": steps(rng)})


@pytest.fixture
def real_arithmetic(monkeypatch, steady_clock):
    """Undo the fixed speeds that every other test gets."""
    monkeypatch.setattr("quantkit.evaluate.speed.time_in_turns", latency.time_in_turns)
    monkeypatch.setattr("quantkit.workloads.race._medians", _medians)


@pytest.fixture
def slow_reader(monkeypatch, real_arithmetic):
    """On this clock, a float call takes 10 ms. A quantized sorter takes 2 ms, and a quantized reader 20 ms."""
    now = [0.0]
    run = Session.run
    start = Session.__init__

    def opened(self, model, runtime, label, *rest, **settings):
        start(self, model, runtime, label, *rest, **settings)
        self.is_float = Path(label).parent.name == "models"

    def timed(self, feed, *rest):
        now[0] += 0.010 if self.is_float else 0.020 if "steps" in feed else 0.002
        return run(self, feed, *rest)

    monkeypatch.setattr(Session, "__init__", opened)
    monkeypatch.setattr(Session, "run", timed)
    monkeypatch.setattr(time, "thread_time", lambda: now[0])
    monkeypatch.setattr(latency, "_has_fine_cpu_clock", lambda: True)


def rows(report):
    return {Path(row["name"]).stem: row for row in report["parts"]}


def test_each_model_has_its_own_task_size_and_accuracy():
    report = quantkit.quantize_static("models", "out", data="run", eval_data="run", html="page.html").report
    found = rows(report)
    assert [row["task"] for row in found.values()] == ["ctc", "classify", None]
    for name, row in found.items():
        sizes = [Path(folder, f"{name}.onnx").stat().st_size for folder in ("models", "out")]
        assert [row["bytes"]["float"], row["bytes"]["quantized"]] == sizes
    alone = quantkit.compare("models/sorter.onnx", "out/sorter.onnx", data="run").report["check"]
    assert found["sorter"]["sqnr_db"] == pytest.approx(alone["sqnr_db"]) and found["sorter"]["samples"] == 30
    assert report["check"]["sqnr_db"] == min(found[name]["sqnr_db"] for name in ("reader", "sorter"))
    spare = found["spare"]
    assert (spare["basis"], spare["sqnr_db"], spare["speedup"]) == ("never ran", None, None)
    assert "Each model" in Path("page.html").read_text() and "never ran" in Path("page.html").read_text()


@pytest.mark.parametrize("options", [{}, {"min_sqnr": 10}])
def test_a_model_that_ran_seldom_is_still_checked(options):
    report = quantkit.quantize_static("models", data="run", **options).report
    assert rows(report)["reader"]["basis"] == "answers"


def test_a_gate_holds_the_worst_model(cli):
    shutil.copytree("models", "wrong")
    onnx.save(reader([0, *range(CLASSES - 1, 0, -1)]), "wrong/reader.onnx")
    report = cli("compare models wrong --data run --min-agreement 80 --json", code=3).json
    [gate] = report["gates"]
    assert gate["subject"] == "reader.onnx: y" and gate["value"] == rows(report)["reader"]["agreement"]["percent"] < 50
    assert rows(report)["sorter"]["agreement"]["percent"] == 100


def test_a_task_that_is_asked_for_goes_to_the_model_that_it_suits(cli):
    line = "compare models models --data run --json --task"
    assert [row["task"] for row in cli(f"{line} ctc").json["parts"]] == ["ctc", "classify", None]
    assert [row["task"] for row in cli(f"{line} none").json["parts"]] == ["none", "none", None]
    assert "cannot decode" in cli(f"{line} detect", code=1).json["error"]


def test_a_model_that_feeds_another_has_its_own_figure():
    Path("chain").mkdir()
    for seed, name in enumerate(("first", "second")):
        onnx.save(streams.part(seed), f"chain/{name}.onnx")
    with quantkit.record("linked"):
        streams.chain("chain/first.onnx", "chain/second.onnx", runs=6)
    found = rows(quantkit.quantize_static("chain", "out", data="linked", eval_data="linked").report)
    alone = quantkit.compare("chain/first.onnx", "out/first.onnx", data="linked").report["check"]
    assert (found["first"]["basis"], found["second"]["basis"]) == ("passed on", "answers")
    assert found["first"]["sqnr_db"] == pytest.approx(alone["sqnr_db"])


def test_a_slower_model_is_not_hidden_in_the_total(slow_reader, cli):
    outcome = cli("quantize-static models -o out --data run")
    assert "0.50x SLOWER" in outcome.out and "reader.onnx is slower than float" in outcome.err
    compared = cli("compare models out --data run --json").json
    assert compared["speed"]["speedup"] == pytest.approx(50 / 28) and rows(compared)["sorter"][
        "speedup"
    ] == pytest.approx(5)
    assert [row["slower"] for row in compared["parts"]] == [True, False, False]

    benched = cli("bench models out --data run --runs 3 --json").json
    parts = benched["results"][1]["parts"]
    assert [part["speedup"] for part in parts] == [pytest.approx(0.5), pytest.approx(5), None]
    assert benched["results"][1]["median_ms"] == pytest.approx(parts[0]["median_ms"] + parts[1]["median_ms"])
    assert "reader.onnx of out is slower" in " ".join(benched["warnings"])
    assert "not run" in cli("bench models out --data run --runs 1").out


def test_a_model_is_called_slower_only_if_it_loses_nearly_every_turn(real_arithmetic):
    float_ms = [10, 12, 10, 14, 10]
    assert is_part_slower(float_ms, [11, 13, 11, 16, 11])
    assert not is_part_slower(float_ms, [13, 13, 13, 11, 13])
    assert not is_part_slower([0.01] * 5, [0.05] * 5)


def test_quantize_writes_a_slower_model_only_where_size_is_the_aim(slow_reader, cli):
    assert "reader.onnx is slower than float" in cli("quantize models -o out --data run", code=3).err
    assert not Path("out").exists()
    outcome = cli("quantize models -o out --data run --max-size 1MB")
    assert "SLOWER" in outcome.out and "Scheme" in outcome.out and Path("out/reader.onnx").exists()


def test_every_part_of_a_speech_model_is_timed_and_none_has_an_accuracy_of_its_own(slow_reader, cli):
    shutil.rmtree("models")
    save_speech_model(Path("models"))
    report = cli("quantize-dynamic models -o out --data clips --limit 2 --json").json
    assert len(report["parts"]) == 4 and report["check"]["agreement"]["kl"] is not None
    for row in report["parts"]:
        assert (row["speedup"], row["basis"], row["sqnr_db"]) == (pytest.approx(5), "with the others", None)


@pytest.mark.parametrize("command", ["quantize-static", "quantize"])
def test_stored_ranges_need_no_recording(cli, command):
    cli("calibrate models --data run -o ranges")
    report = cli(f"{command} models -o out --calibration ranges --json --force").json
    assert report["check"]["kind"] == "smoke" and {row["basis"] for row in report["parts"]} == {"not measured"}
    cli("compare models out --data run --min-sqnr 15")
    assert "has the input 'z'" in cli(f"{command} models -o out --calibration ranges --input-shape z=1", code=2).err


def test_models_of_one_file_name_keep_their_own_stored_ranges(cli):
    wanted = {}
    with quantkit.record("nested"):
        for name, scale in (("a", 100), ("b", 1)):
            Path("twins", name).mkdir(parents=True)
            model = streams.part(scale)
            onnx.save(model, f"twins/{name}/m.onnx")
            wanted[name] = {"x": scale * np.random.default_rng(0).standard_normal((64, 16), "f")}
            ort.InferenceSession(f"twins/{name}/m.onnx").run(None, wanted[name])
    cli("calibrate twins --data nested -o ranges")
    cli("quantize-static twins -o out --calibration ranges")
    for name, feed in wanted.items():
        outputs = [oracles.session(f"{folder}/{name}/m.onnx").run(None, feed)[0] for folder in ("twins", "out")]
        assert 25 < oracles.decibels(*outputs) < 100
