"""Recording a program, and quantizing from what it fed its models."""

import itertools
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
import platforms
import pytest
import streams
from awkward import with_external_data

import quantkit
from quantkit.data.recording import read_recording, sequence_files
from quantkit.recorder import sampler
from quantkit.recorder.identity import side_locations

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
    stretches = read_recording(Path(folder)).sequences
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


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and process groups")
@pytest.mark.parametrize("number", [signal.SIGTERM, platforms.KILL])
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


def record_rows(*values, failure=None):
    with quantkit.record("run"):
        session = ort.InferenceSession("part.onnx")
        for value in values:
            session.run(None, row(value))
        if failure:
            raise failure


@pytest.mark.parametrize("ending", ["1 / 0", "os.kill(os.getpid(), 9)", "os.kill(os.getppid(), 9)"])
def test_a_program_that_fails_keeps_the_earlier_recording(ending):
    record_rows(1, 2)
    program = f"import os, program; program.work(9); {ending}"
    done = subprocess.run([*QUANTKIT, "record", "-o", "run", "--", sys.executable, "-c", program], capture_output=True)
    assert done.returncode and recorded() == [1, 2] and quantkit.inspect("run").report["complete"]
    assert recorded("run/take-2") == [9] and not quantkit.inspect("run/take-2").report["complete"]
    record_rows(3)
    assert recorded() == [3] and len(list(Path("run").rglob("*.calls"))) == 1


def test_a_block_that_raises_is_incomplete_and_replaces_nothing():
    with pytest.raises(ZeroDivisionError):
        record_rows(1, failure=ZeroDivisionError())
    assert "failed or was stopped" in " ".join(quantkit.calibrate("part.onnx", data="run").report["warnings"])
    with pytest.raises(SystemExit):
        record_rows(2, failure=SystemExit(0))
    with pytest.warns(UserWarning, match="still holds the earlier"), pytest.raises(SystemExit):
        record_rows(3, failure=SystemExit(1))
    assert recorded() == [2] and quantkit.inspect("run").report["complete"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_recording_is_whole_at_every_step_of_its_replacement(monkeypatch, version):
    shutil.copytree(FIXTURES / f"v{version}.recording", "run")
    notes = sequence_files(Path("run"))[0].with_name("notes.txt")
    notes.write_text("mine")
    earlier = [each.calls for each in read_recording(Path("run")).sequences]
    seen = []

    def watched(function):
        def call(*arguments, **options):
            function(*arguments, **options)
            calls = [each.calls for each in read_recording(Path("run")).sequences]
            seen.append("earlier" if calls == earlier else recorded())

        return call

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, watched(getattr(os, name)))
        record_rows(7)
    assert [state for state, _ in itertools.groupby(seen)] == ["earlier", [7]]
    assert list(notes.parent.iterdir()) == [notes]


@pytest.mark.parametrize("version", [1, 2])
def test_a_users_recording_that_is_named_like_a_take_stays(cli, version):
    shutil.copytree(FIXTURES / f"v{version}.recording", "runs/take-7")
    assert "other files" in cli("record -o runs --", sys.executable, "-V", code=2).err
    record_rows(1)
    shutil.move("runs/take-7", "run/take-7")
    record_rows(2)
    assert quantkit.inspect("run/take-7").report["models"][0]["calls"] == 8


def test_the_program_is_the_one_that_the_path_gives(cli, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: sys.executable)
    cli("record -o run -- snake -c", "open('ran', 'w').close()")
    assert Path("ran").exists()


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
        feeds, fetches, ninth = (
            ort.capi._pybind_state.OrtValueVector(),
            ort.capi._pybind_state.OrtValueVector(),
            value(row(9)["x"]),
        )
        feeds.push_back(ninth._get_c_value())
        cpu = ort.OrtDevice.make("cpu", 0)._get_c_device()
        session.run_with_ortvaluevector(ort.RunOptions(), ["x"], feeds, ["y"], fetches, [cpu])
        with pytest.raises(Exception, match="INVALID_ARGUMENT"):
            session.run(None, {"x": np.zeros((1, 3), "f")})
    assert recorded() == list(range(10)) and ort.InferenceSession.run is original


def test_the_sample_is_bounded_even_and_repeatable():
    session = ort.InferenceSession("part.onnx")
    for folder in ("run", "again"):
        with quantkit.record(folder, limit=20):
            for value in range(2000):
                session.run(None, row(value))
    assert recorded() == recorded("again") and len(recorded()) == 20 and np.diff([0, *recorded(), 2000]).max() < 400


def work_in_turns(workers, calls, limit):
    """Each sampler stands for a process, and begins with the same warm-up call."""
    with quantkit.record("run", limit=limit):
        for worker in range(workers):
            own = sampler.Sampler(Path("run/take-1"), limit)
            own.describe("0" * 32, {"name": "part.onnx"})
            for value in (0, *range(worker * calls + 1, (worker + 1) * calls + 1)):
                own.after(own.before("0" * 32, row(value), ["y"]), {})


def test_workers_that_begin_alike_keep_all_their_calls():
    work_in_turns(4, 24, limit=128)
    assert recorded() == [0] * 4 + list(range(1, 97))


def test_many_short_workers_are_drawn_evenly():
    work_in_turns(60, 1, limit=30)
    assert len(recorded()) == 30 and 12 <= recorded().count(0) <= 18


