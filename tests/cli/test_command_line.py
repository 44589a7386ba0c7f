"""What scripts rely on: exit codes, streams, gates, selection, config files and repeatable bytes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nets
import numpy as np
import onnx
import oracles
import pytest

import quantkit
from quantkit.cli.program import program

STATIC = "quantize-static model.onnx --data samples.npy -o q.onnx"
EVERY_COMMAND = [
    "preprocess model.onnx -o p.onnx --input-shape x=2x3x16x16",
    "calibrate model.onnx --data photos --preset imagenet -o m.calib",
    "export-table m.calib -o m.cache --format trt",
    "quantize-static model.onnx --dry-run",
    f"{STATIC} --effort high --min-sqnr 10 --max-float 10",
    "quantize-dynamic model.onnx -o d.onnx",
    "compare model.onnx q.onnx --data samples.npy",
    "bench model.onnx q.onnx --runs 3 --profile",
    "inspect q.onnx --target cpu",
    "inspect m.calib",
]


def test_every_command_prints_one_json_object_or_tidy_text(cli, project):
    for line in EVERY_COMMAND:
        report = cli(f"{line} --json").json
        assert (report["schema"], report["status"], report["command"]) == (1, "ok", line.split()[0])
        text = cli(line)
        assert text.out and max(map(len, text.out.splitlines())) <= 80 and "\x1b" not in text.out + text.err


@pytest.mark.parametrize("name", program.commands)
def test_help_fits_80_columns_and_has_an_example(cli, name):
    text = cli(f"{name} --help").out
    assert f"  quantkit {name} " in text.partition("Examples:")[2] and max(map(len, text.splitlines())) <= 80


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "quantkit", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"numpy", "onnx", "onnxruntime", "sympy", "rich", "PIL"}


def test_shell_completion():
    words = {"_QUANTKIT_COMPLETE": "bash_complete", "COMP_WORDS": "quantkit inspect --target te", "COMP_CWORD": "3"}
    done = subprocess.run([sys.executable, "-m", "quantkit"], env=os.environ | words, capture_output=True, text=True)
    assert done.stdout.split() == ["plain,tensorrt"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_on_a_terminal_unless_no_color_is_set(no_color):
    ours, theirs = os.openpty()
    subprocess.run(
        [sys.executable, "-m", "quantkit", "nonsense"], stderr=theirs, env=os.environ | {"NO_COLOR": no_color}
    )
    assert (b"\x1b[" in os.read(ours, 1000)) == (not no_color)


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("quantize-static model.onnx -o q.onnx", "--data"),
        ("quantize-static model.onnx --random 2", "-o FILE"),
        ("quantize-static model.onnx -o q.onnx --random 2 --min-sqnr 20", "real samples"),
        ("quantize-static model.onnx -o q.onnx --random 2 --effort high", "real samples"),
        ("quantize-dynamic model.onnx -o q.onnx --min-agreement 90", "real samples"),
        (f"{STATIC} --random 2", "Pass one"),
        (f"{STATIC} --max-float 10", "--min-sqnr"),
        (f"{STATIC} --limit 0", "at least 1"),
        (f"{STATIC} --min-sqnr nan", "must be a number"),
        (f"{STATIC} --method best", "'entropy'"),
        (f"{STATIC} --input-shape 1x3", "NAME=SHAPE"),
        ("calibrate model.onnx -o c --random 2 --shard 0/2", "counts from 1"),
        ("bench model.onnx --min-speedup 1", "first model"),
    ],
)
def test_wrong_usage_exits_2_with_one_line(cli, project, line, advice):
    outcome = cli(line, code=2)
    assert advice in outcome.err and outcome.err.count("\n") == 1 and not outcome.out


def test_a_missed_gate_exits_3_and_writes_only_the_page(cli, project):
    report = cli(f"{STATIC} --min-sqnr 150 --min-agreement 50 --force --html q.html --json", code=3).json
    assert (report["status"], report["output"], [gate["passed"] for gate in report["gates"]]) == (
        "gate_missed",
        None,
        [False, True],
    )
    assert (report["samples"], report["check"]["samples"]) == (16, 4)
    assert not Path("q.onnx").exists() and "Gate missed" in Path("q.html").read_text()


def test_gates_never_change_the_model(cli, project):
    assert cli(f"{STATIC} --json").json["check"]["samples"] == 8
    ungated = Path("q.onnx").read_bytes()
    for gate in ("--min-sqnr 10", ""):
        assert cli(f"{STATIC} --eval-data samples.npy {gate} --json").json["check"]["samples"] == 20
    assert Path("q.onnx").read_bytes() == ungated


def test_a_ruined_result_needs_force(cli, project):
    np.save("loud.npy", 1000 * np.load("samples.npy"))
    assert "mostly noise" in cli(f"{STATIC} --eval-data loud.npy", code=3).err and not Path("q.onnx").exists()
    assert "nothing was quantized" in cli(STATIC, "--exclude", "*", code=3).err
    assert "--force" in cli(f"{STATIC} --eval-data loud.npy --force").err and Path("q.onnx").exists()


def test_agreement_is_refused_for_other_outputs():
    with pytest.raises(quantkit.UsageError, match="--min-sqnr"):
        quantkit.quantize_static(nets.encoder(), data=nets.token_feeds(), min_agreement=90)


@pytest.mark.parametrize(
    ("flags", "integer"),
    [
        ("--exclude block.*", {"stem", "depthwise", "head"}),
        ("--include block.* --exclude block.1", {"block.0"}),
        ("--exclude block.0", {"stem", "block.1", "depthwise", "head"}),
        ("--op-types Gemm", {"head"}),
        ("--exclude batchnormalization1", {"block.0", "block.1", "depthwise", "head"}),
    ],
)
def test_selection(cli, project, flags, integer):
    planned = cli(f"{STATIC} {flags} --dry-run --json").json["nodes"]
    assert {node["name"] for node in planned if node["weighted"] and node["mode"] == "integer"} == integer
    assert not Path("q.onnx").exists()
    cli(f"{STATIC} {flags}")
    assert {node["name"] for node in cli("inspect q.onnx --json").json["nodes"] if node["integer"]} == integer


def test_a_pattern_that_matches_nothing_suggests_near_names(cli, project):
    assert "Nearest: 'depthwise'" in cli(f"{STATIC} --exclude depthwize", code=1).err
    assert "Nearest: 'Conv'" in cli(f"{STATIC} --op-types conv", code=1).err


def test_the_same_run_gives_the_same_bytes_and_records_no_path(project):
    results = set()
    for seed in "12":
        line = [
            sys.executable,
            "-m",
            "quantkit",
            "quantize-static",
            project / "model.onnx",
            "--data",
            project / "samples.npy",
            "--effort",
            "high",
            "-o",
            project / "q.onnx",
        ]
        subprocess.run(line, env=os.environ | {"PYTHONHASHSEED": seed}, check=True, capture_output=True)
        results.add((project / "q.onnx").read_bytes())
    (content,) = results
    metadata = {each.key: each.value for each in onnx.load_from_string(content).metadata_props}
    assert (
        metadata["quantkit.version"] == quantkit.__version__
        and json.loads(metadata["quantkit.options"])["effort"] == "high"
    )
    assert project.name.encode() not in content


def test_quiet_prints_nothing_on_success(cli, project):
    outcome = cli(f"{STATIC} --quiet")
    assert not outcome.out and not outcome.err


def test_names_stay_text_in_the_terminal_and_in_markdown(cli, project):
    model = nets.classifier()
    model.graph.node[-1].output[0] = model.graph.output[0].name = "[red]\x1b[2J|<b>"
    onnx.save(model, "model.onnx")
    assert "[red]\\x1b[2J|<b>" in cli("inspect model.onnx").out
    assert "\\[red\\]\\\\x1b\\[2J\\|\\<b\\>" in cli("compare model.onnx model.onnx --data samples.npy --markdown").out


def test_an_absent_provider_is_an_error_that_lists_those_present(cli, project):
    message = cli(f"{STATIC} --provider qnn", code=1).err
    assert "cpu" in message and "onnxruntime-qnn" in message


def test_two_builds_of_the_runtime_are_explained(cli, project, monkeypatch):
    monkeypatch.setattr("quantkit.runtime.providers._installed_builds", lambda: ["onnxruntime", "onnxruntime-gpu"])
    assert "pip uninstall -y onnxruntime onnxruntime-gpu" in cli(STATIC).err


def test_preprocess_folds_batchnorm_and_fixes_shapes(cli, project):
    report = cli("preprocess model.onnx -o p.onnx --input-shape x=2x3x16x16 --opset 18 --json").json
    assert report["opset"]["after"] == 18 and "BatchNormalization" not in oracles.operators(onnx.load("p.onnx"))
    assert oracles.session("p.onnx").get_outputs()[0].shape == [2, 10]
    assert "does not fit" in cli("preprocess model.onnx -o p.onnx --input-shape x=1x4x16x16", code=1).err


def test_preprocess_goes_on_when_symbolic_inference_gives_up(cli):
    net = nets.Net()
    onnx.save(
        net.model(net.Relu(net.Reshape(net.input("x", [4]), net.Abs(net.Shape(net.Compress("x", [True] * 4)))))),
        "m.onnx",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("quantkit.graph.shapes.symbolic_shapes", lambda model: 1 / 0)
        outcome = cli("preprocess m.onnx -o p.onnx --json")
    assert "gave up" in outcome.err and outcome.json["shape_inference"] == "onnx" and outcome.json["sqnr_db"] > 100


TOML = """
data = "../photos"
preset = "imagenet"
mean = [0.1, 0.2, 0.3]
runs = 2

