"""What a person reads: the verdict first, a log that is short and never silent, and no needless complaint."""

import io
import sys
import threading
from pathlib import Path

import onnx
import pytest

from quantkit.cli import terminal
from quantkit.core.events import listening, track, working_on

DATA = "--data samples.npy"


@pytest.mark.parametrize("form", ["", "--markdown"])
@pytest.mark.parametrize(
    ("line", "flag"),
    [
        (f"quantize-static model.onnx -o r.onnx {DATA} --min-agreement 0", "--min-sqnr"),
        (f"compare model.onnx q.onnx {DATA} --min-agreement 0", "--min-sqnr"),
        ("bench model.onnx q.onnx --runs 3", "--min-speedup"),
    ],
)
def test_a_missed_gate_is_the_first_thing_printed(cli, project, line, flag, form):
    cli(f"quantize-static model.onnx -o q.onnx {DATA}")
    printed = cli(f"{line} {flag} 999 {form}", code=3).out
    assert printed.startswith("- **MISSED**" if form else "MISSED")
    assert flag in printed.splitlines()[0] and printed.count("MISSED") == 1


def test_a_log_names_each_step_once(cli, project):
    lines = cli(f"quantize model.onnx -o q.onnx {DATA} --min-sqnr 999", code=3).err.splitlines()
    assert sum(line.startswith("note: Tried") for line in lines) > 1
    assert lines.count("Checking against float") == lines.count("Quantizing") == 1


class Screen(io.StringIO):
    """This stream lets a test wait until a text has been written to it."""

    def __init__(self, is_terminal):
        super().__init__()
        self.isatty = lambda: is_terminal
        self._written = threading.Condition()

    def write(self, text):
        with self._written:
            self._written.notify_all()
            return super().write(text)

    def shows(self, text):
        with self._written:
            return self._written.wait_for(lambda: text in self.getvalue(), timeout=60)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_silence_is_broken_while_the_work_reports_nothing(monkeypatch, is_terminal):
    screen = Screen(is_terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "_SECONDS_OF_SILENCE", 0)
    monkeypatch.setattr(terminal, "_SECONDS_BETWEEN_LOOKS", 0.01)
    listener = terminal.Terminal(quiet=False, verbose=False)
    with listener.watching(), listening(listener):
        assert screen.shows("Working")
        with working_on("Fusing [x]"):
            with working_on("Timing"):
                pass
            screen.truncate(0)
            assert screen.shows("Fusing [x]" if is_terminal else "Fusing [x]: ")
            for item in track(range(3), "Fitting", 3):
                if item == 2:
                    assert screen.shows("2/3" if is_terminal else "Fitting: 2 of 3, about")


@pytest.mark.parametrize(
    "line",
    [
        "quantize-dynamic model.onnx -o new/er/out --html new/er/pages/out.html",
        f"calibrate model.onnx {DATA} -o new/er/out",
        f"compare model.onnx model.onnx {DATA} --html new/er/out",
        "preprocess model.onnx -o new/er/out",
        "quantize-dynamic folder -o new/er/out --save-plan new/er/out/plan.json",
    ],
)
def test_an_outputs_missing_folders_are_created(cli, project, line):
    Path("folder").mkdir()
    onnx.save(onnx.load("model.onnx"), "folder/model.onnx")
    cli(line)
    assert all(Path(word).exists() for word in line.split() if word.startswith("new/"))


@pytest.mark.parametrize(
    ("outputs", "code", "message"),
    [
        (f"-o new/q.onnx {DATA} --min-sqnr 999", 3, "Nothing was written"),
        ("-o new/../model.onnx", 1, "a folder that does not exist"),
        ("-o new --html new/page.html", 2, "as a file, and as a folder"),
        ("-o new/q.onnx --html new", 2, "as a file, and as a folder"),
    ],
)
def test_a_run_that_fails_creates_no_folder(cli, project, outputs, code, message):
    assert message in cli(f"quantize-dynamic model.onnx {outputs}", code=code).err
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("config", "flags", "warns"),
    [
        ('preset = "imagenet"', "", False),
        ('preset = "imagenet"', "--preset imagenet", True),
        ('preset = "yolo"\n[bench]\npreset = "imagenet"', "", True),
    ],
)
def test_only_an_option_that_was_meant_for_this_command_draws_a_warning(cli, project, config, flags, warns):
    Path("c.toml").write_text(config)
    outcome = cli(f"bench model.onnx {DATA} --runs 3 --config c.toml --json --verbose {flags}")
    assert "--preset has no effect" in outcome.err
    assert any("--preset" in warning for warning in outcome.json["warnings"]) == warns
