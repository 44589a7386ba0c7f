"""The accuracy budget: the cheapest set of layers whose return to float meets the gates."""

import glob
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

from quantkit.core.events import detail, listening, track
from quantkit.core.options import JudgeOptions
from quantkit.data.dataset import Dataset
from quantkit.engine.build import Built
from quantkit.engine.job import Job
from quantkit.graph.costs import count_macs
from quantkit.graph.nodes import name_of
from quantkit.judge.gates import is_gated, margin
from quantkit.judge.judge import SEARCH_MEMORY, UNGATED_SAMPLES, Judge
from quantkit.judge.runners import open_quantized
from quantkit.plan.assignment import Choice
from quantkit.plan.precision import IN_FLOAT, Reason
from quantkit.results.models import Budget

# The search tries sets of about these shares of the allowance.
_STEPS = (0.02, 0.05, 0.1, 0.17, 0.25, 0.35, 0.5, 0.65, 0.8, 1.0)
_MOST_PRUNING_TRIALS = 8
# Fewer held-out samples than this meet a gate too often by luck.
_TELLING_SAMPLES = 48
# Samples that were fitted on are never clipped by surprise, and flatter a model by about this: in points, or in dB.
_FLATTERY = 1.0

Builder = Callable[[Job], Built]


@dataclass(frozen=True)
class _Trial:
    names: tuple[str, ...]
    built: Built
    # The least margin over the gates, which is negative where one is missed: on the held-out samples, and on all.
    held_out_margin: float
    margin: float

    @property
    def merit(self) -> tuple[bool, float]:
        return self.held_out_margin >= 0, self.margin


def spend_budget(
    job: Job, percent: float, quick: Builder, thorough: Builder | None, fitted_on: Dataset | None, held_out: Judge
) -> tuple[Built, Budget]:
    """Layers are ranked on samples that were fitted on, and each set is judged on the held-out ones."""
    ranking = held_out.on((fitted_on or held_out.dataset).spread(UNGATED_SAMPLES))
    held_out.reference.memory, judges = SEARCH_MEMORY, [held_out]
    unlabelled = cast(
        JudgeOptions, {key: each for key, each in held_out.options.items() if key not in ("max_drop", "metric")}
    )
    if fitted_on and held_out.dataset.count < _TELLING_SAMPLES and is_gated(unlabelled):
        judges.append(held_out.on(fitted_on.spread(_TELLING_SAMPLES), unlabelled))
    macs = count_macs(job.base, ranking.reference.first()[1], job.source.label)
    total = max(sum(macs.values()), 1)

    def attempt(names: Sequence[str], builder: Builder = quick) -> _Trial:
        built = builder(job.reassigned(dict.fromkeys(names, Choice(IN_FLOAT, Reason.BUDGET))))
        margins = _margins(job, built, judges)
        detail(f"With {len(names)} layers in float, the margin over the gates is {min(margins):+.2f}.")
        return _Trial(tuple(names), built, margins[0], min(margins))

    best = attempt((), thorough or quick)
    if best.margin < 0:
        layers = [name_of(layer.node) for layer in job.plan().integer_layers()]
        damage = {name: _damage(job, name, quick, ranking) for name in track(layers, "Ranking layers", len(layers))}
        ranked = sorted(layers, key=lambda name: -damage[name] / (macs[name] + 1e-4 * total))
        sets = [
            chosen
            for share in _STEPS
            if 0 < len(chosen := _fill(ranked, macs, share * percent / 100 * total)) < len(layers)
        ]
        sets = list(dict.fromkeys(sets))
        for names in track(sets, "Searching", len(sets)):
            best = max(best, attempt(names), key=lambda trial: trial.merit)
            if best.margin >= 0:
                break
        for name in sorted(best.names, key=lambda name: -macs[name])[:_MOST_PRUNING_TRIALS] if best.margin >= 0 else ():
            if len(best.names) > 1 and (smaller := attempt([each for each in best.names if each != name])).margin >= 0:
                best = smaller
        if thorough and sets:
            # Fitting may make up for what the largest set alone could not.
            fitted = attempt(best.names if best.margin >= 0 else sets[-1], thorough)
            best = fitted if fitted.margin >= 0 or fitted.merit > best.merit else best
    spent = 100 * sum(macs[name] for name in best.names) / total
    return best.built, Budget(percent, spent, [glob.escape(name) for name in best.names])


def _margins(job: Job, built: Built, judges: Sequence[Judge]) -> list[float]:
    """On each set of samples in turn, up to the first that misses a gate."""
    runner = open_quantized(built.model, job.scheme.target, job.runtime)
    margins: list[float] = []
    for judge in judges:
        with listening():
            least = min(map(margin, judge.verdict(runner).gates))
        margins.append(least - _FLATTERY if margins else least)
        if margins[-1] < 0:
            break
    return margins


def _fill(ranked: Sequence[str], macs: dict[str, int], allowance: float) -> tuple[str, ...]:
    chosen = []
    # The later half does too little harm to be worth filling up with.
    for name in ranked[: (len(ranked) + 1) // 2]:
        if macs[name] <= allowance:
            chosen.append(name)
            allowance -= macs[name]
    return tuple(chosen)


def _damage(job: Job, name: str, quick: Builder, ranking: Judge) -> float:
    """The error at the outputs when this layer alone is quantized. Such errors add up, near enough."""
    others = {name_of(node) for node in job.base.graph.all_nodes()} - {name}
    alone = job.reassigned(dict.fromkeys(others, Choice(IN_FLOAT, Reason.BUDGET)))
    with listening():
        runner = open_quantized(quick(alone).model, job.scheme.target, job.runtime)
        return float(10 ** (-(ranking.compare(runner).check().sqnr_db or 0) / 10))
