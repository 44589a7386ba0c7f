"""Recording a program, and quantizing from what it fed its models."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import nets
import numpy as np
import onnx
import onnxruntime as ort
import oracles
import pytest
import streams

import quantkit
from quantkit.data.recording import read_recording, stretch_files

FIXTURES = Path(__file__).parents[1] / "fixtures"
QUANTKIT = [sys.executable, "-m", "quantkit"]
PROGRAM = """
import multiprocessing, subprocess, sys, time
import numpy as np, onnxruntime as ort

def work(value):
    return ort.InferenceSession("part.onnx").run(None, {"x": np.full((1, 16), value, "f")})[0].sum()

if __name__ == "__main__":
    print(work(float(sys.argv[1])), flush=True)
    if "children" in sys.argv:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.map(work, [2])
        subprocess.run([sys.executable, __file__, "3"], check=True)
    if "waits" in sys.argv:
        time.sleep(60)
    sys.exit(7 if "children" in sys.argv else 0)
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(streams.part(0), "part.onnx")
    onnx.save(streams.streaming(), "stream.onnx")
    Path("program.py").write_text(PROGRAM)


def recorded(folder="run"):
    """The first value of each call's input."""
    stretches = read_recording(Path(folder)).stretches
    return sorted(float(call.inputs["x"].array.flat[0]) for stretch in stretches for call in stretch.load())


def row(value):
    return {"x": np.full((1, 16), value, "f")}


def test_a_program_and_its_children_are_recorded_unchanged():
    line = [sys.executable, "program.py", "1", "children"]
    plain, watched = (
        subprocess.run(each, capture_output=True) for each in (line, [*QUANTKIT, "record", "-o", "run", "--", *line])
    )
    assert (watched.returncode, watched.stdout) == (plain.returncode, plain.stdout) and plain.returncode == 7
    assert recorded() == [1, 2, 3] and b"part.onnx: 3 calls" in watched.stderr and b"1.1 GB" in watched.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_reaches_the_program_and_what_it_had_is_kept(number):
    line = [*QUANTKIT, "record", "-o", "run", "--", sys.executable, "program.py", "5", "waits"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        os.killpg(process.pid, number) if number == signal.SIGKILL else process.send_signal(number)
        assert process.wait(30) == -number
    assert recorded() == [5] and not quantkit.inspect("run").report["complete"]


def test_nothing_recorded_says_why_and_keeps_the_earlier_recording(cli):
    cli("record -o run --", sys.executable, "program.py", 4)
    said = cli("record -o run --", sys.executable, "-I", "program.py", 5).err
    assert "from C++" in said and recorded() == [4]
    cli("record -o run --", sys.executable, "program.py", 6)
    assert recorded() == [6] and "other files" in cli("record -o . --", sys.executable, "-V", code=2).err


def test_the_programs_own_sitecustomize_still_runs(cli, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("open('ran', 'w').close()")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()))
    cli("record -o run --", sys.executable, "program.py", 4)
    assert Path("ran").exists() and recorded() == [4]


def test_every_way_to_run_a_session_is_seen():
    class Own(ort.InferenceSession):
        def __init__(self):
            super().__init__(path_or_bytes=Path("part.onnx").read_bytes())

    earlier, original = ort.InferenceSession(Path("part.onnx")), ort.InferenceSession.run
    value = ort.OrtValue.ortvalue_from_numpy
    with quantkit.record("run"):
        session = Own()
        earlier.run(None, row(0))
        session.run(input_feed={"x": [[1.0] * 16]}, output_names=["y"])
        session.run_with_ort_values(None, {"x": value(row(2)["x"])})
        binding, array = session.io_binding(), row(3)["x"]
        binding.bind_output("y")
        for bind in (
            lambda: binding.bind_cpu_input("x", array),
            lambda: binding.bind_ortvalue_input("x", value(array)),
            lambda: binding.bind_input("x", "cpu", 0, np.float32, array.shape, array.ctypes.data),
        ):
            bind()
            session.run_with_iobinding(binding)
            array[:] += 1
        threads = [threading.Thread(target=session.run, args=(None, row(each))) for each in (6, 7, 8)]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))
        with pytest.raises(Exception, match="INVALID_ARGUMENT"):
            session.run(None, {"x": np.zeros((1, 3), "f")})
    assert recorded() == list(range(9)) and ort.InferenceSession.run is original


