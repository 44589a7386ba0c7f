"""Run a user's program several times, with its models as they are or swapped, and keep what each run did."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantkit.commands.launch import find_program
from quantkit.commands.replayed_input import ReplayedInput
from quantkit.core.errors import QuantkitError
from quantkit.core.events import detail
from quantkit.recorder import layout
from quantkit.recorder.swap import KnownModel
from quantkit.recorder.tallies import Tally, read_tallies

# The user's own environment overrides these. The first gives sets one order in every run. The second lets the
# program print any character into a file, as it can to a console, which on Windows it otherwise could not.
_DEFAULT_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONIOENCODING": "utf-8"}
# An interrupted program has this long to end before it is killed.
_GRACE_SECONDS = 3
# An error quotes this much of the program's last line on stderr.
_QUOTED_CHARACTERS = 400


@dataclass(frozen=True)
class ProgramRun:
    # This is negative for a signal.
    exit_code: int
    output: str
    errors: str
    seconds: float
    tallies: Mapping[str, Tally]

    def tally_of(self, model: str) -> Tally:
        return self.tallies.get(model, Tally())

    @property
    def failure(self) -> str:
        """Say how a run that failed ended, and quote its last line on stderr."""
        code = self.exit_code
        ending = f"was killed by signal {-code}" if code < 0 else f"exited with {code}"
        lines = self.errors.strip().splitlines()
        if not lines:
            return f"It {ending}, and wrote nothing to stderr."
        return f"It {ending}, after: {lines[-1].strip()[:_QUOTED_CHARACTERS]} (--verbose shows all of its stderr)."


class Program:
    """A program runs in this process's folder and environment, and gets the same standard input each time."""

    def __init__(self, command: Sequence[str], python_path: str, scratch: Path) -> None:
        self._command = command
        self._executable = find_program(command[0])
        self._python_path = python_path
        self._scratch = scratch
        self._input = ReplayedInput(scratch / "stdin")

    def run(self, models: Sequence[KnownModel]) -> ProgramRun:
        """Run the program to its end, with each of these models opened from its replacement, if it has one."""
        folder = Path(tempfile.mkdtemp(dir=self._scratch)).absolute()
        (folder / layout.KNOWN_MODELS).write_text(json.dumps(models))
        hooks = {"PYTHONPATH": self._python_path, layout.SWAP_ENVIRONMENT: str(folder)}
        environment = {**_DEFAULT_ENVIRONMENT, **os.environ, **hooks}
        # Unlike pipes, files are not held open by a process that the program leaves behind.
        with (
            (folder / "stdout").open("wb") as stdout,
            (folder / "stderr").open("wb") as stderr,
            self._input.opened() as stdin,
        ):
            start = time.perf_counter()
            try:
                child = subprocess.Popen(
                    self._command,
                    executable=self._executable,
                    env=environment,
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                )
            except OSError as error:
                raise QuantkitError(
                    f"{self._command[0]}: cannot be started: {error.strerror}. "
                    "Give a whole command, as in `-- python app.py`."
                ) from error
            exit_code = _wait_for(child)
            seconds = time.perf_counter() - start
        run = ProgramRun(exit_code, _text(folder / "stdout"), _text(folder / "stderr"), seconds, read_tallies(folder))
        for line in run.errors.splitlines():
            detail(line)
        return run


def _wait_for(child: subprocess.Popen[bytes]) -> int:
    """Return a process's exit code. If the wait is interrupted, end the process first."""
    try:
        return child.wait()
    except BaseException:
        child.terminate()
        try:
            child.wait(_GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
        raise


def _text(path: Path) -> str:
    return path.read_bytes().decode(errors="backslashreplace").replace("\r\n", "\n")
