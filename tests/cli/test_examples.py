"""The examples' own commands, run on small models."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import nets
import onnx
import pytest
from conftest import save_tokenizer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs sh and make")

EXAMPLES = Path(__file__).parents[2] / "examples"
# Tests never depend on timing, and a model of random weights is held to no real accuracy.
GATES = {"MIN_SPEEDUP": "0", "MIN_AGREEMENT": "30"}


def shell(folder, line, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | GATES | variables | {"PATH": path, "EXAMPLES": str(EXAMPLES)}
    done = subprocess.run(line, shell=True, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_makefile_runs_the_whole_chain_in_parallel(project):
    printed = shell(project, 'make -s -j2 -f "$EXAMPLES/Makefile" MODEL=model.onnx DATA=photos')
    assert "Speed-up" in printed.splitlines()[-4]
    assert {"static.onnx", "dynamic.onnx", "tensorrt.cache", "report.html"} < {
        each.name for each in (project / "build").iterdir()
    }


def test_yolo(project):
    onnx.save(nets.detector(), project / "yolo.onnx")
    assert "mAP against float" in shell(project, '"$EXAMPLES/yolo.sh" yolo.onnx photos photos')


def test_transformer(project):
    onnx.save(nets.encoder(), project / "encoder.onnx")
    save_tokenizer(project / "tokenizer.json")
    (project / "lines.txt").write_text("a cat sat\ncat sat a cat\nsat a größer dog\n" * 4, "utf-8")
    assert shell(project, '"$EXAMPLES/transformer.sh" encoder.onnx tokenizer.json lines.txt').count("Wrote") == 3


def test_tensorrt(project):
    assert "keeps the rules of tensorrt" in shell(project, '"$EXAMPLES/tensorrt.sh" model.onnx photos imagenet')
    assert (project / "model.cache").read_text().startswith("TRT-100300-")


def test_the_workflow(project):
    for name in ("calibration", "evaluation"):
        shutil.copytree(project / "photos", project / "data" / name)
    for line in re.findall(r"- run: ((?:quantkit|mkdir) .*)", (EXAMPLES / "github-workflow.yml").read_text()):
        for shard in "12" if "$SHARD" in line else "1":
            shell(project, line, SHARD=shard, GITHUB_STEP_SUMMARY="summary.md")
    assert (project / "summary.md").read_text().count(": met") == 2


def test_language_and_speech(tmp_path):
    from decoders import save_language_model, save_speech_model

    save_language_model(tmp_path / "lm")
    save_speech_model(tmp_path / "asr")
    assert shell(tmp_path, '"$EXAMPLES/language.sh" lm texts.txt', MAX_KL_INT4="0.4").count("Wrote") == 2
    assert "Tokens/s" in shell(tmp_path, '"$EXAMPLES/speech.sh" asr clips')
