"""Ask NVIDIA's TensorRT-RTX, where it is installed, whether it can build an engine from a model."""

import json
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from quantkit.core.errors import QuantkitError
from quantkit.files.atomic import scratch_folder

_PROGRAM = Path(__file__).with_name("tensorrt_engine.py")
# This is how a process ends that the system killed, usually for want of memory.
_KILLED = -9


@dataclass(frozen=True)
class Answer:
    """The builder's answer holds its objection, which is None if it built an engine, and the node at fault if known."""

    version: str
    objection: str | None
    node: str | None


def is_installed() -> bool:
    return find_spec("tensorrt_rtx") is not None


def ask_builder(model: Path, shapes: Mapping[str, Sequence[int]]) -> Answer:
    """Build an engine for inputs of these shapes, and discard it. Raise an error if the builder gives no verdict."""
    with scratch_folder() as folder:
        answer_file = folder / "answer.json"
        request = {"model": str(model), "shapes": dict(shapes), "answer": str(answer_file)}
        done = subprocess.run(
            [sys.executable, "-P", str(_PROGRAM)], input=json.dumps(request).encode(), capture_output=True
        )
        if done.returncode == _KILLED:
            raise QuantkitError("it was killed, perhaps for want of memory.")
        if not answer_file.exists():
            messages = done.stderr.decode(errors="replace").strip().splitlines() or ["no message"]
            raise QuantkitError(f"it did not start ({messages[-1]}). Install tensorrt-rtx again.")
        answer = json.loads(answer_file.read_text("utf-8"))
    objection = answer["objection"] and _without_source_locations(answer["objection"])
    return Answer(answer["version"], objection, answer["node"])


def _without_source_locations(message: str) -> str:
    """Reduce a message of the builder to one line, without its error code and its places in C++ files."""
    line = " ".join(message.split())
    wrapped = re.search(r"Error Code \d+: [\w ]+ \((.*)\)", line)
    cause = wrapped[1] if wrapped else line
    return re.sub(r"^\S+\.cpp:\d+: | In \S+ at \S+:\d+", "", cause).rstrip(". ")
