"""A model's peak memory, measured in a process of its own, which runs this module."""

import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np

from quantkit.core.events import warn
from quantkit.core.types import Feed
from quantkit.files.atomic import scratch_folder
from quantkit.runtime.custom_ops import custom_op_libraries, using_custom_ops
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Session


def peak_memory(path: Path, runtime: Runtime, feed: Feed) -> int | None:
    """The bytes that loading and running the model add to a process's peak; None where that cannot be measured."""
    if sys.platform == "win32":
        return None
    with scratch_folder() as folder:
        np.savez(
            folder / "feed.npz", *(array.astype(str) if array.dtype.hasobject else array for array in feed.values())
        )
        task = {
            "model": str(path),
            "runtime": asdict(runtime),
            "feed": str(folder / "feed.npz"),
            "inputs": list(feed),
            "custom_ops": custom_op_libraries(),
        }
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__], input=json.dumps(task), capture_output=True, text=True
        )
    if done.returncode:
        warn(
            f"{path}: its peak memory could not be measured: {(done.stderr.strip().splitlines() or ['no message'])[-1]}"
        )
        return None
    return int(done.stdout.split()[-1])


def _peak_bytes() -> int:
    # On Linux, getrusage starts from the parent's peak.
    if (status := Path("/proc/self/status")).exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _measure() -> None:
    task = json.load(sys.stdin)
    feed = dict(zip(task["inputs"], np.load(task["feed"]).values(), strict=True))
    before = _peak_bytes()
    with using_custom_ops(task["custom_ops"]):
        session = Session(Path(task["model"]), Runtime(**task["runtime"]), task["model"])
    for _ in range(2):
        session.run(feed)
    sys.stdout.write(f"{_peak_bytes() - before}\n")


if __name__ == "__main__":
    _measure()
