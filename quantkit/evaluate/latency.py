"""This module times models in turns, so that a machine's changing load falls on all of them alike."""

import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from quantkit.core.events import track
from quantkit.core.types import Array
from quantkit.numerics.parallel import usable_cores
from quantkit.report.timings import Machine, Timing
from quantkit.report.verdict import Clock
from quantkit.runtime.providers import CPU, RUNTIME_VERSION, Runtime

_INT8_FEATURES = ("avx2", "avx512bw", "avx512_vnni", "avx_vnni", "avx_vnni_int8", "amx_int8", "asimddp", "i8mm")
# A call this long has pushed its own weights out of the caches too.
_OUTLASTS_CACHES_MS = 100
# A clock that counts scheduler ticks, of a millisecond or more, stands still for this many readings in a row.
_CLOCK_READINGS = 64
# This leaves 25 resamples beyond each end of a 95% interval.
_BOOTSTRAP_ROUNDS = 1000


@dataclass(frozen=True)
class Contender:
    """A contender is a model to time."""

    # There is one call for each sample.
    calls: Sequence[Callable[[], object]]
    clock: Clock
    # This is called after each call whose time counts, and not after one that only warms the caches.
    on_timed: Callable[[], None] | None = None


def clock_for(runtime: Runtime) -> Clock:
    """Choose the clock that other programs disturb least.

    On the CPU provider, the calling thread takes its share of each operator and spins until the other threads are
    done. So its CPU time is the latency on an idle machine, and leaves out the time for which other programs had its
    core. The process's CPU time would not do, since it counts all that the other threads spin meanwhile. On any other
    provider the calling thread may sleep while the work is done, and only wall time sees that work.
    """
    return Clock.CPU if runtime.provider == CPU and _has_fine_cpu_clock() else Clock.WALL


@cache
def _has_fine_cpu_clock() -> bool:
    """Return whether CPU time is finer than the scheduler's ticks, which Windows and some sandboxes count in."""
    readings = {time.thread_time_ns() for _ in range(_CLOCK_READINGS)}
    return len(readings) > 2


def time_in_turns(models: Sequence[Contender], runs: int, warmup: int) -> Array:
    """Time one call of each model in each of `runs` turns, and return milliseconds as [run, model]."""
    for model in models:
        for index in range(warmup):
            model.calls[index % len(model.calls)]()
    times = np.empty((runs, len(models)))
    for run in track(range(runs), "Timing", runs):
        for index, model in enumerate(models):
            call = model.calls[run % len(model.calls)]
            seconds = time.thread_time if model.clock is Clock.CPU else time.perf_counter
            outlasts_caches = run > 0 and times[run - 1, index] > _OUTLASTS_CACHES_MS
            if len(models) > 1 and not outlasts_caches:
                # The other models have pushed this one out of the caches, so warm them first.
                call()
            start = seconds()
            call()
            times[run, index] = 1000 * (seconds() - start)
            if model.on_timed:
                model.on_timed()
    return times


def summarise(times: Array, batches: Sequence[int]) -> list[Timing]:
    """Return each model's latency and its speed-up over the first, with a 95% interval from resampling whole turns."""
    resampled_turns = np.random.default_rng(0).integers(len(times), size=(_BOOTSTRAP_ROUNDS, len(times)))
    baseline_medians = np.median(times[resampled_turns, 0], axis=1)
    timings = []
    for model_times, batch in zip(times.T, batches, strict=True):
        median, p90, p99 = map(float, np.percentile(model_times, [50, 90, 99]))
        resampled_speedups = baseline_medians / np.median(model_times[resampled_turns], axis=1)
        low, high = map(float, np.percentile(resampled_speedups, [2.5, 97.5]))
        speedup = float(np.median(times[:, 0])) / median
        samples_per_second = 1000 * batch / float(model_times.mean())
        timings.append(Timing(median, p90, p99, samples_per_second, speedup, (low, high)))
    return timings


def machine() -> Machine:
    """Describe the CPU, its int8 instructions and the runtime, on which a timing depends."""
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    facts = {}
    for line in lines:
        key, _, value = line.partition(":")
        facts[key.strip()] = value.strip()
    flags = (facts.get("flags") or facts.get("Features") or "").split()
    cpu = facts.get("model name") or platform.processor() or platform.machine()
    features = [name for name in _INT8_FEATURES if name in flags] if flags else None
    return Machine(cpu, usable_cores(), features, RUNTIME_VERSION)
