"""Timing models in turns, so that a machine's changing load falls on all of them alike."""

import json
import platform
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from quantkit.core.atomic import scratch_folder
from quantkit.core.events import track
from quantkit.core.parallel import usable_cores
from quantkit.core.types import Array, Feed
from quantkit.report.timings import Machine, Timing
from quantkit.runtime.handover import Handover
from quantkit.runtime.providers import RUNTIME_VERSION, Runtime
from quantkit.runtime.session import Session, Settings

_INT8_FEATURES = ("avx2", "avx512bw", "avx512_vnni", "avx_vnni", "avx_vnni_int8", "amx_int8", "asimddp", "i8mm")
_PROFILED_RUNS = 10


def time_in_turns(models: Sequence[Sequence[Callable[[], object]]], runs: int, warmup: int) -> Array:
    """Milliseconds as [run, model]. Each model is a list of calls, one a sample."""
    for calls in models:
        for index in range(warmup):
            calls[index % len(calls)]()
    times = np.empty((runs, len(models)))
    for run in track(range(runs), "Timing", runs):
        for index, calls in enumerate(models):
            call = calls[run % len(calls)]
            if len(models) > 1:
                call()  # the other models have pushed this one out of the caches
            start = time.perf_counter()
            call()
            times[run, index] = 1000 * (time.perf_counter() - start)
    return times


def summarise(times: Array, batches: Sequence[int]) -> list[Timing]:
    """Each model's figures. A speed-up's 95% interval comes from resampling whole turns."""
    resampled = np.random.default_rng(0).integers(len(times), size=(1000, len(times)))
    first = np.median(times[resampled, 0], axis=1)
    rows = []
    for own, batch in zip(times.T, batches, strict=True):
        median, p90, p99 = map(float, np.percentile(own, [50, 90, 99]))
        low, high = map(float, np.percentile(first / np.median(own[resampled], axis=1), [2.5, 97.5]))
        speedup = float(np.median(times[:, 0])) / median
        rows.append(Timing(median, p90, p99, 1000 * batch / float(own.mean()), speedup, (low, high)))
    return rows


def time_by_operator(path: Path, label: str, runtime: Runtime, feed: Feed) -> dict[str, float]:
    spent: defaultdict[str, float] = defaultdict(float)
    for (_, kind), milliseconds in time_by_kernel(path, label, runtime, feed).items():
        spent[kind] += milliseconds
    return dict(sorted(spent.items(), key=lambda each: -each[1]))


def time_by_kernel(model: Handover | Path, label: str, runtime: Runtime, feed: Feed) -> dict[tuple[str, str], float]:
    """Milliseconds a run for each node's name and operator type, as the runtime fused them."""
    with scratch_folder() as folder:
        session = Session(model, runtime, label, Settings(profile_prefix=folder / "profile"))
        for _ in range(_PROFILED_RUNS + 1):
            session.run(feed)
        events = json.loads(session.end_profiling().read_text(errors="replace"), strict=False)
    warm = min(event["ts"] + event["dur"] for event in events if event["name"] == "model_run")
    spent: Counter[tuple[str, str]] = Counter()
    for event in events:
        kind = event.get("args", {}).get("op_name")
        # A body's nodes are listed too, so its If or Loop would count twice.
        if event["ts"] >= warm and event["name"].endswith("_kernel_time") and kind not in ("If", "Loop", "Scan"):
            spent[event["name"].removesuffix("_kernel_time"), kind] += event["dur"]
    return {kernel: total / 1000 / _PROFILED_RUNS for kernel, total in spent.items()}


def machine() -> Machine:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = (facts.get("flags") or facts.get("Features") or "").split()
    cpu = facts.get("model name") or platform.processor() or platform.machine()
    features = [name for name in _INT8_FEATURES if name in flags] if flags else None
    return Machine(cpu, usable_cores(), features, RUNTIME_VERSION)
