"""Nothing that a run reads is overwritten by what it writes."""

import os
import sys
from pathlib import Path

import nets
import pytest
from awkward import with_external_data

STATIC = "quantize-static model.onnx"


@pytest.fixture
def inputs(cli, project):
    with_external_data(nets.classifier(), project / "outer.onnx")
    [weights] = (path for path in project.iterdir() if path.suffix not in (".onnx", ".npy", ""))
    os.link(weights, "weights.hardlink")
    Path("q.toml").write_text("limit = 4")
    Path("labels.csv").write_text("".join(f"{index}.png,1\n" for index in range(12)))
    Path("mine.py").write_text("import numpy as np\ndef rows():\n    return [{'x': x} for x in np.load('samples.npy')]")
    Path("preprocessor_config.json").write_text("{}")
    Path("shards").mkdir()
    for index in (1, 2):
        cli(f"calibrate model.onnx --data samples.npy --shard {index}/2 -o shards/{index}")


@pytest.mark.parametrize(
    "line",
    [
        "compare outer.onnx model.onnx --data samples.npy --html weights.hardlink",
        "compare model.onnx model.onnx --data photos --labels labels.csv --html labels.csv",
        f"{STATIC} --data samples.npy --config q.toml -o q.toml",
        f"{STATIC} --calibration shards -o shards/2",
        f"{STATIC} --data photos --limit 1 -o photos/7.png",
        f"{STATIC} --data photos -o preprocessor_config.json",
        f"{STATIC} --reader mine.py:rows -o samples.npy",
        f"{STATIC} --reader mine.py:rows -o mine.py",
        "export-table shards --format json -o shards/1",
        "preprocess outer.onnx -o weights.hardlink",
    ],
)
def test_an_output_may_not_be_an_input(cli, inputs, line):
    target = Path(line.split()[-1])
    before = target.read_bytes()
    assert "is an input" in cli(line, code=2).err and target.read_bytes() == before


def test_two_outputs_may_not_be_one_file(cli, project):
    assert "two outputs" in cli(f"{STATIC} --random 2 -o same --html photos/../same", code=2).err


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX file modes")
def test_a_replaced_model_keeps_its_permissions(cli, project):
    Path("q.onnx").touch(0o600)
    cli("quantize-dynamic model.onnx -o q.onnx")
    assert Path("q.onnx").stat().st_mode & 0o777 == 0o600
