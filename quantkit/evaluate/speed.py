"""This module times a quantized model against float quickly, in turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np

from quantkit.core.events import listening, warn, working_on
from quantkit.core.types import Feed, Runner
from quantkit.evaluate.latency import Contender, clock_for, summarise, time_in_turns
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.runners import unseeded
from quantkit.report.figures import shape_text
from quantkit.report.verdict import Clock, Sides, Speed

# A quick timing takes about this long. The number of turns has these bounds.
_SECONDS = 0.4
_FEWEST_TURNS = 3
_MOST_TURNS_A_SECOND = 64
# A turn of this many seconds is steady enough by itself.
_LONG_TURN = 0.5
# Below this, a run is mostly the call into the runtime.
_SHORTEST_MS = 0.1
# A model that still computes in float should raise no alarm on a busy machine.
_SLOWER = 0.95
# A timing that may be noise is repeated, this many times as long.
_SECOND_LOOK = 4


@dataclass(frozen=True)
class TimedRun:
    call: Callable[[], object]
    # This says what the call does, as a phrase that can follow "for".
    description: str
    # This is called after each call whose time counts.
    on_timed: Callable[[], None] | None = None


@runtime_checkable
class CompositeRunner(Protocol):
    """A composite runner makes many calls for one sample, and so has to say which of them are timed."""

    def timed_run(self, feed: Feed) -> TimedRun: ...


def timed_run(runner: Runner, feed: Feed) -> TimedRun:
    """Return the call to time for one feed, with a phrase that describes it."""
    if isinstance(runner, CompositeRunner):
        return runner.timed_run(feed)
    largest = max(feed.values(), key=lambda array: array.size, default=None)
    shape = f" on an input of {shape_text(largest.shape)}" if largest is not None and largest.ndim else ""
    return TimedRun(partial(unseeded(runner).run, feed), f"one run{shape}")


def speed_against_float(reference: Reference, runner: Runner) -> Speed | None:
    """Time both models on the first sample. Return None for a model that is too small to time."""
    feed = reference.first()[1]
    runs = [timed_run(reference.runner, feed), timed_run(runner, feed)]
    (speed,) = speeds_in_turns(runs, clock_for(reference.runtime), _SECONDS)
    return speed if speed.median_ms.float >= _SHORTEST_MS else None


def speeds_in_turns(
    runs: Sequence[TimedRun], clock: Clock, seconds: float, has_slower_part: Callable[[], bool] = lambda: False
) -> list[Speed]:
    """Time the runs in turns for about this long. Return the speed of each later one against the first.

    `has_slower_part` says whether some part of a model has seemed slower than float so far, which prolongs the timing.
    """
    contenders = [Contender([run.call], clock, run.on_timed) for run in runs]
    batches = [1] * len(runs)
    with working_on("Timing against float"), listening():
        times = time_in_turns(contenders, 1, warmup=0)
        turn_seconds = times.sum() / 1000
        is_long_turn = turn_seconds > max(_LONG_TURN, seconds / 2)
        if not is_long_turn:
            # A turn calls each model twice, first to warm the caches.
            turns = int(np.clip(seconds / (2 * turn_seconds), _FEWEST_TURNS, seconds * _MOST_TURNS_A_SECOND))
            times = time_in_turns(contenders, turns, warmup=0)
        slower = [timing for timing in summarise(times, batches)[1:] if timing.speedup < _SLOWER]
        if any(is_long_turn or timing.speedup_interval[1] >= _SLOWER for timing in slower):
            # It may be noise, so time it for longer before anything is concluded.
            more = time_in_turns(contenders, _SECOND_LOOK * len(times), warmup=0)
            times = np.concatenate([times, more])
        else:
            # One of several parts often seems slower by chance, so the timing stops as soon as none does.
            first_turns = len(times)
            while len(times) <= _SECOND_LOOK * first_turns and has_slower_part():
                times = np.concatenate([times, time_in_turns(contenders, first_turns, warmup=0)])
        float_timing, *timings = summarise(times, batches)
    speeds = []
    for timing in timings:
        median_ms = Sides(float_timing.median_ms, timing.median_ms)
        speeds.append(Speed(timing.speedup, timing.speedup_interval, median_ms, clock, runs[0].description))
    return speeds


def is_slower(times: Sides[float]) -> bool:
    """Return whether a model is slower than float by more than noise, and than the cost of a call, could explain."""
    added_ms = times.quantized - times.float
    return times.float < _SLOWER * times.quantized and added_ms > (1 / _SLOWER - 1) * _SHORTEST_MS


def can_be_timed(times: Sides[float]) -> bool:
    """Return whether either model takes long enough for its milliseconds to be more than those of a call."""
    return max(times.float, times.quantized) >= _SHORTEST_MS


def warn_if_slower(speed: Speed | None, may_be_faster: bool) -> None:
    """Warn of a model that is slower than float. `may_be_faster` says that no other scheme has been tried."""
    if speed and is_slower(speed.median_ms):
        advice = "`quantkit bench --profile` shows where the time goes."
        if may_be_faster:
            advice = "`quantkit quantize` looks for a scheme that is faster."
        warn(f"The quantized model is slower than float on this machine: {speed.speedup:.2f} times its speed. {advice}")