def test_the_sample_is_bounded_even_and_repeatable():
    session = ort.InferenceSession("part.onnx")
    for folder in ("run", "again"):
        with quantkit.record(folder, limit=20):
            for value in range(2000):
                session.run(None, row(value))
    assert recorded() == recorded("again") and len(recorded()) == 20 and np.diff([0, *recorded(), 2000]).max() < 400


def test_a_fault_in_recording_never_reaches_the_program(monkeypatch):
    monkeypatch.setattr("quantkit.recorder.sampler._encode", lambda *given: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError|Nothing was recorded"), quantkit.record("run"):
        assert ort.InferenceSession("part.onnx").run(None, row(1))[0].shape == (1, 16)


def test_state_is_calibrated_as_it_really_is_and_judged_fed_back():
    for folder, seed in (("run", 0), ("other", 1)):
        with quantkit.record(folder):
            wanted = streams.stream(ort.InferenceSession("stream.onnx"), seed=seed)
    [model] = quantkit.inspect("run").report["models"]
    assert (model["calls"], model["samples"], model["state"]) == (180, 6, {"state": "later"})
    shutil.copy("stream.onnx", "moved.onnx")
    result = quantkit.quantize_static("moved.onnx", "q.onnx", data="run", eval_data="other")
    in_use = oracles.decibels(wanted, streams.stream(oracles.session(result.model), seed=1))
    assert result.report["check"]["sqnr_db"] == pytest.approx(in_use, abs=0.01) and in_use > 30
    assert len(quantkit.bench(["moved.onnx", "q.onnx"], data="run", runs=2).report["results"]) == 2


def test_a_long_stream_is_cut_into_stretches_that_start_from_real_states():
    with quantkit.record("run"):
        streams.stream(ort.InferenceSession("stream.onnx"), clips=1, frames=600)
    stretches = [each.load() for each in read_recording(Path("run")).stretches]
    assert list(map(len, stretches)) == [256, 256, 88] and stretches[1][0].inputs["state"].array.max() > 3
    assert quantkit.compare("stream.onnx", "stream.onnx", data="run", min_sqnr=199).report["gates"][0]["passed"]


def test_a_state_that_was_always_zero_gets_no_range():
    model = streams.streaming()
    data = [feed | {"state": np.zeros((1, 32), "f")} for feed in nets.feeds_for(model, 30)]
    result = quantkit.quantize_static(model, data=data)
    assert "quantkit record" in result.report["warnings"][0]
    assert oracles.decibels(*(streams.stream(oracles.session(each)) for each in (model, result.model))) > 30


def test_a_chain_is_judged_whole_and_a_part_that_never_ran_is_named():
    Path("models").mkdir()
    for seed, name in enumerate(("first", "second", "spare")):
        onnx.save(streams.part(seed), f"models/{name}.onnx")
    with quantkit.record("run"):
        wanted = streams.chain("models/first.onnx", "models/second.onnx")
    report = quantkit.quantize_static("models", "out", data="run", eval_data="run").report
    in_use = oracles.decibels(wanted, streams.chain("out/first.onnx", "out/second.onnx"))
    assert report["check"]["sqnr_db"] == pytest.approx(in_use, abs=0.01) and "spare.onnx" in report["notes"][0]
    assert oracles.narrow_share(onnx.load("out/spare.onnx")) == 1
    assert quantkit.quantize_static("models/second.onnx", data="run").report["samples"] == 20


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\xff"), "checksum"),
        (lambda path: path.unlink(), "damaged"),
        (lambda path: Path("run/quantkit-recording.json").write_text("{"), "damaged"),
        (
            lambda path: Path("run/quantkit-recording.json").write_text(
                '{"format": "quantkit-recording", "version": 9}'
            ),
            "Upgrade",
        ),
        (lambda path: onnx.save(streams.part(1), "part.onnx"), "is a recording of part.onnx, and not of"),
    ],
)
def test_a_damaged_recording_or_one_of_another_model_gets_one_line(cli, damage, message):
    with quantkit.record("run"):
        ort.InferenceSession("part.onnx").run(None, row(1))
    damage(stretch_files(Path("run"))[0])
    error = cli("quantize-static part.onnx -o q.onnx --data run", code=1).err
    assert message in error and error.count("\n") == 1


def test_a_recording_of_version_1_opens_whole():
    [model] = quantkit.inspect(FIXTURES / "v1.recording").report["models"]
    assert (model["calls"], model["samples"], model["state"]) == (8, 2, {"state": "later"})
    assert (
        quantkit.quantize_static(FIXTURES / "v1.stream.onnx", data=FIXTURES / "v1.recording").report["check"]["sqnr_db"]
        > 30
    )
