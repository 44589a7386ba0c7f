"""A model's peak memory is measured in a process of its own, which runs this module."""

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
    """Return the bytes that loading and running the model add to a process's peak, or None if that is unknown."""
    with scratch_folder() as folder:
        # An array of objects could be loaded only through pickle, so strings are stored as text.
        arrays = [array.astype(str) if array.dtype.hasobject else array for array in feed.values()]
        np.savez(folder / "feed.npz", *arrays)
        request = {
            "model": str(path),
            "runtime": asdict(runtime),
            "feed": str(folder / "feed.npz"),
            "inputs": list(feed),
            "custom_ops": custom_op_libraries(),
        }
        command = [sys.executable, "-P", "-m", __name__]
        done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True, errors="replace")
    if done.returncode:
        messages = done.stderr.strip().splitlines() or ["no message"]
        warn(f"{path}: its peak memory could not be measured: {messages[-1]}")
        return None
    return int(done.stdout.split()[-1])


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    class _MemoryCounters(ctypes.Structure):
        """This is PROCESS_MEMORY_COUNTERS of the Windows API."""

        _fields_ = (
            ("size", wintypes.DWORD),
            ("page_faults", wintypes.DWORD),
            ("peak_working_set", ctypes.c_size_t),
            ("other_counters", ctypes.c_size_t * 7),
        )

    def _peak_bytes() -> int:
        """Return the most resident memory that this process has held."""
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        this_process = wintypes.HANDLE(-1)
        counters = _MemoryCounters()
        if not kernel.K32GetProcessMemoryInfo(this_process, ctypes.byref(counters), ctypes.sizeof(counters)):
            raise ctypes.WinError(ctypes.get_last_error())
        return int(counters.peak_working_set)

else:
    import resource

    def _peak_bytes() -> int:
        """Return the most resident memory that this process has held."""
        # On Linux, getrusage starts from the parent's peak.
        if (status := Path("/proc/self/status")).exists():
            return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit


def _measure() -> None:
    """Load and run the model that standard input names, and print how many bytes that added to the peak."""
    request = json.load(sys.stdin)
    feed = dict(zip(request["inputs"], np.load(request["feed"]).values(), strict=True))
    before = _peak_bytes()
    with using_custom_ops(request["custom_ops"]):
        session = Session(Path(request["model"]), Runtime(**request["runtime"]), request["model"])
    for _ in range(2):
        session.run(feed)
    sys.stdout.write(f"{_peak_bytes() - before}\n")


if __name__ == "__main__":
    _measure()
