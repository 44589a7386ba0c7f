"""A run that is stopped, at any step of writing, leaves the earlier output whole."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import nets
import oracles
import platforms
import pytest
from awkward import with_external_data

# Runs the command line, and sends itself a signal at the n-th call that makes a write final.
SIGNALLED = """
import os, signal, sys
from quantkit.cli.main import main

# A shell starts background jobs with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)
number, remaining = int(sys.argv.pop(1)), [int(sys.argv.pop(1))]
def counting(function):
    def call(*arguments):
        remaining[0] -= 1
        if remaining[0] == 0:
            # On Windows, os.kill ends the process at once, whatever the number.
            os.kill(os.getpid(), number) if number == 9 else signal.raise_signal(number)
        return function(*arguments)
    return call
os.fsync, os.replace = counting(os.fsync), counting(os.replace)
main()
"""
LINE = "quantize-dynamic in/m.onnx -o out/q.onnx"


def contents(folder="out"):
    return {path.name: path.is_file() and path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture
def earlier(cli, tmp_path):
    """The files of an earlier result, which has a side file."""
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    with_external_data(nets.classifier(), tmp_path / "in" / "m.onnx")
    cli(LINE, "--weight-type", "uint8")
    assert len(contents()) == 2
    return contents()


@pytest.mark.parametrize(
    ("number", "step"),
    [
        (signal.SIGINT, 1),
        (signal.SIGTERM, 2),
        (signal.SIGTERM, 6),
        (platforms.KILL, 1),
        (platforms.KILL, 4),
        (platforms.KILL, 6),
    ],
)
def test_a_signal_while_writing(cli, earlier, number, step):
    done = subprocess.run(
        [sys.executable, "-c", SIGNALLED, str(int(number)), str(step), *LINE.split()], capture_output=True, text=True
    )
    assert earlier.items() <= contents().items() and oracles.session("out/q.onnx")
    if number == platforms.KILL:
        assert done.returncode == platforms.KILLED
    else:
        assert done.returncode == 130 and "Traceback" not in done.stderr and contents() == earlier
    cli(LINE, "--per-tensor")
    assert len(contents()) == 2 and oracles.session("out/q.onnx")


@pytest.mark.parametrize("step", [1, 2])
def test_a_full_disk(cli, earlier, monkeypatch, step):
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) == step:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    assert "No space left" in cli(LINE, code=1).err and contents() == earlier


def test_a_missed_gate_leaves_the_earlier_output(cli, earlier, project):
    cli(LINE, "--data", "samples.npy", "--min-sqnr", "150", code=3)
    assert contents() == earlier


@pytest.mark.parametrize("keep", [shutil.move, shutil.copy, os.link])
@pytest.mark.parametrize("name", ["q-v1.onnx", ".q.onnx.bak"])
def test_a_model_that_was_moved_or_copied_keeps_its_weights(cli, earlier, keep, name):
    keep("out/q.onnx", f"out/{name}")
    for flag in ("--per-tensor", "--reduce-range"):
        cli(LINE, flag)
    assert len(contents()) == 4 and oracles.session(f"out/{name}") and oracles.session("out/q.onnx")


def test_a_side_file_goes_only_with_its_model_and_only_if_it_is_unchanged(cli, earlier):
    [side] = Path("out").glob("*.data")
    side.write_bytes(b"edited")
    stranger = Path("out/q.onnx.0123456789abcdef.data")
    stranger.write_bytes(b"mine")
    cli(LINE, "--per-tensor")
    assert (side.read_bytes(), stranger.read_bytes()) == (b"edited", b"mine")


def test_a_move_whose_undoing_is_interrupted_too_loses_nothing(cli, earlier, monkeypatch):
    line = "quantize-dynamic in -o folder"
    cli(line)
    before = contents("folder")
    rename = os.rename
    calls = []

    def failing(source, target):
        calls.append(source)
        # The first names the side file, and the second moves the earlier folder aside.
        if len(calls) in (3, 4):
            raise OSError(5, "Input/output error")
        rename(source, target)

    monkeypatch.setattr(os, "rename", failing)
    monkeypatch.setattr(os, "replace", failing)
    cli(line, "--per-tensor", code=1)
    assert len(calls) == 5 and contents("folder") == before


def test_parallel_runs_in_one_folder(earlier):
    lines = [LINE, f"{LINE} --per-tensor", LINE.replace("q.onnx", "r.onnx")]
    runs = [subprocess.Popen([sys.executable, "-m", "quantkit", *line.split(), "--quiet"]) for line in lines]
    assert [run.wait() for run in runs] == [0, 0, 0]
    assert len(contents()) == 4 and oracles.session("out/q.onnx") and oracles.session("out/r.onnx")


def test_an_unusable_output_is_noticed_before_the_model_is_read(cli, project):
    assert "is not a folder" in cli("quantize-dynamic absent.onnx -o model.onnx/q.onnx", code=1).err
    assert "is a folder" in cli("quantize-dynamic absent.onnx -o photos", code=1).err


def test_an_input_is_never_overwritten(cli, earlier, project):
    before = contents("in")
    (os.symlink if platforms.has_symlinks() else os.link)("in/m.onnx", "link.onnx")
    for output in ("in/m.onnx", "in/weights.bin", "link.onnx", "samples.npy"):
        assert "never overwritten" in cli(f"quantize-static in/m.onnx --data samples.npy -o {output}", code=2).err
    assert contents("in") == before


def test_an_output_replaces_neither_a_file_of_another_kind_nor_a_models_weights(cli, earlier):
    [weights] = Path("out").glob("*.data")
    lines = {
        "out/q.onnx": "quantize-dynamic in/m.onnx -o",
        "out/stats": "calibrate in/m.onnx --random 2 -o",
        "out/plan": "quantize-dynamic in/m.onnx -o other.onnx --save-plan",
        "out/page": "quantize-dynamic in/m.onnx -o other.onnx --html",
        "out/table": "export-table stats --format trt -o",
    }
    cli(lines["out/stats"], "stats")
    for own in ("out/stats", "out/plan", "out/page", "out/table"):
        for _ in range(2):
            cli(lines[own], own)
    before = contents()
    for own, line in lines.items():
        assert "holds the weights of q.onnx" in cli(line, weights, code=2).err
        for other in {"out/q.onnx", "out/stats", "out/plan"} - {own}:
            assert "this output is not" in cli(line, other, code=2).err
    assert contents() == before


def test_nothing_is_written_to_the_working_folder(cli, project, monkeypatch):
    (project / "frozen").mkdir(mode=0o555)
    monkeypatch.chdir(project / "frozen")
    before = Path().stat().st_mtime_ns
    cli("preprocess ../model.onnx -o ../p.onnx")
    cli("quantize-static ../p.onnx --data ../samples.npy -o ../q.onnx --html ../q.html")
    cli("bench ../q.onnx --runs 1 --profile")
    assert Path().stat().st_mtime_ns == before