def test_eviction_is_no_more_frequent_for_a_larger_limit(monkeypatch):
    evictions, evict = [], sampler.evict
    monkeypatch.setattr(sampler, "evict", lambda *given: evictions.append(1) or evict(*given))
    work_in_turns(1, 600, limit=400)
    assert len(recorded()) == 400 and len(evictions) < 30


def test_an_input_that_overrides_its_default_is_recorded():
    text = '<ir_version: 8, opset_import: ["": 13]>'
    text += "g (float[2] x, float t) => (float[2] y) <float t = {1}> {y = Div(x, t)}"
    with quantkit.record("run"):
        session = ort.InferenceSession(onnx.parser.parse_model(text).SerializeToString())
        session.run(None, {"x": np.ones(2, "f"), "t": np.array(3, "f")})
    assert read_recording(Path("run")).sequences[0].load()[0].inputs["t"].array == 3


def save_twins():
    """Two models whose .onnx files are the same, and whose weights are not."""
    for seed, name in enumerate("ab"):
        Path("models", name).mkdir(parents=True)
        with_external_data(streams.part(seed), f"models/{name}/m.onnx")
    assert Path("models/a/m.onnx").read_bytes() == Path("models/b/m.onnx").read_bytes()


def test_a_model_is_known_by_its_weights_too(cli):
    save_twins()
    with quantkit.record("run"):
        streams.chain("models/a/m.onnx", "models/b/m.onnx")
    assert [each["calls"] for each in quantkit.inspect("run").report["models"]] == [20, 20]
    for wrong, right in ("ab", "ba"):
        shutil.copytree("models", wrong)
        shutil.copyfile(f"models/{right}/weights.bin", f"{wrong}/{wrong}/weights.bin")
        cli(f"compare models {wrong} --data run --min-sqnr 20", code=3)


def test_each_copy_of_one_model_gets_its_calls(cli):
    save_twins()
    shutil.copytree("models", "wrong")
    shutil.copyfile("models/a/weights.bin", "models/b/weights.bin")
    with quantkit.record("run"):
        streams.chain("models/b/m.onnx", "models/b/m.onnx")
    assert "never ran" not in cli("quantize-static models -o out --data run").err
    assert Path("out/a/m.onnx").read_bytes() == Path("out/b/m.onnx").read_bytes()
    cli("compare models wrong --data run --min-sqnr 20", code=3)


def test_a_model_from_bytes_is_known_by_the_weights_that_the_runtime_found(cli):
    save_twins()
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", "models/a")
    with quantkit.record("run"):
        ort.InferenceSession(Path("models/a/m.onnx").read_bytes(), options).run(None, row(1))
    cli("calibrate models/a/m.onnx --data run -o c")
    assert "other weights" in cli("calibrate models/b/m.onnx --data run -o c", code=1).err


@pytest.mark.parametrize("location", ["w", "größer.bin", "w" * 115, "w" * 127, "w" * 128, "w" * 250])
def test_side_files_are_found_as_onnx_finds_them(location):
    if sys.platform == "win32" and len(str(Path(location).absolute())) >= 260:
        pytest.skip("onnx cannot write a path that is longer than MAX_PATH")
    model = streams.part(0)
    onnx.helper.set_model_props(model, {"location": "elsewhere"})
    onnx.save(model, "m.onnx", save_as_external_data=True, location=location, size_threshold=0)
    assert side_locations(Path("m.onnx")) == [location] and side_locations(Path("part.onnx")) == []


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
    stretches = [each.load() for each in read_recording(Path("run")).sequences]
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
    damage(sequence_files(Path("run"))[0])
    error = cli("quantize-static part.onnx -o q.onnx --data run", code=1).err
    assert message in error and error.count("\n") == 1


@pytest.mark.parametrize(
    ("recording", "model"),
    [("v1.recording", "v1.stream.onnx"), ("v1.side.recording", "side/m.onnx"), ("v2.recording", "side/m.onnx")],
)
def test_a_recording_of_each_version_opens_whole(recording, model):
    recording, model = FIXTURES / recording, FIXTURES / model
    inspected = quantkit.inspect(recording).report
    [found] = inspected["models"]
    assert (found["calls"], found["samples"], found["state"]) == (8, 2, {"state": "later"}) and inspected["complete"]
    assert quantkit.quantize_static(model, "q.onnx", data=recording).report["check"]["sqnr_db"] > 30
    assert len(quantkit.bench([model, "q.onnx"], data=recording, runs=1).report["results"]) == 2


def test_twins_that_version_1_cannot_tell_apart_are_both_checked(cli):
    for name in "ab":
        shutil.copytree(FIXTURES / "side", f"models/{name}")
    weights = np.fromfile("models/a/weights.bin", np.uint8)
    weights[:2048] = weights[:2048].view("f")[::-1].copy().view(np.uint8)
    weights.tofile("models/b/weights.bin")
    for wrong, right in ("ab", "ba"):
        shutil.copytree("models", wrong)
        shutil.copyfile(f"models/{right}/weights.bin", f"{wrong}/{wrong}/weights.bin")
        outcome = cli(f"compare models {wrong} --min-sqnr 40 --data", FIXTURES / "v1.side.recording", code=3)
        assert "differ only in their weights" in outcome.err
