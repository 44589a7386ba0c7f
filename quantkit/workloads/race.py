"""A race times quantized models in turns with float, as a whole and part by part."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from quantkit.core.types import Feed, Runner
from quantkit.data.dataset import Dataset
from quantkit.evaluate.latency import clock_for
from quantkit.evaluate.runners import unseeded
from quantkit.evaluate.speed import TimedRun, speeds_in_turns, timed_run
from quantkit.report.figures import counted
from quantkit.report.verdict import Clock, Sides, Speed
from quantkit.workloads.workload import OpenPart, Workload

# A part's time is this quantile of its times. That leaves out the runs that only warm the caches, which are half.
_WARM_QUANTILE = 0.25
# A speed that a gate is held to is timed for this long.
GATE_SECONDS = 2.0


@dataclass(frozen=True)
class Lap:
    """A lap holds one quantized model's speed, and the milliseconds of each part that ran."""

    speed: Speed
    part_ms: Mapping[str, Sides[float]]

    @property
    def part_speedups(self) -> dict[str, float]:
        return {name: times.float / times.quantized for name, times in self.part_ms.items() if times.quantized}


def race(
    workload: Workload, samples: Dataset, open_float: OpenPart, entrants: Sequence[OpenPart], seconds: float
) -> list[Lap]:
    """Time each entrant against float for about this long, on samples that run every part between them."""
    clock = clock_for(workload.runtime)
    feeds = workload.timed_feeds(samples)
    stopwatches = [_Stopwatch(workload, open_part, feeds, clock) for open_part in (open_float, *entrants)]
    speeds = speeds_in_turns([stopwatch.whole for stopwatch in stopwatches], clock, seconds)
    float_ms = stopwatches[0].part_ms()
    laps = []
    for speed, stopwatch in zip(speeds, stopwatches[1:], strict=True):
        part_ms = {name: Sides(float_ms[name], milliseconds) for name, milliseconds in stopwatch.part_ms().items()}
        laps.append(Lap(speed, part_ms))
    return laps


class _Stopwatch:
    """A stopwatch runs one model on the feeds, and books the time of each call to its part."""

    def __init__(self, workload: Workload, open_part: OpenPart, feeds: Sequence[Feed], clock: Clock) -> None:
        self._now = time.thread_time if clock is Clock.CPU else time.perf_counter
        self._seconds_by_run: list[defaultdict[str, float]] = []
        runner = workload.runner(cache(lambda name: _TimedPart(name, unseeded(open_part(name)), self._timed)))
        self._runs = [timed_run(runner, feed) for feed in feeds]
        description = self._runs[0].description
        if len(self._runs) > 1:
            description = f"a replay of {counted(len(self._runs), 'recorded call sequence')}"
        self.whole = TimedRun(self._run_all, description)

    def part_ms(self) -> dict[str, float]:
        """Return the milliseconds that each part takes of a whole run."""
        milliseconds = {}
        for name in self._seconds_by_run[0]:
            seconds = [run[name] for run in self._seconds_by_run]
            milliseconds[name] = 1000 * float(np.quantile(seconds, _WARM_QUANTILE))
        return milliseconds

    def _run_all(self) -> None:
        self._seconds_by_run.append(defaultdict(float))
        for run in self._runs:
            run.call()

    def _timed(self, name: str, runner: Runner, feed: Feed) -> dict[str, Any]:
        start = self._now()
        outputs = runner.run(feed)
        self._seconds_by_run[-1][name] += self._now() - start
        return outputs


@dataclass(frozen=True)
class _TimedPart:
    """This runner passes each call of a part through the stopwatch."""

    name: str
    runner: Runner
    timed: Callable[[str, Runner, Feed], dict[str, Any]]

    def run(self, feed: Feed) -> dict[str, Any]:
        return self.timed(self.name, self.runner, feed)
