"""This module finds where a model's time goes, with the runtime's own profiler."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from quantkit.files.atomic import scratch_folder
from quantkit.runtime.handover import Handover
from quantkit.runtime.providers import Runtime
from quantkit.runtime.session import Session, Settings

# The profiler counts whole microseconds, so a short kernel's time is a mean over several calls.
_PROFILED_CALLS = 10
# The times are in milliseconds a call, by a node's name and operator type, as the runtime fused them.
KernelTimes = dict[tuple[str, str], float]


class Profiler:
    """A profiler opens sessions that record the time of each kernel, and sums their records."""

    def __init__(self, runtime: Runtime, folder: Path) -> None:
        self._runtime = runtime
        self._folder = folder
        self._sessions: list[Session] = []

    def open(self, model: Handover | Path, label: str) -> Session:
        settings = Settings(profile_prefix=self._folder / f"profile{len(self._sessions)}")
        self._sessions.append(Session(model, self._runtime, label, settings))
        return self._sessions[-1]

    def time(self, call: Callable[[], object]) -> KernelTimes:
        """Return each kernel's time in a call that runs the sessions opened here. Earlier runs do not count."""
        call()
        earlier = {session: session.runs for session in self._sessions}
        for _ in range(_PROFILED_CALLS):
            call()
        spent: defaultdict[tuple[str, str], float] = defaultdict(float)
        for session in self._sessions:
            events = json.loads(session.end_profiling().read_text("utf-8", "replace"), strict=False)
            starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
            start = min(starts[earlier[session] :], default=math.inf)
            for event in events:
                kind = event.get("args", {}).get("op_name")
                # A body's nodes are listed too, so its If or Loop would count twice.
                is_kernel = event["name"].endswith("_kernel_time") and kind not in ("If", "Loop", "Scan")
                if is_kernel and event["ts"] >= start:
                    spent[event["name"].removesuffix("_kernel_time"), kind] += event["dur"] / 1000 / _PROFILED_CALLS
        return dict(spent)


@contextmanager
def profiling(runtime: Runtime) -> Iterator[Profiler]:
    with scratch_folder() as folder:
        yield Profiler(runtime, folder)


def by_operator(times: KernelTimes) -> dict[str, float]:
    """Sum the kernels' times by operator type, slowest first."""
    spent: defaultdict[str, float] = defaultdict(float)
    for (_, kind), milliseconds in times.items():
        spent[kind] += milliseconds
    return dict(sorted(spent.items(), key=lambda item: -item[1]))
