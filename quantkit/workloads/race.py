"""A race times quantized models in turns with float, as a whole and part by part."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from quantkit.core.types import Feed, Runner
from quantkit.data.dataset import Dataset
from quantkit.evaluate.latency import clock_for
from quantkit.evaluate.runners import unseeded
from quantkit.evaluate.speed import TimedRun, can_be_timed, is_slower, speeds_in_turns, timed_run
from quantkit.report.figures import counted
from quantkit.report.verdict import Clock, Sides, Speed
from quantkit.workloads.workload import OpenPart, Workload

# A speed that a gate is held to is timed for this long.
GATE_SECONDS = 2.0
# A timing that no gate is held to takes about this many seconds.
_QUICK_SECONDS = 0.4
# On a busy machine, a model loses some turns even to its own copy. A slower one loses more than this share.
_SURE_SHARE = 0.8

# This maps each part to its milliseconds in each timed run of the whole.
PartTimes = dict[str, list[float]]


@dataclass(frozen=True)
class Lap:
    """A lap holds one quantized model's speed, and the milliseconds of each part that ran."""

    speed: Speed
    part_ms: Mapping[str, Sides[float]]
    # Where there are several parts, these are slower than their float originals.
    slower_parts: Sequence[str] = ()

    @property
    def part_speedups(self) -> dict[str, float]:
        return {name: times.float / times.quantized for name, times in self.part_ms.items() if times.quantized}


def race(
    workload: Workload, samples: Dataset, open_float: OpenPart, entrants: Sequence[OpenPart], seconds: float
) -> list[Lap]:
    """Time each entrant against float for about this long, on samples that run every part between them."""
    clock = clock_for(workload.runtime)
    feeds = workload.timed_feeds(samples)
    openers = (open_float, *entrants)
    stopwatches = [Stopwatch(clock) for _ in openers]
    # Each model has a run for each way in which its parts can be used, with the usual way first.
    runs_by_model = []
    for stopwatch, open_part in zip(stopwatches, openers, strict=True):
        usual, *others = workload.runners(stopwatch.watching(open_part))
        brief_runs = [_whole_run(runner, list(map(workload.shortened, feeds)), stopwatch) for runner in others]
        runs_by_model.append([_whole_run(usual, feeds, stopwatch), *brief_runs])
    usual_way, *other_ways = zip(*runs_by_model, strict=True)
    has_parts = len(workload.bundle.parts) > 1
    speeds, times = _time_by_part(usual_way, stopwatches, clock, seconds, has_parts)
    # A folder may hold a split decoder beside the merged one. It is timed briefly, and is no part of the total.
    for runs in other_ways:
        _, further = _time_by_part(runs, stopwatches, clock, _QUICK_SECONDS, has_parts)
        times = [later | earlier for earlier, later in zip(times, further, strict=True)]
    float_times, *entrant_times = times
    laps = []
    for speed, own_times in zip(speeds, entrant_times, strict=True):
        part_ms = {name: _medians(float_times[name], own_times[name]) for name in own_times}
        slower_parts = _slower_parts(float_times, own_times) if has_parts else ()
        laps.append(Lap(speed, part_ms, slower_parts))
    return laps


def _time_by_part(
    runs: Sequence[TimedRun], stopwatches: Sequence["Stopwatch"], clock: Clock, seconds: float, has_parts: bool
) -> tuple[list[Speed], list[PartTimes]]:
    """Time the runs in turns. Return the later ones' speeds against the first, and the times of every one's parts."""

    def has_slower_part() -> bool:
        float_times, *others = (stopwatch.times for stopwatch in stopwatches)
        return has_parts and any(_slower_parts(float_times, own_times) for own_times in others)

    speeds = speeds_in_turns(runs, clock, seconds, has_slower_part)
    return speeds, [stopwatch.reset() for stopwatch in stopwatches]


def _slower_parts(float_times: PartTimes, own_times: PartTimes) -> list[str]:
    return [name for name in own_times if is_part_slower(float_times[name], own_times[name])]


def is_part_slower(float_ms: Sequence[float], own_ms: Sequence[float]) -> bool:
    """Return whether a part is slower than float in nearly every turn, which chance seldom brings about."""
    slower_turns = sum(map(is_slower, map(Sides, float_ms, own_ms)))
    medians = _medians(float_ms, own_ms)
    return can_be_timed(medians) and is_slower(medians) and slower_turns > _SURE_SHARE * len(own_ms)


def _medians(float_ms: Sequence[float], own_ms: Sequence[float]) -> Sides[float]:
    return Sides(float(np.median(float_ms)), float(np.median(own_ms)))


def lap_against_float(
    workload: Workload, samples: Dataset, open_part: OpenPart, seconds: float = _QUICK_SECONDS
) -> Lap:
    """Time one model against the float sessions that its check has loaded."""
    (lap,) = race(workload, samples, cache(workload.loaded_float), [open_part], seconds)
    return lap


def _whole_run(runner: Runner, feeds: Sequence[Feed], stopwatch: "Stopwatch") -> TimedRun:
    """Return a run of one model on all the feeds."""
    runs = [timed_run(runner, feed) for feed in feeds]
    description = runs[0].description
    if len(runs) > 1:
        description = f"a replay of {counted(len(runs), 'recorded call sequence')}"
    return TimedRun(partial(stopwatch.run, *(run.call for run in runs)), description, stopwatch.book)


class Stopwatch:
    """A stopwatch books the time of each call to its part, for each run of the whole model."""

    def __init__(self, clock: Clock) -> None:
        self._now = time.thread_time if clock is Clock.CPU else time.perf_counter
        self._seconds_of_run: defaultdict[str, float] = defaultdict(float)
        self.times: PartTimes = {}

    def watching(self, open_part: OpenPart) -> OpenPart:
        """Return an opener of the same parts, whose calls pass through this stopwatch."""
        return cache(lambda name: _TimedPart(name, unseeded(open_part(name)), self._timed))

    def run(self, *calls: Callable[[], object]) -> None:
        """Make these calls, as one run of the whole."""
        self._seconds_of_run.clear()
        for call in calls:
            call()

    def book(self) -> None:
        """Keep the times of the latest run."""
        for name, seconds in self._seconds_of_run.items():
            self.times.setdefault(name, []).append(1000 * seconds)

    def reset(self) -> PartTimes:
        """Return the times so far, and begin anew."""
        times = self.times
        self.times = {}
        return times

    def _timed(self, name: str, runner: Runner, feed: Feed) -> dict[str, Any]:
        start = self._now()
        outputs = runner.run(feed)
        self._seconds_of_run[name] += self._now() - start
        return outputs


@dataclass(frozen=True)
class _TimedPart:
    """This runner passes each call of a part through the stopwatch."""

    name: str
    runner: Runner
    timed: Callable[[str, Runner, Feed], dict[str, Any]]

    def run(self, feed: Feed) -> dict[str, Any]:
        return self.timed(self.name, self.runner, feed)
