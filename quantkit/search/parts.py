"""Each model of a folder may have a scheme of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from quantkit.pipeline.state import State
from quantkit.search.ranking import SAME_SPEED, Change, Trial, is_too_large
from quantkit.search.trials import Trials

# A mixture maps each part to the trial that it is taken from.
_Mixture = Mapping[str, Trial]


def mix_parts(trials: Trials, by_scheme: Sequence[Trial]) -> list[Trial]:
    """Try each part in its fastest scheme. If that is not accurate enough, speed up an accurate model part by part.

    Return the trial of the fastest mixture, unless that is one of those given.
    """
    names = list(trials.calibrated.parts)
    if len(names) < 2 or len(by_scheme) < 2:
        return []
    fastest = {name: _by_speed(name, by_scheme)[0] for name in names}
    first = _attempt(trials, fastest, is_start=True)
    accurate = [trial for trial in by_scheme if trial.is_accurate]
    if not first.is_accurate and accurate:
        start = max(accurate, key=lambda trial: trial.speedup)
        _speed_up_by_part(trials, dict.fromkeys(names, start), by_scheme, fastest)
    return [] if first in by_scheme else [first]


def replace_slower_parts(trials: Trials, by_scheme: Sequence[Trial]) -> None:
    """If the fastest accurate model has parts that are slower than float, try it with those in another scheme."""
    leader = trials.fastest_accurate()
    if not (leader and leader.lap and trials.config.parts_must_outrun_float):
        return
    mixture = dict.fromkeys(trials.calibrated.parts, leader)
    for name in leader.lap.slower_parts:
        not_slower = [trial for trial in by_scheme if trial.lap and name not in trial.lap.slower_parts]
        if not not_slower:
            return
        mixture[name] = max(not_slower, key=lambda trial: trial.margins.expected)
    _attempt(trials, mixture)


def _speed_up_by_part(trials: Trials, mixture: _Mixture, by_scheme: Sequence[Trial], known_to_miss: _Mixture) -> None:
    """Give each part the fastest scheme with which the whole stays accurate. The part that gains most goes first."""

    def saved_milliseconds(name: str) -> float:
        return _milliseconds(name, mixture[name]) - _milliseconds(name, known_to_miss[name])

    for name in sorted(mixture, key=saved_milliseconds, reverse=True):
        for source in _by_speed(name, by_scheme):
            if _milliseconds(name, source) >= SAME_SPEED * _milliseconds(name, mixture[name]):
                break
            changed = {**mixture, name: source}
            if changed == known_to_miss:
                continue
            trial = _attempt(trials, changed)
            if trial.is_accurate and not is_too_large(trial, trials.config):
                mixture = changed
                break


def _by_speed(name: str, by_scheme: Sequence[Trial]) -> list[Trial]:
    """Sort the trials by one part's time. Of those in which it is about as fast as it gets, the most accurate leads."""
    least = min(_milliseconds(name, trial) for trial in by_scheme)

    def rank(trial: Trial) -> tuple[float, float]:
        return max(SAME_SPEED * _milliseconds(name, trial), least), -trial.margins.expected

    return sorted(by_scheme, key=rank)


def _milliseconds(name: str, trial: Trial) -> float:
    """Return a part's time, scaled as if every trial had been timed beside the same run of float.

    A part that never ran has none, and so gets the most accurate scheme.
    """
    assert trial.lap is not None
    times = trial.lap.part_ms.get(name)
    return times.quantized / trial.lap.speed.median_ms.float if times else 0.0


def _attempt(trials: Trials, mixture: _Mixture, is_start: bool = False) -> Trial:
    """Return the trial of a mixture, which is measured unless all its parts come from one trial."""
    sources = list(dict.fromkeys(mixture.values()))
    if len(sources) == 1:
        return sources[0]
    return trials.attempt(partial(_assembled, trials, mixture), Change(base=sources[0]), is_start)


def _assembled(trials: Trials, mixture: _Mixture) -> State:
    """Return a built state with each part from its trial."""
    states = {name: trials.state_of(trial) for name, trial in mixture.items()}
    parts = {name: state.parts[name] for name, state in states.items()}
    mixed = replace(next(iter(states.values())), parts=parts, repair=None).reporting(high_effort=None)
    samples = mixed.samples.real
    if samples and any(state.rounding != "default" for state in states.values()):
        # A plan records one rounding for all the parts.
        return mixed.refitted(samples, "all")
    return mixed.built()
