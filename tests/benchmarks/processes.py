"""The time and peak memory of a whole process."""

import re
import subprocess
import sys
import time
from pathlib import Path

# A child starts from its parent's peak, so a bare interpreter stands in between.
_LAUNCHER = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
print(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(bool(status))
"""


def cost(*arguments):
    """Seconds and megabytes of Python run with these arguments."""
    start = time.perf_counter()
    line = [sys.executable, "-S", "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\nfailed: {arguments}")
    return time.perf_counter() - start, int(done.stdout) / 1e6


def unmapped_cost(*arguments):
    """Seconds, and the most megabytes that no file backs, looked at ten times a second."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdout=sys.stderr) as process:
        while process.poll() is None:
            found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = max(peak, int(found[1]) if found else 0)
            time.sleep(0.1)
    if process.returncode:
        sys.exit(f"failed: {arguments}")
    return time.perf_counter() - start, peak * 1024 / 1e6


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*cells):
    row(*cells)
    print("|" + "---|" * len(cells))
