"""A quick timing of a quantized model against float, in turns."""

from functools import partial

import numpy as np

from quantkit.core.events import listening, warn
from quantkit.core.types import Runner
from quantkit.evaluate.latency import summarise, time_in_turns
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.runners import unseeded
from quantkit.report.verdict import Sides, Speed

_SECONDS, _FEWEST_TURNS, _MOST_TURNS = 0.4, 3, 25
# Below this, a run is mostly the call into the runtime.
_SHORTEST_MS = 0.1
# A model that computes in float, as before, should raise no alarm on a busy machine.
_SLOWER = 0.95
_SECOND_LOOK = 4


def speed_against_float(reference: Reference, runner: Runner) -> Speed | None:
    """None for a model that is too small to time."""
    feed = reference.first()[1]
    calls = [[partial(unseeded(each).run, feed)] for each in (reference.runner, runner)]
    with listening():
        turn = time_in_turns(calls, 1, warmup=0).sum() / 1000
        turns = int(np.clip(_SECONDS / (2 * turn), _FEWEST_TURNS, _MOST_TURNS))
        times = time_in_turns(calls, turns, warmup=0)
        before, after = summarise(times, [1, 1])
        if before.median_ms < _SHORTEST_MS:
            return None
        if after.speedup < _SLOWER <= after.speedup_interval[1]:
            # It may be noise, so time it for longer before anyone is warned.
            more = time_in_turns(calls, _SECOND_LOOK * turns, warmup=0)
            before, after = summarise(np.concatenate([times, more]), [1, 1])
    return Speed(after.speedup, after.speedup_interval, Sides(before.median_ms, after.median_ms))


def warn_if_slower(speed: Speed | None) -> None:
    if speed and speed.speedup < _SLOWER:
        warn(
            f"The quantized model is slower than float on this machine: {speed.speedup:.2f} times its speed. "
            f"`quantkit bench --profile` shows where the time goes."
        )
