"""These rules rank the models that a search has measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from quantkit.core.events import Postponed
from quantkit.evaluate.speed import is_slower
from quantkit.pipeline.config import PipelineConfig
from quantkit.report.verdict import Check
from quantkit.search.margins import Margins
from quantkit.workloads.race import Lap

# A model with this share of another's speed counts as equally fast, since timings are noisy.
SAME_SPEED = 0.96
# A first timing is short, so a model with this share of the best speed may still turn out to be the fastest.
_CONTENDING_SPEED = 0.85
# Each contender is held in memory, and loaded for the last timing.
_MOST_CONTENDERS = 3
# Of two models that are equally fast, the smaller wins if the other is this many times its size.
_CLEARLY_LARGER = 1.1
# Where no model meets the default gate, this much accuracy, in points or dB, is not worth any speed.
_SAME_ACCURACY = 0.5


@dataclass(frozen=True)
class Change:
    """This says how a model differs from the earlier one that it was made from, if there is one."""

    base: "Trial | None" = None
    # These nodes have another precision than their scheme gives them.
    nodes: Sequence[str] = ()
    is_reconstructed: bool = False
    # These are shares of the base's estimated time, and of its multiply-accumulates.
    slowdown: float = 0.0
    float_macs: float = 0.0


@dataclass(eq=False)
class Trial:
    """A trial holds what was measured of one model."""

    # This maps each part to the name of its scheme.
    schemes: Mapping[str, str]
    change: Change
    # The comparison with float on the held-out samples.
    check: Check
    margins: Margins
    bytes: int
    # The timing against float, where the search times its models.
    lap: Lap | None
    messages: Postponed

    @property
    def is_accurate(self) -> bool:
        """Return whether it meets the accuracy gates by enough to hold on other samples."""
        return self.margins.expected >= 0

    @property
    def speedup(self) -> float:
        """Return its speed over float's, or zero if it was not timed."""
        return self.lap.speed.speedup if self.lap else 0.0

    @property
    def origin(self) -> "Trial":
        """Return the first of the trials that it was made from."""
        return self.change.base.origin if self.change.base else self


def is_too_large(trial: Trial, config: PipelineConfig) -> bool:
    return config.max_bytes is not None and trial.bytes > config.max_bytes


def is_too_slow(trial: Trial, config: PipelineConfig) -> bool:
    """Return whether a timed model misses --min-speedup, or it or a part is slower than float and may not be."""
    if trial.lap is None:
        return False
    if trial.lap.slower_parts and config.parts_must_outrun_float:
        return True
    if config.min_speedup is not None:
        return trial.speedup < config.min_speedup
    return config.must_outrun_float and is_slower(trial.lap.speed.median_ms)


def is_allowed(trial: Trial, config: PipelineConfig) -> bool:
    """Return whether a model is small enough and fast enough to be written."""
    return not is_too_large(trial, config) and not is_too_slow(trial, config)


def passes(trial: Trial, config: PipelineConfig) -> bool:
    return trial.is_accurate and is_allowed(trial, config)


def contenders(trials: Sequence[Trial], config: PipelineConfig) -> list[Trial]:
    """Return the few accurate models that are about as fast as the fastest of them."""
    accurate = [trial for trial in trials if trial.is_accurate and not is_too_large(trial, config)]
    accurate.sort(key=lambda trial: -trial.speedup)
    return [trial for trial in accurate[:_MOST_CONTENDERS] if trial.speedup >= _CONTENDING_SPEED * accurate[0].speedup]


def best_of(trials: Sequence[Trial], config: PipelineConfig) -> Trial:
    """Return the fastest model that meets every gate, or else the one that comes closest."""
    allowed = [trial for trial in trials if is_allowed(trial, config)]
    if passing := [trial for trial in allowed if trial.is_accurate]:
        return _fastest(passing, trials)
    if allowed:
        closest = max(allowed, key=lambda trial: (trial.margins.held_out >= 0, trial.margins.expected))
        if config.evaluation.gates:
            return closest
        least_margin = closest.margins.expected - _SAME_ACCURACY
        return _fastest([trial for trial in allowed if trial.margins.expected >= least_margin], trials)
    if small_enough := [trial for trial in trials if not is_too_large(trial, config)]:
        return max(small_enough, key=lambda trial: (trial.is_accurate, trial.speedup))
    return min(trials, key=lambda trial: trial.bytes)


def _fastest(passing: Sequence[Trial], all_trials: Sequence[Trial]) -> Trial:
    """Return the fastest of these. Among equally fast ones, return a small one, and then the most accurate."""
    if passing[0].lap is None:
        # The schemes are tried from the one that is usually fastest to the one that is usually slowest.
        return min(passing, key=lambda trial: (all_trials.index(trial.origin), trial.change.slowdown))
    best_speedup = max(trial.speedup for trial in passing)
    as_fast = [trial for trial in passing if trial.speedup >= SAME_SPEED * best_speedup]
    least_bytes = min(trial.bytes for trial in as_fast)
    as_small = [trial for trial in as_fast if trial.bytes <= _CLEARLY_LARGER * least_bytes]
    return max(as_small, key=lambda trial: trial.margins.expected)
