"""`compare ... -- COMMAND` runs real programs here, on models that only multiply by a constant."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import quantkit
from quantkit.commands.program_runs import Program, ProgramRun
from quantkit.recorder.tallies import Tally

PRELUDE = """
import os, sys
import numpy as np
import onnxruntime as ort
X = {"x": np.ones(4, "f")}
def factor(model, *more):
    return int(ort.InferenceSession(model, *more).run(None, X)[0][0])
"""


def save_model(path, factor, side_file=None):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4]) for name in "xy")
    weight = numpy_helper.from_array(np.full(4, factor, "f"), "w")
    graph = helper.make_graph([helper.make_node("Mul", ["x", "w"], ["y"])], "scale", [x], [y], [weight])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, str(path), save_as_external_data=bool(side_file), location=side_file, size_threshold=0)


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("float.onnx", 2)
    save_model("int8.onnx", 3)


def program(body):
    Path("app.py").write_text(PRELUDE + body, encoding="utf-8")
    return [sys.executable, "app.py"]


def compared(body, pair=("float.onnx", "int8.onnx"), **options):
    return quantkit.compare(*pair, command=program(body), **options).report


def script_runs(monkeypatch, *runs):
    """Put these runs in the place of a real program's. Return a list that tells of each whether it was swapped."""
    remaining = iter(runs)
    swaps = []
    monkeypatch.setattr(Program, "run", lambda _, known: swaps.append(bool(known[0].replacement)) or next(remaining))
    return swaps


def ran(output="a b c d", seconds=1.0, code=0, tally=Tally(1, 0.1, 10, 0.5), name="float.onnx"):  # noqa: B008
    return ProgramRun(code, output, "Traceback\nValueError: boom\n", seconds, {name: tally} if name else {})


EVERY_WAY = """
import multiprocessing, threading
def in_worker(queue):
    queue.put(factor("models/a.onnx"))
    queue.close(), queue.join_thread()
    os._exit(0)
if __name__ == "__main__":
    print("path", factor("models/a.onnx"), "copy", factor("renamed.bin"), "other", factor("other.onnx"))
    print("bytes", factor(open("models/a.onnx", "rb").read()), "unpaired", factor("models/c.onnx"))
    options = ort.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", "models/deep")
    print("side file", factor(open("models/deep/b.onnx", "rb").read(), options))
    options = ort.SessionOptions()
    options.intra_op_num_threads = 2
    options.optimized_model_filepath = f"optimised-{factor('models/a.onnx')}.onnx"
    session = ort.InferenceSession(path_or_bytes="models/a.onnx", sess_options=options)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X["x"]), binding.bind_output("y")
    session.run_with_iobinding(binding)
    done = threading.Event()
    session.run_async(["y"], X, lambda *given: done.set(), None)
    done.wait()
    queue = multiprocessing.Queue()
    worker = multiprocessing.Process(target=in_worker, args=(queue,))
    worker.start()
    print("bound", int(binding.copy_outputs_to_cpu()[0][0]), "child", queue.get(), "字")
    worker.join()
    print(factor("models/a.onnx"), file=open("left.txt", "w"))
"""


def test_every_session_of_a_folder_is_swapped_and_counted():
    save_model("models/a.onnx", 2)
    save_model("models/deep/b.onnx", 4, "b.data")
    save_model("models/c.onnx", 6)
    save_model("small/onnx/a_quantized.onnx", 3)
    save_model("small/onnx/deep/b_quantized.onnx", 5, "b.data")
    save_model("other.onnx", 7)
    Path("renamed.bin").write_bytes(Path("models/a.onnx").read_bytes())
    report = compared(EVERY_WAY, ("models", "small"))
    assert [(line["float"], line["other"]) for line in report["output"]["diff"]] == [
        ("path 2 copy 2 other 7", "path 3 copy 3 other 7"),
        ("bytes 2 unpaired 6", "bytes 3 unpaired 6"),
        ("side file 4", "side file 5"),
        ("bound 2 child 2 字", "bound 3 child 3 字"),
    ]
    assert report["repeatable"] and report["output"]["agreement_percent"] == pytest.approx(100 * 12 / 18)
    rows = {Path(row["name"]).name: (row["swapped"], *row["calls"].values()) for row in report["models"]}
    assert rows == {
        "a.onnx": (True, 8, 8),
        "b.onnx": (True, 1, 1),
        "c.onnx": (False, 1, 1),
        "other.onnx": (False, 1, 1),
    }
    assert any("lacks c.onnx" in warning for warning in report["warnings"])
    assert Path("left.txt").read_text() == "2\n"
    assert [path.name for path in Path().glob("optimised-*")] == ["optimised-2.onnx"]


