"""Each kind of model computes rightly on the oldest ONNX Runtime that its summary names."""

import subprocess
import sys
from pathlib import Path

import nets
import numpy as np
import onnx
import oracles
import pytest
from attention_blocks import AttentionBlock
from llama import Llama

import quantkit

pytestmark = pytest.mark.runtimes

INSTALLS = Path(sys.prefix) / "runtimes"
RUN = """
import sys
sys.path.insert(0, sys.argv[1])
import numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
numpy.save("output.npy", session.run(None, dict(numpy.load("feed.npz")))[0])
print(onnxruntime.__version__)
"""


def run_on(version, model, feed, folder):
    exact = version if version.count(".") == 2 else f"{version}.0"
    install = INSTALLS / exact
    if not install.exists():
        packages = [f"onnxruntime=={exact}", "numpy<2"]
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", install, *packages], check=True)
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "feed.npz", **feed)
    done = subprocess.run([sys.executable, "-c", RUN, install], cwd=folder, capture_output=True, text=True)
    assert done.stdout.strip() == exact, done.stderr
    return np.load(folder / "output.npy").ravel()


def pictures(opset, ir_version):
    model = nets.classifier(opset=opset)
    model.ir_version = ir_version
    return model, nets.feeds_for(model, 1)[0]


def texts(model):
    mask = np.int64(np.arange(9) >= np.array([[0], [4], [9]]))
    return model, {"input_ids": np.random.default_rng(0).integers(30, size=mask.shape), "attention_mask": mask}


def prompts(spelling, past=0, new=20):
    """One text is whole, one is padded on the left, and one is empty."""
    rng = np.random.default_rng(0)
    mask = np.int64(np.arange(past + new) >= np.array([[0], [5], [past + new]]))[: 3 if new < 256 else 1]
    feed = {"input_ids": rng.integers(64, size=(len(mask), new)), "attention_mask": mask}
    feed["position_ids"] = mask.cumsum(1)[:, past:]
    for name in (f"past_key_values.{block}.{part}" for block in range(spelling.blocks) for part in ("key", "value")):
        feed[name] = rng.standard_normal((len(mask), spelling.kv_heads, past, spelling.size), "f")
    return spelling.model(), feed


def block(**form):
    return AttentionBlock(**form).model(), AttentionBlock(**form).feed(3, 7, 11)


STATIC, DYNAMIC = quantkit.quantize_static, quantkit.quantize_dynamic
UNFUSED = {"skip": ["fuse"]}
KINDS = {
    "Q/DQ": ("1.15", STATIC, {"random": 16}, lambda: pictures(17, 9)),
    "QOperator": ("1.15", STATIC, {"random": 16, "quant_format": "qoperator"}, lambda: pictures(17, 9)),
    "opset 20": ("1.17", STATIC, {"random": 16}, lambda: pictures(20, 9)),
    "opset 21": ("1.18", STATIC, {"random": 16}, lambda: pictures(21, 10)),
    "opset 22": ("1.21", STATIC, {"random": 16}, lambda: pictures(22, 10)),
    "opset 23": ("1.24.1", STATIC, {"random": 16}, lambda: pictures(23, 11)),
    "opset 24": ("1.24.1", STATIC, {"random": 16}, lambda: pictures(24, 11)),
    "opset 25": ("1.24.1", STATIC, {"random": 16}, lambda: pictures(25, 13)),
    "opset 23 alone": ("1.23", DYNAMIC, {}, lambda: pictures(23, 11)),
    "token scales": ("1.15", DYNAMIC, UNFUSED, lambda: texts(nets.encoder(heads=4))),
    "fixed scales": ("1.15", DYNAMIC, UNFUSED | {"random": 4}, lambda: prompts(Llama())),
    "4-bit blocks": ("1.17", DYNAMIC, UNFUSED | {"weight_only": True, "weight_type": "int4"}, lambda: block(heads=4)),
    "8-bit blocks": ("1.22", DYNAMIC, UNFUSED | {"weight_only": True}, lambda: block(heads=4)),
    "encoder": ("1.23.1", DYNAMIC, {}, lambda: texts(nets.encoder(heads=4))),
    "cross-attention": ("1.23.1", DYNAMIC, {}, lambda: block(crosses=True, biases_each_head=True)),
    "no mask": ("1.23", DYNAMIC, {}, lambda: block(crosses=True, padding=None)),
    "a bias for each grouped head": ("1.25", DYNAMIC, {}, lambda: block(group=2, biases_each_head=True)),
    "grouped heads": ("1.23.1", DYNAMIC, {"random": 4}, lambda: prompts(Llama(window=6))),
    "guarded rows": ("1.23.1", DYNAMIC, {"random": 4}, lambda: prompts(Llama(mask="guarded"))),
    "a cached step": ("1.23.1", DYNAMIC, {"random": 4}, lambda: prompts(Llama(rope="interleaved", turned=0.5), 8, 1)),
    "a long prompt": ("1.23.1", DYNAMIC, {"random": 4}, lambda: prompts(Llama(), 0, 300)),
    "a soft cap": ("1.27", DYNAMIC, {"random": 4}, lambda: prompts(Llama(cap=2.0, gelu=True))),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_runtime_that_the_summary_names_is_as_accurate_as_the_newest(kind, tmp_path):
    version, quantize, options, build = KINDS[kind]
    model, feed = build()
    result = quantize(model, **options)
    assert result.report["oldest_onnxruntime"] == version
    expected = oracles.run(model, [feed])
    on_oldest = oracles.decibels(expected, run_on(version, result.model, feed, tmp_path))
    assert on_oldest > max(oracles.sqnr(model, result.model, [feed]) - 2, 15)
