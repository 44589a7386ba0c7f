import json
import signal
import sys
from dataclasses import dataclass

import nets
import numpy as np
import onnx
import oracles
import pytest
from hypothesis import HealthCheck, Phase, settings
from onnxruntime.quantization import CalibrationDataReader
from PIL import Image

from quantkit.algorithms.mixed_precision.node_times import NodeTimes
from quantkit.cli.main import main
from quantkit.evaluate.latency import time_in_turns
from quantkit.report.verdict import Sides

# The cases are small already, and shrinking one would outlast the time limit and hide its error.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")

needs_soft_cap = pytest.mark.skipif(not oracles.CAPS_RIGHTLY, reason="this ONNX Runtime computes a soft cap wrongly")


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """Every quantized model is twice as fast as float, so that no warning and no search depends on this machine."""

    def timed(models, runs, warmup):
        return np.full_like(time_in_turns(models, runs, warmup), [2.0] + [1.0] * (len(models) - 1))

    monkeypatch.setattr("quantkit.evaluate.speed.time_in_turns", timed)
    monkeypatch.setattr("quantkit.workloads.race._medians", lambda *times: Sides(2.0, 1.0))
    # A slow moment must not add a line of progress to stderr.
    monkeypatch.setattr("quantkit.cli.terminal._SECONDS_OF_SILENCE", float("inf"))
    # On a busy machine, the runtime's profile can show any node as slower on integers.
    for module in ("layers", "proposals"):
        monkeypatch.setattr(f"quantkit.search.{module}.node_times", lambda *given: NodeTimes({}, {}, total=1.0))


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in the test's own folder. Words in the first argument are split."""
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)

    def run(line, *more, code=0):
        monkeypatch.setattr(sys, "argv", ["quantkit", *line.split(), *map(str, more)])
        with pytest.raises(SystemExit) as stop:
            main()
        outcome = Outcome(stop.value.code, *capsys.readouterr())
        assert outcome.code == code, outcome.err
        assert "Traceback" not in outcome.err or "--verbose" in line, outcome.err
        return outcome

    yield run
    signal.signal(signal.SIGTERM, handler)


def save_photos(folder, count=12):
    folder.mkdir(parents=True)
    rng = np.random.default_rng(0)
    for index in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8))
        coarse.resize((40 + index, 48 - index), Image.Resampling.BICUBIC).save(folder / f"{index}.png")


@pytest.fixture
def project(tmp_path):
    """A folder with a classifier as model.onnx, photos/ and samples.npy."""
    onnx.save(nets.classifier(), tmp_path / "model.onnx")
    save_photos(tmp_path / "photos")
    np.save(tmp_path / "samples.npy", np.random.default_rng(0).standard_normal((20, 3, 16, 16), np.float32))
    return tmp_path


def save_tokenizer(path):
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", "a", "cat", "sat", "größer"])}
    padding = {
        "strategy": {"Fixed": 128},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    }
    model = {
        "type": "WordPiece",
        "vocab": vocabulary,
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    path.write_text(
        json.dumps(
            {
                "version": "1.0",
                "added_tokens": [],
                "padding": padding,
                "pre_tokenizer": {"type": "Whitespace"},
                "model": model,
            }
        )
    )
    return path


class Reader(CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)