@pytest.mark.parametrize("source", ["pipe", "open pipe", "file"])
def test_each_run_gets_the_same_standard_input(source):
    command = program("print(sys.stdin.readline().strip(), factor('float.onnx'))\n")
    if source != "open pipe":
        command = program("print(len(sys.stdin.buffer.read()), factor('float.onnx'))\n")
    line = [sys.executable, "-m", "quantkit", "compare", "float.onnx", "int8.onnx", "--json", "--", *command]
    content = b"300000\n".ljust(300_000)
    if source == "pipe":
        printed = subprocess.run(line, input=content, stdout=subprocess.PIPE, check=True).stdout
    elif source == "file":
        Path("input").write_bytes(content)
        with Path("input").open("rb") as file:
            printed = subprocess.check_output(line, stdin=file)
    else:
        reading_end, writing_end = os.pipe()
        os.write(writing_end, content[:7])
        printed = subprocess.check_output(line, stdin=reading_end)
        os.close(reading_end), os.close(writing_end)
    report = json.loads(printed)
    assert report["repeatable"] and report["output"]["diff"] == [{"line": 1, "float": "300000 2", "other": "300000 3"}]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("factor('int8.onnx')", r"never opened float.onnx. It opened \S.*int8.onnx"),
        ("ort.InferenceSession('float.onnx')", "opened float.onnx, but never ran it"),
        ("factor('absent.onnx')", "fails as it is.*exited with 1.*absent.onnx"),
        ("assert factor('float.onnx') == 2, 'not two'", "fails only with int8.onnx.*AssertionError: not two"),
    ],
)
def test_a_program_that_cannot_be_compared_is_told_why(body, message):
    with pytest.raises(quantkit.QuantkitError, match=message):
        compared(body)


def test_a_broken_model_does_not_pass_because_the_program_catches_the_error():
    Path("int8.onnx").write_text("no model")
    with pytest.raises(quantkit.QuantkitError, match=r"fails only with int8.onnx.*which the program caught"):
        compared("try: factor('float.onnx')\nexcept Exception: pass\nprint('done')", min_agreement=90)


@pytest.mark.parametrize(
    ("runs", "message"),
    [
        ([ran(name=None)], "opened no session through the Python package"),
        ([ran(), ran(code=1), ran(code=1)], "fails when it is run again with no model swapped.*boom"),
        ([ran(), ran(name=None), ran(name=None)], "only the first time, so it may keep a cache"),
        ([ran(), ran(code=-11), ran()], "fails only with int8.onnx.*killed by signal 11"),
        ([ran(), ran(tally=Tally(sessions=1)), ran()], "ran no quantized model"),
    ],
)
def test_the_models_are_blamed_only_if_another_float_run_goes_well(monkeypatch, runs, message):
    script_runs(monkeypatch, *runs)
    with pytest.raises(quantkit.QuantkitError, match=message):
        compared("")


