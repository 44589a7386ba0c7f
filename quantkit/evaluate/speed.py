"""This module times a quantized model against float quickly, in turns."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np

from quantkit.core.events import listening, warn
from quantkit.core.types import Feed, Runner
from quantkit.evaluate.latency import Contender, clock_for, summarise, time_in_turns
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.runners import unseeded
from quantkit.report.figures import shape_text
from quantkit.report.verdict import Sides, Speed

# A quick timing takes about this long, within these numbers of turns.
_SECONDS = 0.4
_FEWEST_TURNS = 3
_MOST_TURNS = 25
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


@runtime_checkable
class CompositeRunner(Protocol):
    """A composite runner makes many calls for one sample, and so has to say which of them are timed."""

    def timed_run(self, feed: Feed) -> TimedRun: ...


def _timed_run(runner: Runner, feed: Feed) -> TimedRun:
    """Return the call to time for one feed, with a phrase that describes it."""
    if isinstance(runner, CompositeRunner):
        return runner.timed_run(feed)
    largest = max(feed.values(), key=lambda array: array.size, default=None)
    shape = f" on an input of {shape_text(largest.shape)}" if largest is not None and largest.ndim else ""
    return TimedRun(partial(unseeded(runner).run, feed), f"one run{shape}")


def speed_against_float(reference: Reference, runner: Runner) -> Speed | None:
    """Time both models on the first sample. Return None for a model that is too small to time."""
    feed = reference.first()[1]
    clock = clock_for(reference.runtime)
    runs = [_timed_run(reference.runner, feed), _timed_run(runner, feed)]
    contenders = [Contender([run.call], clock) for run in runs]
    with listening():
        times = time_in_turns(contenders, 1, warmup=0)
        turn_seconds = times.sum() / 1000
        is_long_turn = turn_seconds > _LONG_TURN
        if not is_long_turn:
            # A turn calls each model twice, first to warm the caches.
            turns = int(np.clip(_SECONDS / (2 * turn_seconds), _FEWEST_TURNS, _MOST_TURNS))
            times = time_in_turns(contenders, turns, warmup=0)
        float_timing, timing = summarise(times, [1, 1])
        if float_timing.median_ms < _SHORTEST_MS:
            return None
        if timing.speedup < _SLOWER and (is_long_turn or timing.speedup_interval[1] >= _SLOWER):
            # It may be noise, so time it for longer before anyone is warned.
            more = time_in_turns(contenders, _SECOND_LOOK * len(times), warmup=0)
            float_timing, timing = summarise(np.concatenate([times, more]), [1, 1])
    median_ms = Sides(float_timing.median_ms, timing.median_ms)
    return Speed(timing.speedup, timing.speedup_interval, median_ms, clock, runs[0].description)


def warn_if_slower(speed: Speed | None) -> None:
    if speed and speed.speedup < _SLOWER:
        warn(
            f"The quantized model is slower than float on this machine: {speed.speedup:.2f} times its speed. "
            f"`quantkit bench --profile` shows where the time goes."
        )