[quantize-static]
output = "made.onnx"
exclude = ["head"]
per-tensor = true
input_shape = { x = [2, 3, 16, 16] }
limit = 6
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", ["toml", "json"])
def test_config_files(cli, project, encoding, suffix):
    import tomllib

    (project / "conf").mkdir()
    text = TOML if suffix == "toml" else json.dumps(tomllib.loads(TOML), indent=1)
    (project / "conf" / f"q.{suffix}").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    cli(f"quantize-static model.onnx --config conf/q.{suffix} --limit 4")
    recorded = cli("inspect conf/made.onnx --json").json["quantkit_options"]
    assert (recorded["samples"], recorded["exclude"], recorded["per_channel"]) == (4, ["head"], False)
    assert recorded["preprocessing"]["mean"] == [0.1, 0.2, 0.3]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("presets = 'yolo'", "'presets' is not an option. Nearest: 'preset'"),
        ("[bench]\neffort = 'high'", "belongs under [quantize] or [quantize-static]"),
        ("force = 'no'", "true or false"),
        ("limit = 'many'", "--limit"),
    ],
)
def test_a_wrong_config_key_is_named(cli, project, text, message):
    (project / "q.toml").write_text(text)
    assert message in cli(f"{STATIC} --config q.toml", code=2).err