def test_a_cold_first_run_does_not_flatter_and_a_slower_model_is_named(monkeypatch, cli):
    cold = ran(seconds=9, tally=Tally(1, 3, 10, 5))
    slower = ran(seconds=2, tally=Tally(1, 0.1, 5, 1))
    swaps = script_runs(monkeypatch, cold, slower, ran(seconds=1.5), slower, ran(seconds=1))
    outcome = cli("compare float.onnx int8.onnx --min-speedup 1.1 --json --", sys.executable, code=3)
    report = outcome.json
    assert swaps == [False, True, False, True, False]
    assert report["speedup"] == report["gates"][0]["value"] == 0.5 and report["models"][0]["speedup"] == 0.25
    assert "float.onnx was slower when quantized" in outcome.err and "speed-up is 0.50x" in outcome.err


def test_a_program_that_disagrees_with_itself_blames_no_model(monkeypatch, cli):
    runs = [ran("a b c one"), ran("a b c two"), ran("a b c three")]
    script_runs(monkeypatch, *runs, *runs)
    outcome = cli("compare float.onnx int8.onnx --min-agreement 90 --", sys.executable, code=3)
    assert "cannot be measured for --min-agreement 90, because the program does not agree with itself" in outcome.err
    assert "no model is blamed" in outcome.out and "a b c one" in outcome.out and "a b c two" not in outcome.out
    assert not cli("compare float.onnx int8.onnx --min-agreement 70 --json --", sys.executable).json["repeatable"]


def test_a_silent_program_meets_no_gate_on_agreement(monkeypatch):
    script_runs(monkeypatch, ran(""), ran(""), ran(""))
    with pytest.raises(quantkit.GateError, match="because the program prints no words"):
        compared("", min_agreement=50)


def test_the_output_stays_text_in_the_terminal_and_in_markdown(monkeypatch, cli):
    runs = [ran("a b c d"), ran("a b c <b>|\x1b[2J"), ran("a b c d")]
    script_runs(monkeypatch, *runs, *runs)
    text = cli("compare float.onnx int8.onnx --min-agreement 99 --", sys.executable, code=3).out
    assert "MISSED" in text.splitlines()[0] and "a b c <b>|\\x1b[2J" in text and "The whole program" in text
    assert r"a b c \<b\>\|" in cli("compare float.onnx int8.onnx --markdown --", sys.executable).out


def test_options_that_cannot_act_are_warned_of_and_a_config_may_hold_the_command(monkeypatch, cli):
    script_runs(monkeypatch, ran(), ran(), ran())
    Path("ci").mkdir()
    Path("ci/a.json").write_text(json.dumps({"compare": {"threads": 2, "command": [sys.executable, "app.py"]}}))
    report = cli("compare float.onnx int8.onnx --config ci/a.json --layers --json").json
    assert report["program"] == [sys.executable, "app.py"]
    (warning,) = report["warnings"]
    assert "--threads" in warning and "--layers" in warning and "have no effect" in warning


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ("int8.onnx third.onnx", 2, "goes after `--`"),
        ("int8.onnx --", 2, "No command follows"),
        ("int8.onnx --min-sqnr 20 --html a.html -- python", 2, "--min-sqnr, --html cannot be used with a command"),
        ("int8.onnx -- no-such-program", 1, "no such program"),
        ("-- python app.py", 1, "python: no such file or folder. Name both models"),
    ],
)
def test_wrong_usage(cli, words, code, message):
    assert message in cli(f"compare float.onnx {words}", code=code).err


@pytest.mark.parametrize("command", ["python app.py", [], ["python", 3]])
def test_a_command_is_a_list_of_words(command):
    with pytest.raises(quantkit.UsageError, match="a list of words"):
        quantkit.compare("float.onnx", "int8.onnx", command=command)


def test_with_no_command_the_gate_on_speed_times_the_models(cli):
    # The tests' clock makes every quantized model twice as fast.
    save_model("int8.onnx", 2.001)
    np.save("samples.npy", np.random.default_rng(0).standard_normal((8, 4), "f"))
    line = "compare float.onnx int8.onnx --data samples.npy --json --min-speedup"
    assert cli(line, 1.5).json["gates"][0]["value"] == 2
    assert "speed-up is 2.00x, short of --min-speedup 3" in cli(line, 3, code=3).err
