"""Open files, locks, names and exit codes, in which Windows differs. What holds everywhere is tested everywhere."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import oracles
import platforms
import pytest

from quantkit.files import journal
from quantkit.files.locks import is_locked, locked

QUANTKIT = [sys.executable, "-m", "quantkit"]
LINE = "quantize-dynamic model.onnx -o q.onnx"
HOLDS_A_LOCK = """
import pathlib, sys
from quantkit.files.locks import locked
with locked(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def litter():
    return list(Path().glob(".quantkit-tmp-*"))


def test_a_folder_is_locked_only_while_its_run_lives(tmp_path):
    with locked(tmp_path):
        assert is_locked(tmp_path / ".." / tmp_path.name)
    assert not is_locked(tmp_path)
    line = [sys.executable, "-c", HOLDS_A_LOCK, tmp_path]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        assert is_locked(tmp_path)
        run.kill()
    with locked(tmp_path):
        assert is_locked(tmp_path)
    assert not is_locked(tmp_path)


def test_a_read_only_output_is_replaced(cli, project):
    Path("q.onnx").touch()
    Path("q.onnx").chmod(0o444)
    cli(LINE)
    assert oracles.session("q.onnx") and not litter()


def test_written_texts_have_the_same_line_ends_everywhere(cli, project):
    Path("in").mkdir()
    Path("model.onnx").rename("in/model.onnx")
    cli("quantize-dynamic in -o out --html out/page.html --save-plan out/plan.json")
    for name in ("README.md", "quantkit-files.txt", "page.html", "plan.json"):
        content = Path("out", name).read_bytes()
        assert b"\n" in content and b"\r" not in content


def test_files_that_all_have_the_inode_0_are_told_apart(cli, project, monkeypatch):
    cli(LINE)
    stat = Path.stat

    def without_inode(path, **options):
        mode, _, *rest = stat(path, **options)
        return os.stat_result((mode, 0, *rest))

    monkeypatch.setattr(Path, "stat", without_inode)
    cli(LINE)
    assert "never overwritten" in cli("quantize-dynamic model.onnx -o model.onnx", code=2).err


def test_a_reader_that_closes_its_pipe_is_no_error(cli, project):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*QUANTKIT, "inspect", "model.onnx"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.returncode == 0 and b"error" not in done.stderr.lower()


@platforms.windows_only
def test_an_output_that_a_program_has_open_is_kept_whole(cli, project):
    Path("q.onnx").write_bytes(b"earlier")
    with Path("q.onnx").open("rb"):
        assert "Close any program" in cli(LINE, code=1).err
    assert Path("q.onnx").read_bytes() == b"earlier" and not litter()


@platforms.windows_only
def test_an_output_that_is_open_for_a_moment_is_replaced(cli, project, monkeypatch):
    with Path("q.onnx").open("wb") as scanned:
        monkeypatch.setattr(journal.time, "sleep", lambda seconds: scanned.close())
        cli(LINE)
    assert oracles.session("q.onnx") and not litter()


@platforms.windows_only
def test_a_neighbour_that_a_program_has_locked_stops_nothing(cli, project):
    import _winapi

    Path("page.html").write_text("earlier")
    unshared = _winapi.CreateFile("samples.npy", _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    cli(LINE, "--html", "page.html")
    _winapi.CloseHandle(unshared)


@platforms.windows_only
@pytest.mark.parametrize("name", ["model:int8.onnx", "NUL", "aux.onnx", "q?.onnx", "q."])
def test_a_reserved_name_is_refused_before_any_work(cli, name):
    assert "Windows reserves" in cli("quantize-dynamic absent.onnx -o", name, code=2).err


@platforms.windows_only
def test_no_staging_folder_is_private(cli, project, monkeypatch):
    """From Python 3.12.4 on, mode 0o700 gives a folder an owner-only ACL, which its files keep when they move out."""
    mkdir = os.mkdir
    modes = []

    def watched(path, mode=0o777):
        if Path(path).resolve().is_relative_to(project.resolve()):
            modes.append(mode)
        mkdir(path, mode)

    monkeypatch.setattr(os, "mkdir", watched)
    cli(LINE)
    assert set(modes) == {0o777}


@platforms.windows_only
@pytest.mark.parametrize("python", ["python", r"env\Scripts\python"])
def test_the_recorded_python_is_that_of_the_virtual_environment(cli, monkeypatch, python):
    venv.create("env")
    monkeypatch.setenv("PATH", str(Path("env/Scripts").absolute()), prepend=os.pathsep)
    cli("record -o run --", python, "-c", "import sys; open('prefix', 'w').write(sys.prefix)")
    assert Path(Path("prefix").read_text()).samefile("env")


@platforms.windows_only
def test_the_exit_code_of_a_crash_is_passed_on(tmp_path):
    access_violation = 0xC0000005
    program = f"import os; os._exit({access_violation - (1 << 32)})"
    line = [*QUANTKIT, "record", "-o", tmp_path / "run", "--", sys.executable, "-c", program]
    assert subprocess.run(line, capture_output=True).returncode == access_violation
