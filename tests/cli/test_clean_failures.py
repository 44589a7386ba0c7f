"""Whatever goes wrong ends in a line or two, the documented exit code, and under --json one object."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import nets
import numpy as np
import onnx
import pytest

posix = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's devices, limits and file names")
STATIC = "quantize-static model.onnx -o q.onnx"


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("quantize-dynamic loose.onnx -o q.onnx", 1, "'nowhere'"),
        (f"{STATIC} --config home.toml", 1, "no-such-user"),
        (f"{STATIC} --config wrong.toml", 2, "limit"),
        (f"{STATIC} --random 2 --threads 99999999999", 2, "--threads"),
        (f"{STATIC} --random 2 --no-such-flag", 2, "--no-such-flag"),
        (f"{STATIC} --random 2 --percentile 99.9 --method mse", 2, "--percentile"),
        (f"{STATIC} --data=", 2, "--data"),
        (f"{STATIC} --reader leaves.py:samples", 1, "SystemExit"),
        ("no-such-command", 2, "no-such-command"),
    ],
)
def test_a_failure_is_one_line_and_one_object(cli, project, line, code, words):
    model = nets.classifier()
    model.graph.node[2].input[0] = "nowhere"
    onnx.save(model, "loose.onnx")
    Path("home.toml").write_text('data = "~no-such-user/photos"')
    Path("wrong.toml").write_text('limit = "many"')
    Path("leaves.py").write_text("import sys\ndef samples():\n    sys.exit(0)\n")
    outcome = cli(line, "--json", code=code)
    assert outcome.json["status"] == "error" and words in outcome.json["error"] and "bug" not in outcome.err
    assert outcome.err.count("\n") == 1 and not Path("q.onnx").exists()


def test_a_likely_slip_is_not_taken_without_a_word(cli, project):
    assert "the method is percentile" in cli(f"{STATIC} --random 2 --percentile 99.9").err
    assert "Did you mean 95?" in cli(f"{STATIC} --data samples.npy --min-agreement 0.95").err


def in_a_shell(line, before=""):
    program = f"{shlex.quote(sys.executable)} -m quantkit"
    return subprocess.run(f"{before} {program} {line}", shell=True, capture_output=True, text=True, errors="replace")


@posix
@pytest.mark.parametrize(
    ("ending", "code", "is_written"),
    [("--json >/dev/full", 1, True), ("2>&-", 0, True), ("2>/dev/full", 0, True), ("--min-sqnr 150 >&-", 3, False)],
)
def test_closed_and_full_streams(cli, project, ending, code, is_written):
    done = in_a_shell(f"{STATIC} --data samples.npy {ending}")
    assert (done.returncode, Path("q.onnx").exists()) == (code, is_written) and "Traceback" not in done.stderr


@posix
def test_a_failed_temporary_write_blames_the_temporary_folder(cli, project):
    np.savez_compressed("large.npz", x=np.zeros((200, 3, 16, 16), "f"))
    done = in_a_shell(f"{STATIC} --data large.npz", "ulimit -f 4;")
    assert done.returncode == 1 and "TMPDIR" in done.stderr and "large.npz" not in done.stderr


@posix
def test_a_name_that_is_not_utf_8_is_written_and_printed(cli, project):
    name = os.fsdecode(b"\xff.onnx")
    assert "\\udcff.onnx" in cli("quantize-dynamic model.onnx -o", name).out
    assert cli("inspect --json", name).json["parameters"] > 0


INTERRUPTED_IMPORT = """
import os, signal, sys
from quantkit.cli.main import main

signal.signal(signal.SIGINT, signal.default_int_handler)
module = sys.argv.pop(1)
sys.addaudithook(lambda event, given: event == "import" and given[0] == module and os.kill(os.getpid(), signal.SIGINT))
main()
"""


@posix
@pytest.mark.parametrize("module", ["click", "numpy", "onnxruntime"])
def test_ctrl_c_during_imports(cli, project, module):
    line = [sys.executable, "-c", INTERRUPTED_IMPORT, module, "inspect", "model.onnx", "--json"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "error: Interrupted.\n") and json.loads(done.stdout)["error"]


def test_a_suggested_exclude_can_be_pasted_whatever_the_names_hold(cli, project):
    model = nets.classifier()
    for node in model.graph.node:
        node.name = f" it's\t[{node.name}]*"
    onnx.save(model, "model.onnx")
    line = f"{STATIC} --data samples.npy"
    gate = cli(f"{line} --json").json["check"]["sqnr_db"] + 3
    printed = cli(f"{line} --min-sqnr {gate} --max-float 100").out
    flags = shlex.split(printed[printed.index("--skip repair") :].replace("\\\n", ""))
    assert "--exclude" in flags and cli(f"{line} --min-sqnr {gate}", *flags)


def test_a_table_keeps_a_names_leading_space(cli, project):
    model = nets.classifier()
    model.graph.node[0].input[0] = model.graph.input[0].name = " x"
    onnx.save(model, "model.onnx")
    cli("calibrate model.onnx --random 2 -o m.calib")
    cli("export-table m.calib --format trt -o m.cache")
    assert "\n x: " in Path("m.cache").read_text()
    report = cli(f"{STATIC} --calibration m.cache --target tensorrt --json").json
    assert {node["mode"] for node in report["nodes"]} == {"integer"}


@posix
def test_an_overwritten_model_keeps_its_mode(cli, project):
    Path("q.onnx").touch(0o600)
    cli(f"{STATIC} --random 2")
    assert Path("q.onnx").stat().st_mode & 0o777 == 0o600
